"""How long to wait before trying a worker again."""

STEADY = 60.0  # seconds of health after which earlier faults are forgiven


def next_pause(pause: float, lasted: float, least: float, most: float) -> float:
    """`lasted` is how long the try after the last `pause` went well. All are seconds."""
    return least if lasted > STEADY else min(max(2 * pause, least), most)
