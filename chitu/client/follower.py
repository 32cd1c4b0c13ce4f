"""The command on a node that has no rank 0: it only keeps its ranks."""

import logging
import signal
import sys
from contextlib import closing

from chitu.client.process import Launcher
from chitu.config.schema import Config
from chitu.errors import ChituError

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5.0


def follow(config: Config) -> None:
    """Returns when rank 0 shuts down. Raises ChituError if any rank fails."""

    def drain(*_: object) -> None:
        """A job's nodes all get SIGTERM at once, and rank 0 needs these ranks while it drains."""
        seconds = config.serve.drain_timeout + _GRACE_SECONDS
        log.info("Stopping with rank 0, or in %g s. A second signal stops at once.", seconds)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, lambda *_: sys.exit(0))
        signal.setitimer(signal.ITIMER_REAL, seconds)

    with closing(Launcher(config)) as launcher:
        launcher.start_remaining()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, drain)
        if fault := launcher.wait():
            raise ChituError(fault)
