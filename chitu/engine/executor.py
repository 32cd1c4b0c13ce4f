"""Runs a step on every rank, and gathers the results on rank 0."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from chitu.checkpoint import describe
from chitu.config.layout import Layout, RankInfo
from chitu.config.schema import Config, settings
from chitu.distributed.checks import check_collectives, check_p2p
from chitu.distributed.group import Ranks, init_process_groups
from chitu.distributed.rendezvous import ControlChannel, rendezvous_with
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.gpu.device import Gpu
from chitu.ops.reference import Ops
from chitu.protocol.step import Step, StepFuture, StepResult, StepRunner

T = TypeVar("T")

# All ranks must agree on the settings with these prefixes, except those that are a node's own.
_SHARED_SETTINGS = (
    *("infer.", "debug.", "dtype", "quant", "float_16", "use_float32", "keep_", "skip_"),
)
_NODE_SETTINGS = {
    *("node_rank", "rendezvous", "rendezvous_timeout", "memory_utilization"),
    *("mtp_path", "draft_model"),
    *("num_threads", "load_threads", "bind_process_to_cpu", "bind_thread_to_cpu", "compile_cache"),
}


class Executor:
    """Every rank has one. Rank 0 calls `execute` and `collect`, and the others answer."""

    def __init__(self, control: "ControlPlane", runner: StepRunner) -> None:
        self.control, self.runner = control, runner
        self._layout, self._rank = control.ranks.layout, control.ranks.rank
        self._channel = control.channel

    def execute(self, steps: list[Step]) -> StepFuture:
        """Starts a step for each data-parallel rank. The future is that of rank 0's own part."""
        if channel := self._channel:
            for rank in range(1, self._layout.world):
                channel.send(steps[self._layout.index("dp", rank)], rank)
        return self.runner(steps[0])

    def collect(self, steps: list[Step], future: StepFuture) -> list[StepResult]:
        """Waits for the result of each of those steps."""
        own = future.result()
        if not (channel := self._channel):
            return [own]
        results = []
        for dp_rank, step in enumerate(steps):
            ranks = self._reporting_ranks(dp_rank, step)
            results.append(_merge([channel.receive(StepResult, r) if r else own for r in ranks]))
        return results

    def has_step(self) -> bool:
        assert self._channel
        return self._channel.has_message()

    def receive_step(self) -> Step:
        assert self._channel
        return self._channel.receive(Step)

    def send_result(self, step: Step, result: StepResult) -> None:
        assert self._channel
        if self._rank in self._reporting_ranks(self._layout.index("dp", self._rank), step):
            self._channel.send(result)

    def _reporting_ranks(self, dp_rank: int, step: Step) -> list[int]:
        """One rank of the last stage, which samples. With KV transfers, the rest follow it."""
        layout = self._layout
        firsts = range(dp_rank * layout.tp, layout.world, layout.stage)[::-1]
        ranks = [rank for first in firsts for rank in range(first, first + layout.tp)]
        return ranks if step.transfers else ranks[:1]


def _merge(results: list[StepResult]) -> StepResult:
    """A KV fetch is done once it is done on every rank, and has failed if it failed on any."""
    merged, *others = results
    for other in others:
        done = merged.fetched.keys() & other.fetched.keys()
        merged.fetched = {id_: merged.fetched[id_] + other.fetched[id_] for id_ in done}
        merged.fetch_errors |= other.fetch_errors
        merged.kv_addresses += other.kv_addresses
    return merged


def in_background(runner: StepRunner) -> StepRunner:
    """Moves a runner to a thread, so that a CPU, like a GPU, computes while rank 0 schedules."""
    thread = ThreadPoolExecutor(1, "runner")
    return lambda step: thread.submit(lambda: runner(step).result())


@dataclass(frozen=True)
class ControlPlane:
    """A rank's connections to the others: process groups for tensors, a channel for the rest."""

    ranks: Ranks
    channel: ControlChannel | None = None  # None if there is only one rank
    host: str = "127.0.0.1"  # this rank's address, as the others reach it

    @classmethod
    def connect(
        cls,
        config: Config,
        rank_info: RankInfo,
        architecture: dict[str, Any],
        ops: Ops,
        start_heartbeat: Callable[[ControlChannel], None] | None,
    ) -> "ControlPlane":
        infer, layout = config.infer, Layout.of(config.infer)
        if layout.world == 1:
            return cls(Ranks())
        # The ranks of a stage each sample for themselves, so they must compute the same bits.
        shared: dict[str, Any] = {"the instruction set": ops.isa}
        shared |= describe(architecture)
        shared |= {
            key: value
            for key, (_, value) in settings(config).items()
            if key.startswith(_SHARED_SETTINGS) and key.removeprefix("infer.") not in _NODE_SETTINGS
        }
        rendezvous = rendezvous_with(rank_info, layout.world, shared, infer.rendezvous_timeout)
        if start_heartbeat:
            start_heartbeat(ControlChannel(rendezvous, "beats"))
        # Longer than the front end's watchdog, for every stage that a step may wait behind.
        timeout = (layout.pp + 1) * max(infer.watchdog_timeout, 30)
        ranks = init_process_groups(
            rendezvous,
            layout,
            ops.device,
            timeout,
            has_kernels=isinstance(ops, CpuOps),
            symmetric=infer.symmetric_memory and infer.device == "cuda",
        )
        if isinstance(ops.device, Gpu):
            dispatchers = {infer.moe.prefill_token_dispatcher, infer.moe.decode_token_dispatcher}
            check_collectives(
                *(ranks, ops.device, ops.dtype),
                all_to_all=bool(dispatchers & {"deepep-nl", "deepep-ll"}),
                graphs=bool(infer.use_cuda_graph),
            )
        if infer.p2p_check:
            check_p2p(ranks, ops.device)
        return cls(ranks, ControlChannel(rendezvous, "steps"), rendezvous.host)

    def all_gather(self, value: T, kind: Any) -> list[T]:
        """Every rank's value, in rank order. `kind` is the type to decode them as."""
        if not (channel := self.channel):
            return [value]
        if self.ranks.rank:
            channel.send(value)
            return channel.receive(list[kind])
        others = range(1, self.ranks.layout.world)
        values = [value, *(channel.receive(kind, rank) for rank in others)]
        for rank in others:
            channel.send(values, rank)
        return values

    def barrier(self) -> None:
        self.all_gather(None, None)
