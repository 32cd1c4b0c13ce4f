"""The collectives of GPU ranks, with gloo in NCCL's place, and their check at start."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from chitu.config.layout import Layout, RankInfo
from chitu.distributed import symmetric
from chitu.distributed.checks import check_collectives
from chitu.distributed.group import TWO_SHOT_SIZE, init_process_groups
from chitu.distributed.rendezvous import rendezvous_with
from chitu.distributed.transports import TorchTransport
from chitu.engine import startup
from chitu.errors import ChituError
from chitu.ops.device import Device
from support.engine import LocalEngine
from support.gpus import TapedProcessGroup, Taping, engines_on


class Watched(TapedProcessGroup):
    """It notes each call's name, and does what `faults` has for that name instead."""

    def __init__(self, group, gpu, calls, faults):
        super().__init__(group, gpu)
        self._calls, self._faults = calls, faults

    def __getattr__(self, name):
        real = super().__getattr__(name)

        def start(*arguments):
            self._calls.add(name)
            if fault := self._faults.get(name):
                return fault(self._gpu) or real(*arguments)
            return real(*arguments)

        return start


class Job:
    """Ranks that are threads."""

    def __init__(self, folders, monkeypatch):
        self.calls, self.faults, self._folders = set(), {}, folders
        start = TorchTransport.__init__

        def watched(transport, *where, device, **options):
            start(transport, *where, device=device, **options)
            if device.is_async:
                transport._group = Watched(transport._group, device, self.calls, self.faults)

        monkeypatch.setattr(TorchTransport, "__init__", watched)

    def run(self, layout, work, make_device=Taping, **options):
        """Gives each rank's result, or its error."""
        folder = str(self._folders.mktemp("job"))

        def rank(number):
            place = RankInfo(number, layout.world, folder=folder)
            rendezvous, device = rendezvous_with(place, layout.world, {}, 20), make_device()
            ranks = init_process_groups(
                rendezvous, layout, device, 20, has_kernels=False, **options
            )
            try:
                return ranks, work(ranks, device)  # its links stay open until all are done
            except ChituError as error:
                return ranks, error

        with ThreadPoolExecutor(layout.world) as pool:
            return [result for _, result in list(pool.map(rank, range(layout.world)))]


@pytest.fixture
def job(tmp_path_factory, monkeypatch):
    return Job(tmp_path_factory, monkeypatch)


class Invariant(Taping):
    batch_invariant = True


def check(ranks, gpu, graphs=True):
    check_collectives(ranks, gpu, torch.bfloat16, all_to_all=False, graphs=graphs)


def noise(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank)).bfloat16()


@pytest.mark.parametrize(
    ("layout", "gpu", "calls"),
    [
        (Layout(tp=2), Taping, "allreduce _allgather_base"),
        (Layout(pp=3), Taping, "send recv"),
        (Layout(dp=3), Taping, "_allgather_base _reduce_scatter_base alltoall_base"),
        (Layout(2, 2), Taping, "allreduce _allgather_base _reduce_scatter_base alltoall_base"),
        (Layout(3, 2), Invariant, "_allgather_base alltoall_base"),
    ],
    ids=str,
)
def test_a_layout_passes_its_check_with_just_its_own_collectives(job, layout, gpu, calls):
    assert job.run(layout, check, gpu) == [None] * layout.world
    assert job.calls == set(calls.split())


@pytest.mark.parametrize("wrong", [None, "two_shot_all_reduce_out"])
def test_symmetric_memory_takes_the_smaller_all_reduces_and_is_checked(job, monkeypatch, wrong):
    """Stand-ins for torch's CUDA kernels are called through its own schemas."""
    buffers, barrier = [], threading.Barrier(2, timeout=20)

    def reduce(name, shared, out):
        job.calls.add(name)
        assert any(shared.data_ptr() == buffer.data_ptr() for buffer in buffers)
        barrier.wait()
        parts = [buffer[: out.nbytes].view(out.dtype).view(out.shape) for buffer in buffers]
        out.copy_(shared if name == wrong else sum(parts))
        barrier.wait()
        return out

    one, two = "one_shot_all_reduce_copy_out", "two_shot_all_reduce_out"
    monkeypatch.setattr(symmetric.symmetric_memory, "empty", torch.empty)
    monkeypatch.setattr(symmetric.symmetric_memory, "rendezvous", lambda x, _: buffers.append(x))
    monkeypatch.setattr(symmetric, "c10d", Mock())  # a process has one group of each name
    with torch.library._scoped_library("symm_mem", "IMPL") as kernels:
        kernels.impl(one, lambda shared, x, op, _, out: reduce(one, shared.copy_(x), out), "CPU")
        kernels.impl(two, lambda shared, op, _, out: reduce(two, shared, out), "CPU")
        results = job.run(Layout(tp=2), check, symmetric=True)
    if wrong:
        assert all("two-shot all-reduce" in str(error) for error in results)
    else:
        assert results == [None, None] and job.calls == {one, two, "allreduce", "_allgather_base"}


def test_symmetric_memory_that_cannot_be_had_stops_the_start():
    with pytest.raises(ChituError, match="symmetric_memory=true needs GPUs that can map"):
        symmetric.SymmetricAllReduce(torch.distributed.HashStore(), "none", 0, 2, Device())


def test_equal_parts_need_no_all_to_all(job):
    def work(ranks, gpu):
        shards, x = ranks.shard_group("stage"), torch.full((2, 3), 1.0 + ranks.rank // 2)
        shards.reduce_scatter(shards.dp.all_gather(x, [2, 2])(), [2, 2], into=x)()
        ranks.shard_group("tp").reduce_scatter(x.clone(), [2], into=x)()
        return x.unique().tolist()

    assert job.run(Layout(tp=2, dp=2), work) == [[8], [8], [16], [16]]
    assert job.calls == {"_allgather_base", "_reduce_scatter_base", "allreduce"}


@pytest.mark.parametrize("rows", [0, 3])
def test_logits_are_gathered_from_a_vocabulary_that_does_not_divide(job, rows):
    logits, widths = noise(0, rows, 8), [2, 3, 3]

    def work(ranks, gpu):
        own = logits.split(widths, 1)[ranks.rank]
        return ranks.shard_group("tp").gather_outputs(own, [rows], widths)

    assert all(whole.equal(logits) for whole in job.run(Layout(tp=3), work))
    assert job.calls <= {"_allgather_base"}


def test_batch_invariant_sums_have_the_bits_of_cpu_ranks_at_any_size(job):
    def work(ranks, device):
        x = noise(ranks.rank, 4, TWO_SHOT_SIZE)
        small, large, own = x[0, :100].clone(), x.clone(), torch.empty_like(x[:2])
        for each in (small, large, x[:0]):
            ranks.group("tp").all_reduce(each)
        assert small.equal(large[0, :100])
        ranks.shard_group("stage").reduce_scatter(x, [2, 2], into=own)()
        return torch.cat([large, own])

    on_gpus, on_cpus = (job.run(Layout(tp=3, dp=2), work, kind) for kind in (Invariant, Device))
    assert all(map(torch.equal, on_gpus, on_cpus))
    assert job.calls == {"alltoall_base"}


SKIPPED = TapedProcessGroup(None, None)  # as a call's result: there is nothing to wait for


@pytest.mark.parametrize(
    ("call", "layout", "name"),
    [
        ("allreduce", Layout(tp=2), "small all-reduce"),
        ("_allgather_base", Layout(tp=2), "all-gather"),
        ("_reduce_scatter_base", Layout(dp=2), "reduce-scatter"),
    ],
    ids=str,
)
def test_a_collective_that_does_nothing_is_named(job, call, layout, name):
    job.faults[call] = lambda gpu: SKIPPED
    for error in job.run(layout, check):
        assert f"the {name} among ranks [0, 1], run eagerly, gave a wrong result" in str(error)


def test_a_collective_that_a_graph_leaves_out_is_named(job):
    job.faults["allreduce"] = lambda gpu: gpu.tape is not None and SKIPPED
    for error in job.run(Layout(tp=2), check):
        assert "all-reduce among ranks [0, 1], run in a captured graph, gave a wrong" in str(error)
    assert job.run(Layout(tp=2), lambda *rank: check(*rank, graphs=False)) == [None, None]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # rank 1's
def test_a_library_error_stops_the_start_before_the_model_is_opened(job, monkeypatch):
    def refuse(gpu):
        raise RuntimeError("unhandled cuda error")

    pytest.importorskip("triton")
    job.faults["allreduce"] = refuse
    monkeypatch.setattr("chitu.engine.self_check.check_gpu", lambda *_: None)  # it is slow
    monkeypatch.setattr(startup, "open_model", lambda _: pytest.fail("it went on"))
    with (
        engines_on(Taping, "cpu"),
        pytest.raises(ChituError, match=r"all-reduce .* failed: .* unhandled cuda error"),
    ):
        LocalEngine("Qwen3-8B", miniature=True, attn_type="triton", tp_size=2)
