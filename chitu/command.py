"""How every command ends."""

import signal
import sys
from collections.abc import Callable

from chitu.errors import ChituError


def run_command(
    command: Callable[[list[str]], None], argv: list[str], *, serves: bool = False
) -> None:
    """An error that the user can fix is one line, and a signal unwinds so that children stop.

    SIGTERM is how a command that `serves` is meant to end. Any other has not done its work.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if serves else 128 + signal.SIGTERM))
    try:
        command(argv)
    except ChituError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
