"""How every command ends."""

import signal
import sys
from collections.abc import Callable

from chitu.errors import ChituError


def run_command(command: Callable[[list[str]], None], argv: list[str]) -> None:
    """An error that the user can fix is one line, and a signal unwinds so that children stop."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        command(argv)
    except ChituError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
