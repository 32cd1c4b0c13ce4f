"""Start-up checks of the links between ranks, against results that every rank can work out."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from chitu.config.layout import Axis
from chitu.distributed.group import TWO_SHOT_SIZE, Ranks
from chitu.distributed.transports import Transport
from chitu.errors import ChituError, PeerLostError
from chitu.ops.device import Device
from chitu.ops.gpu.device import Gpu

log = logging.getLogger(__name__)

_Inputs = Callable[[int], Tensor]  # each rank's, on the host


class _Collective(NamedTuple):
    name: str
    members: range
    run: Callable[[Tensor], Tensor]  # it leaves its input as it is
    expected: Callable[[_Inputs], Tensor]


def check_collectives(
    ranks: Ranks, gpu: Gpu, dtype: torch.dtype, *, all_to_all: bool, graphs: bool
) -> None:
    """Runs each collective of this layout eagerly, and with `graphs` from a captured graph too.

    `all_to_all` says that a token dispatcher uses one even without data parallelism.
    """
    shape = (max(3 * ranks.layout.stage, 8), TWO_SHOT_SIZE // 8)
    x = gpu.zeros(shape, dtype)

    def inputs(attempt: int, rank: int) -> Tensor:
        """Small integers, whose sums are exact in any order and any dtype."""
        generator = torch.Generator().manual_seed(2 * rank + attempt)
        return torch.randint(-2, 3, shape, generator=generator, dtype=torch.float32)

    for each in _collectives(ranks, all_to_all):
        for attempt, how in enumerate(["eagerly", "in a captured graph"][: 1 + graphs]):
            what = f"the {each.name} among ranks {list(each.members)}, run {how},"
            log.debug("checking %s", what.rstrip(","))
            try:
                run = gpu.capture(partial(each.run, x)) if attempt else partial(each.run, x)
                # After the capture, so that what the capture left behind is not the answer.
                x.copy_(gpu.upload(inputs(attempt, ranks.rank).numpy()))
                result = gpu.download(run())
                gpu.record_event().synchronize()
            except PeerLostError as error:
                raise PeerLostError(f"{what} failed: {error}") from None
            except RuntimeError as error:
                raise ChituError(f"{what} failed: {error}") from None
            if not result.float().equal(each.expected(partial(inputs, attempt))):
                advice = ", or set infer.use_cuda_graph=false" if attempt else ""
                raise ChituError(
                    f"{what} gave a wrong result on rank {ranks.rank}: start again with "
                    f"NCCL_DEBUG=INFO to see which links it takes{advice}"
                )
    log.info("every collective of rank %d gives the right result", ranks.rank)


def _collectives(ranks: Ranks, all_to_all: bool) -> Iterator[_Collective]:
    """In the same order on every rank. No others, as NCCL keeps buffers for each kind it ran."""
    layout = ranks.layout
    if layout.tp > 1:
        yield _all_reduce(ranks, "small all-reduce", slice(1))
        yield _all_reduce(ranks, "all-reduce", slice(None))
        if (link := ranks.group("tp").torch_transport) and link.symmetric:
            yield _all_reduce(ranks, "two-shot all-reduce", slice(8), times=16)
            yield _all_reduce(ranks, "large all-reduce", slice(8), times=520)  # left to NCCL
        yield _all_gather(ranks, "all-gather", "tp", [2] * layout.tp)
    if layout.dp > 1:
        uneven = [rank % 3 for rank in range(layout.dp)]  # an idle rank has no rows
        for kind, rows in (("", [2] * layout.dp), ("uneven ", uneven)):
            yield _all_gather(ranks, f"{kind}all-gather", "dp", rows)
            yield _reduce_scatter(ranks, f"{kind}reduce-scatter", rows)
    if layout.dp > 1 or (all_to_all and layout.tp > 1):
        yield _all_to_all(ranks)
    if layout.pp > 1:
        yield _send_and_receive(ranks)


def _all_reduce(ranks: Ranks, name: str, rows: slice, times: int = 1) -> _Collective:
    members = ranks.layout.members("tp", ranks.rank)

    def run(x: Tensor) -> Tensor:
        ranks.group("tp").all_reduce(y := x[rows].repeat(times, 1))
        return y

    return _Collective(
        name, members, run, lambda inputs: _sum(inputs, members)[rows].repeat(times, 1)
    )


def _all_gather(ranks: Ranks, name: str, axis: Axis, rows: list[int]) -> _Collective:
    group, members = ranks.group(axis), ranks.layout.members(axis, ranks.rank)
    return _Collective(
        name,
        members,
        lambda x: group.all_gather(x[: rows[group.index]], rows)(),
        lambda inputs: torch.cat([inputs(r)[:n] for r, n in zip(members, rows, strict=True)]),
    )


def _reduce_scatter(ranks: Ranks, name: str, rows: list[int]) -> _Collective:
    shards, members = ranks.shard_group("stage"), ranks.layout.members("stage", ranks.rank)
    own = slice(sum(rows[: shards.dp.index]), sum(rows[: shards.dp.index + 1]))

    def run(x: Tensor) -> Tensor:
        y = x.new_zeros(x[own].shape)
        shards.reduce_scatter(x[: sum(rows)].clone(), rows, into=y)()
        return y

    return _Collective(name, members, run, lambda inputs: _sum(inputs, members)[own])


def _all_to_all(ranks: Ranks) -> _Collective:
    group, members = ranks.group("stage"), ranks.layout.members("stage", ranks.rank)
    return _Collective(
        "all-to-all",
        members,
        lambda x: torch.stack(group.exchange(list(x[: group.size]), [x[0].shape] * group.size)()),
        lambda inputs: torch.stack([inputs(rank)[group.index] for rank in members]),
    )


def _send_and_receive(ranks: Ranks) -> _Collective:
    """The first stage's input passes down the pipeline."""
    group, members = ranks.group("pp"), ranks.layout.members("pp", ranks.rank)

    def run(x: Tensor) -> Tensor:
        y = x.clone()
        if group.index:
            group.receive_from_previous(y)
        if group.index + 1 < group.size:
            group.send_to_next(y)
        return y

    return _Collective("send and receive", members, run, lambda inputs: inputs(members[0]))


def _sum(inputs: _Inputs, members: range) -> Tensor:
    return torch.stack([inputs(rank) for rank in members]).sum(0)


def check_p2p(ranks: Ranks, device: Device) -> None:
    """Sends a megabyte both ways over every link, and checks that it arrives whole."""

    def pattern(source: int, target: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(source * ranks.layout.world + target)
        return torch.rand(1 << 18, generator=generator).to(device.torch_device)

    for members, group in ranks.groups.items():
        sent = [pattern(ranks.rank, other) for other in members]
        for transport in dict.fromkeys(
            cast(list[Transport], [group.torch_transport, group.transport])
        ):
            received = transport.exchange(sent, [part.shape for part in sent])()
            for other, part in zip(members, received, strict=True):
                if not part.equal(pattern(other, ranks.rank)):
                    raise ChituError(
                        f"infer.p2p_check: data from rank {other} reached rank {ranks.rank} damaged"
                    )
    log.info("infer.p2p_check: every link of rank %d carries data whole", ranks.rank)
