"""Settings: composed and checked once at start-up, then handed out as frozen dataclasses."""
