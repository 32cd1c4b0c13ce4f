"""Results as text, and as a plot."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from chitu.errors import ChituError
from harness.results import Point, Series, Spread

MOST_ERRORS = 5  # kinds to print; the file has all


def describe(name: str, point: Point) -> str:
    lines = [
        f"{name}, {point.load}: {point.completed} requests completed and {point.failed} failed "
        f"in {point.seconds:.1f} s"
    ]
    lines += [f"  {n} × {error}" for error, n in list(point.errors.items())[:MOST_ERRORS]]
    if not point.completed:
        return "\n".join(lines)
    each = f", {point.tokens_per_s_per_user:.1f} per user" if point.tokens_per_s_per_user else ""
    lines += [
        f"  tokens: {point.prompt_tokens} in ({point.cached_tokens} of them cached), "
        f"{point.output_tokens} out",
        f"  tokens/s: {point.total_tokens_per_s:.1f} in all, "
        f"{point.output_tokens_per_s:.1f} out{each}",
        f"  {'ms':14}" + "".join(f"{field:>10}" for field in Spread.__struct_fields__),
    ]
    for label, spread in [
        ("TTFT", point.ttft_ms),
        ("TPOT", point.tpot_ms),
        ("between tokens", point.between_tokens_ms),
        ("end to end", point.latency_ms),
    ]:
        if spread:
            lines.append(f"  {label:14}" + "".join(f"{value:10.1f}" for value in astuple(spread)))
    return "\n".join(lines)


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise ChituError(f"a plot is a .png or an .svg file, and {path} is neither")
    if not find_spec("matplotlib"):
        raise ChituError(
            f"a plot needs matplotlib: run `{sys.executable} -m pip install matplotlib`"
        )


def curve(series: Series) -> list[tuple[float, float, Point]]:
    """Tokens/s per user and per device, from the lightest load up."""
    return [
        (point.tokens_per_s_per_user, point.total_tokens_per_s / series.devices, point)
        for point in sorted(series.points, key=lambda each: each.concurrency or each.rate or 0)
        if point.tokens_per_s_per_user
    ]


def plot(servers: list[Series], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if not (curves := [(series.name, curve(series)) for series in servers if curve(series)]):
        raise ChituError("there is nothing to plot: no reply came in more than one chunk")
    with rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        for name, points in curves:
            xs, ys, _ = zip(*points, strict=True)
            [line] = axes.plot(xs, ys, "o-", label=name)
            for x, y, point in points:
                label = point.load + (f", {point.failed} failed" if point.failed else "")
                style: dict[str, Any] = {"color": line.get_color(), "fontsize": 8}
                axes.annotate(label, (x, y), (5, 5), textcoords="offset points", **style)
        axes.set_xlabel("tokens/s per user (1 / TPOT)")
        axes.set_ylabel("tokens/s per device (input and output)")
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
        axes.legend()
        try:
            figure.savefig(path)
        except OSError as error:
            raise ChituError(f"cannot write {path}: {error.strerror}") from None
