"""What the ranks say to each other, apart from tensors."""

import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import msgspec

from chitu.checkpoint.architecture import describe
from chitu.config.layout import LaunchArgs, Layout, RankInfo
from chitu.config.schema import Config, settings
from chitu.distributed.group import Ranks, check_links, link_ranks
from chitu.distributed.rendezvous import ControlChannel, meet
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.interface import Ops
from chitu.protocol.step import Step, StepResult

# MERGED chitu.engine.watch
# Ranks watch each other, so that when one ends or freezes, all end and say why.

SILENCE = 10.0  # seconds without a beat, at most
TICKS = 20


class Heartbeat:
    """Rank 0 and each of the others exchange beats: None while it lives, and then its last word.

    Silence is counted in ticks, so time that the whole job spends suspended is not held against
    anyone.
    """

    def __init__(self, end: Callable[[str], NoReturn]) -> None:
        """`end` takes a fault, or "" if the job is simply over."""
        self._end = end
        self._lock = threading.Lock()  # for the socket
        self._star: ControlChannel | None = None
        self._silent: dict[int, int] = {}  # ticks, by rank

    def start(self, star: ControlChannel, rank: int, world: int, watchdog_timeout: float) -> None:
        self._star, self._silent = star, dict.fromkeys([0] if rank else range(1, world), 0)
        seconds = min(SILENCE, watchdog_timeout / 2)  # before the front, which can't name the rank
        threading.Thread(target=self._keep, args=(seconds,), daemon=True).start()

    def stop(self, last_word: str | None) -> None:
        with self._lock:
            if star := self._star:
                for rank in self._silent:
                    star.send(last_word, rank)
                star.close()
            self._star = None

    def _keep(self, seconds: float) -> None:
        while (verdict := self._tick(seconds)) is None:
            time.sleep(seconds / TICKS)
        self._end(verdict)

    def _tick(self, seconds: float) -> str | None:
        with self._lock:
            if not (star := self._star):
                return None
            for rank, last_word in star.arrivals(str | None):
                if last_word is not None:
                    return str(last_word)
                self._silent[rank] = 0
            for rank in self._silent:
                star.send(None, rank)
                self._silent[rank] += 1
                if self._silent[rank] > TICKS:
                    return f"Rank {rank} is dead, frozen or cut off: no word for {seconds:g} s."
        return None


# MERGED chitu.engine.crew
# What the ranks say to each other, apart from tensors.

T = TypeVar("T")

ALIKE = ("infer.", "debug.", "dtype", "quant", "float_16", "use_float32", "keep_", "skip_")
LOCAL = {
    *("node_rank", "rendezvous", "rendezvous_timeout", "mtp_path", "memory_utilization"),
    *("num_threads", "load_threads", "bind_process_to_cpu", "bind_thread_to_cpu", "compile_cache"),
}


@dataclass(frozen=True)
class Executor:
    ranks: Ranks
    star: ControlChannel | None = None  # a rank alone needs none
    host: str = "127.0.0.1"  # this rank's, as the others reach it

    @classmethod
    def join(
        cls,
        config: Config,
        place: RankInfo,
        architecture: dict[str, Any],
        ops: Ops,
        watch: Heartbeat | None,
    ) -> "Executor":
        infer, layout = config.infer, Layout.of(config.infer)
        if layout.world == 1:
            return cls(Ranks())
        # A stage's ranks each sample for themselves, so they must compute the same bits.
        facts: dict[str, Any] = {"the instruction set": ops.isa}
        facts |= describe(architecture)
        facts |= {
            key: value
            for key, (_, value) in settings(config).items()
            if key.startswith(ALIKE) and key.removeprefix("infer.") not in LOCAL
        }
        meeting = meet(place, layout.world, facts, infer.rendezvous_timeout)
        if watch:
            watch.start(
                ControlChannel(meeting, "beats"), place.rank, layout.world, infer.watchdog_timeout
            )
        # Longer than the front's own deadline, for every stage that a step may wait behind.
        seconds = (layout.pp + 1) * max(infer.watchdog_timeout, 30)
        ranks = link_ranks(
            meeting, layout, ops.device, seconds, has_kernels=isinstance(ops, CpuOps)
        )
        if infer.p2p_check:
            check_links(ranks, ops.device)
        return cls(ranks, ControlChannel(meeting, "steps"), meeting.host)

    def share(self, value: T, kind: Any) -> list[T]:
        """Every rank's value, once all have given theirs."""
        if not (star := self.star):
            return [value]
        if self.ranks.rank:
            star.send(value)
            return star.receive(list[kind])
        values = [value, *(star.receive(kind, rank) for rank in self._others)]
        for rank in self._others:
            star.send(values, rank)
        return values

    def hand_out(self, steps: list[Step]) -> None:
        """`steps` has one for each data-parallel rank."""
        for rank in self._others:
            assert self.star
            self.star.send(steps[self.ranks.layout.index("dp", rank)], rank)

    def results(self, steps: list[Step], own: StepResult) -> list[StepResult]:
        """One for each data-parallel rank."""
        if not (star := self.star):
            return [own]
        return [
            _merged([star.receive(StepResult, r) if r else own for r in self._reporters(dp, step)])
            for dp, step in enumerate(steps)
        ]

    def step_has_come(self) -> bool:
        assert self.star
        return self.star.has_message()

    def next_step(self) -> Step:
        assert self.star
        return self.star.receive(Step)

    def report(self, step: Step, result: StepResult) -> None:
        rank = self.ranks.rank
        if self.star and rank in self._reporters(self.ranks.layout.index("dp", rank), step):
            self.star.send(result)

    @property
    def _others(self) -> range:
        return range(1, self.ranks.layout.world)

    def _reporters(self, dp: int, step: Step) -> list[int]:
        """One of the last stage, which samples; and then for transfers, all that share the step."""
        layout = self.ranks.layout
        firsts = range(dp * layout.tp, layout.world, layout.stage)[::-1]
        everyone = [rank for first in firsts for rank in range(first, first + layout.tp)]
        return everyone if step.transfers else everyone[:1]


def _merged(results: list[StepResult]) -> StepResult:
    whole, *others = results
    for other in others:
        both = whole.fetched.keys() & other.fetched.keys()
        whole.fetched = {id_: whole.fetched[id_] + other.fetched[id_] for id_ in both}
        whole.unfetched |= other.unfetched
        whole.holders += other.holders
    return whole


# MERGED chitu.engine.lifeline
# A rank's standard input: a socket to its launcher. See chitu/protocol/messages.py.


class ParentPipe:
    """Every way in which a rank ends goes through here."""

    def __init__(self) -> None:
        self._reader = open(0, "rb")  # noqa: SIM115 (for as long as the process)
        self.orders = msgspec.json.decode(self._reader.readline(), type=LaunchArgs)
        self.watch = Heartbeat(self.end)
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
