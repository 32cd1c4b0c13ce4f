"""The process of one rank: how it starts, and every way in which it ends.

This module must not import torch at the top. That import takes seconds, and a rank has to notice
at once if its launcher exits. The launcher may send the config only while that import runs.
chitu/protocol/messages.py describes the launch.
"""

import gc
import logging
import os
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

import msgspec

from chitu.config.layout import LaunchArgs, Layout
from chitu.config.rules import worker_port
from chitu.engine.read_ahead import reading_ahead
from chitu.errors import ChituError, PeerLostError
from chitu.protocol.messages import Fits
from chitu.utils.machine import defer_full_collections, keep_one_heap, resume_collections
from chitu.utils.processes import setup_logging
from chitu.weights.early import EarlyWeights

if TYPE_CHECKING:
    from chitu.distributed.rendezvous import ControlChannel

log = logging.getLogger("chitu.engine")

_HEARTBEAT_TIMEOUT = 10.0  # seconds, at most
_BEATS_PER_TIMEOUT = 20
_WRITING_SECONDS = (
    1.0  # for which a rank runs on after a shutdown, so its last pages reach the disk
)


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # the launcher gets them too, and it decides
        signal.signal(number, signal.SIG_IGN)
    keep_one_heap()
    gc.disable()  # start-up makes only long-lived objects, and scanning them takes 0.3 s
    parent = ParentPipe()
    try:
        with reading_ahead(parent.wait_for_launch) as early:
            import_module("chitu.engine.startup")
    except Exception as error:
        traceback.print_exc()
        parent.exit(f"engine failed: {error!r}")
    args = parent.wait_for_launch()
    config, rank_info = args.config, args.place
    name = f"rank {rank_info.rank}" if Layout.of(config.infer).world > 1 else "engine"
    worker = f"worker {worker_port(config.dp_config)}, " if config.dp_config.enabled else ""
    # A node's other ranks would only repeat what its first one logs.
    quiet = rank_info.local_rank and config.serve.log_level != "debug"
    setup_logging(worker + name, "error" if quiet else config.serve.log_level)
    try:
        _run_rank(parent, early)
    except PeerLostError as error:
        time.sleep(_HEARTBEAT_TIMEOUT + 2)  # lets the heartbeat exit first, with the real cause
        parent.exit(f"{name}: {error}")
    except ChituError as error:
        parent.exit(f"{name}: {error}" if rank_info.rank else str(error))
    except Exception as error:
        log.exception("failed")
        parent.exit(f"{name} failed: {error!r}")


def _run_rank(parent: "ParentPipe", early: EarlyWeights) -> NoReturn:
    from chitu.engine.core import FrontendSocket, StatsLogger, run_engine, run_follower
    from chitu.engine.sharing import CoreLock, memory_needs, with_memory_limit
    from chitu.engine.startup import start_engine, start_follower

    config, rank_info = parent.args.config, parent.args.place
    if rank_info.rank:
        executor = start_follower(config, rank_info, parent.heartbeat.start)
        resume_collections()  # with no queue and no prefix tree, even full ones are quick
        run_follower(executor)
    frontend = FrontendSocket(rank_info.engine_address)
    core_lock = CoreLock(rank_info.shared_folder) if rank_info.shared_folder else None
    if core_lock:
        config = with_memory_limit(config, frontend.ask_for_memory(memory_needs(config)))
    engine, ready = start_engine(
        config,
        lambda: frontend.send(Fits()),
        frontend.receive_vocabulary,
        rank_info,
        parent.heartbeat.start,
        early,
    )
    defer_full_collections()
    frontend.send(ready)
    run_engine(
        engine, frontend, StatsLogger(config.metrics), core_lock if ready.device == "cpu" else None
    )


class ParentPipe:
    """Standard input, a socket to the launcher. When either end exits, so does the other."""

    args: LaunchArgs  # these two are set once `launched` is
    heartbeat: "Heartbeat"

    def __init__(self) -> None:
        self._reader = open(0, "rb")  # noqa: SIM115 (open for the life of the process)
        self.launched = threading.Event()
        self._exiting = threading.Lock()
        threading.Thread(target=self._watch_launcher, daemon=True).start()

    def wait_for_launch(self) -> LaunchArgs:
        self.launched.wait()
        return self.args

    def exit(self, error: str, *, tell_peers: bool = True) -> NoReturn:
        """Ends the process from any thread. The first caller's error is reported; "" is none."""
        self._exiting.acquire()
        with suppress(OSError):
            os.write(0, error.encode(errors="replace"))
        if self.launched.is_set():
            self.heartbeat.stop(error if tell_peers else None)
        os._exit(1 if error else 0)

    def _watch_launcher(self) -> NoReturn:
        try:
            self.args = msgspec.json.decode(self._reader.readline(), type=LaunchArgs)
        except (OSError, msgspec.DecodeError) as cause:  # as when the launcher has died
            self.exit(f"The engine could not read its config: {cause}")
        self.heartbeat = Heartbeat(self.args, self.exit)
        self.launched.set()
        rank_info, message = self.args.place, b""
        with suppress(OSError):
            message = self._reader.read()
        error = message.decode().strip()
        if message and not error and self.args.config.infer.prefix_cache_dir:
            time.sleep(_WRITING_SECONDS)
        if not message:
            error = f"The launcher of rank {rank_info.rank} died."
            shutil.rmtree(rank_info.folder, ignore_errors=True)
        elif rank_info.rank and not error:
            error = f"Rank {rank_info.rank} was shut down."
        self.exit(error, tell_peers=not rank_info.local_rank)  # one report for each node


class Heartbeat:
    """Rank 0 and each other rank watch one another, so when one exits or hangs, all exit.

    A beat is None, and a rank's last message is its error. Missed beats are counted and no clock is
    read, so a job that is suspended as a whole does not time out.
    """

    def __init__(self, args: LaunchArgs, on_exit: Callable[[str], NoReturn]) -> None:
        infer = args.config.infer
        peers = [0] if args.place.rank else range(1, Layout.of(infer).world)
        self._missed_beats = dict.fromkeys(peers, 0)
        # Shorter than the front end's watchdog, which could not say which rank is at fault.
        self._timeout = min(_HEARTBEAT_TIMEOUT, infer.watchdog_timeout / 2)
        self._on_exit = on_exit
        self._channel: ControlChannel | None = None
        self._lock = threading.Lock()  # guards the channel

    def start(self, channel: "ControlChannel") -> None:
        self._channel = channel
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self, last_message: str | None) -> None:
        with self._lock:
            if channel := self._channel:
                for rank in self._missed_beats:
                    channel.send(last_message, rank)
                channel.close()
            self._channel = None

    def _run(self) -> None:
        while (error := self._beat()) is None:
            time.sleep(self._timeout / _BEATS_PER_TIMEOUT)
        self._on_exit(error)

    def _beat(self) -> str | None:
        """Returns the reason to exit, or None to go on."""
        with self._lock:
            if not (channel := self._channel):
                return None
            for rank, error in channel.drain(str | None):
                if error is not None:
                    return str(error)
                self._missed_beats[rank] = 0
            for rank in self._missed_beats:
                channel.send(None, rank)
                self._missed_beats[rank] += 1
                if self._missed_beats[rank] > _BEATS_PER_TIMEOUT:
                    return (
                        f"Rank {rank} is dead, frozen or cut off: "
                        f"no heartbeat for {self._timeout:g} s."
                    )
        return None


if __name__ == "__main__":
    main()
