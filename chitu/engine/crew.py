"""What the ranks say to each other, apart from tensors."""

from dataclasses import dataclass
from typing import Any, TypeVar

from chitu.config.architecture import describe
from chitu.config.keys import settings
from chitu.config.layout import Layout
from chitu.config.place import Place
from chitu.config.schema import Config
from chitu.distributed.ranks import Ranks, check_links, link_ranks
from chitu.distributed.rendezvous import meet
from chitu.distributed.star import Star
from chitu.engine.watch import Watch
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.interface import Ops
from chitu.protocol.step import Step, StepResult

T = TypeVar("T")

ALIKE = ("infer.", "debug.", "dtype", "quant", "float_16", "use_float32", "keep_", "skip_")
LOCAL = {
    *("node_rank", "rendezvous", "rendezvous_timeout", "mtp_path", "memory_utilization"),
    *("num_threads", "load_threads", "bind_process_to_cpu", "bind_thread_to_cpu", "compile_cache"),
}


@dataclass(frozen=True)
class Crew:
    ranks: Ranks
    star: Star | None = None  # a rank alone needs none
    host: str = "127.0.0.1"  # this rank's, as the others reach it

    @classmethod
    def join(
        cls,
        config: Config,
        place: Place,
        architecture: dict[str, Any],
        ops: Ops,
        watch: Watch | None,
    ) -> "Crew":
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
            watch.start(Star(meeting, "beats"), place.rank, layout.world, infer.watchdog_timeout)
        # Longer than the front's own deadline, for every stage that a step may wait behind.
        seconds = (layout.pp + 1) * max(infer.watchdog_timeout, 30)
        ranks = link_ranks(
            meeting, layout, ops.device, seconds, has_kernels=isinstance(ops, CpuOps)
        )
        if infer.p2p_check:
            check_links(ranks, ops.device)
        return cls(ranks, Star(meeting, "steps"), meeting.host)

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
