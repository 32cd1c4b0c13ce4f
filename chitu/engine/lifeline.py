"""A rank's standard input: a socket to its launcher. See chitu/protocol/messages.py."""

import os
import shutil
import threading
from contextlib import suppress
from typing import NoReturn

import msgspec

from chitu.config.place import Orders
from chitu.engine.watch import Watch


class Lifeline:
    """Every way in which a rank ends goes through here."""

    def __init__(self) -> None:
        self._reader = open(0, "rb")  # noqa: SIM115 (for as long as the process)
        self.orders = msgspec.json.decode(self._reader.readline(), type=Orders)
        self.watch = Watch(self.end)
        self._ending = threading.Lock()
        threading.Thread(target=self._follow_launcher, daemon=True).start()

    def end(self, fault: str, *, quietly: bool = False) -> NoReturn:
        """From any thread, whatever the others are doing. The first fault is the one that stays."""
        self._ending.acquire()
        with suppress(OSError):
            os.write(0, fault.encode(errors="replace"))
        self.watch.stop(None if quietly else fault)
        os._exit(1 if fault else 0)

    def _follow_launcher(self) -> NoReturn:
        place, said = self.orders.place, b""
        with suppress(OSError):
            said = self._reader.read()
        fault = said.decode().strip()
        if not said:
            fault = f"The launcher of rank {place.rank} died."
            shutil.rmtree(place.folder, ignore_errors=True)
        elif place.rank and not fault:
            fault = f"Rank {place.rank} was shut down."
        self.end(fault, quietly=place.local_rank > 0)  # a node's first rank speaks for all
