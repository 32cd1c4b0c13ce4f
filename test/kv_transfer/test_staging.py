"""Mooncake reads and writes a staging buffer on the device, of which the CPU plays the part."""

import ctypes
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from chitu.engine import startup
from chitu.kv_transfer.staging import StagingBuffer
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.device import Device
from chitu.protocol.messages import Sampling
from support.cluster import PD
from support.engine import LocalEngine, request
from support.gpus import Dataless, Late, engines_on
from support.network import inside, two_hosts
from support.pair import WORKER, Pair, continued
from support.server import wait_until

MOONCAKE = {f"{PD}.transport": "mooncake"}
PER_TOKEN = 2 * 2 * 64 * 2  # layers, heads, channels and bytes
SIZE = 120 * PER_TOKEN
ASKED = [request(range(30, 30 + n), 6, Sampling(seed=n), logprobs=1) for n in (70, 17, 1)]


class Mooncake:
    """One object for every rank's Transfer Engine. It reads and writes only registered memory."""

    SUPPORT_CUDA = True

    def __init__(self):
        self.regions, self.registered, self.targets = {}, [], []
        self.TransferEngine = lambda: self

    def initialize(self, *_):
        return 0

    def get_rpc_port(self):
        return 1

    def register_memory(self, address, size):
        self.regions[address] = size
        self.registered.append(size)
        return 0

    def unregister_memory(self, address):
        del self.regions[address]

    def batch_transfer_sync_read(self, peer, targets, sources, sizes):
        self.targets.append(targets[0])
        for *ends, size in zip(targets, sources, sizes, strict=True):
            regions = list(self.regions.items())
            assert all(any(0 <= end - at <= n - size for at, n in regions) for end in ends)
            ctypes.memmove(*ends, size)
        return 0


@pytest.fixture
def mooncake(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake", SimpleNamespace(engine=(engine := Mooncake())))
    return engine


@pytest.fixture
def staged(monkeypatch):
    monkeypatch.setattr(startup, "_staging_size", lambda *_: SIZE)


@pytest.fixture(scope="module")
def expected(tiny):
    return bits(LocalEngine(tiny).run(*ASKED))


def bits(outputs):
    return [(output.tokens, output.logprobs) for output in outputs]


def test_no_host_buffer_is_registered_and_blocks_are_reused(
    tiny, expected, mooncake, staged, monkeypatch
):
    monkeypatch.setattr(CpuOps, "device", Late())
    with Pair(tiny, **MOONCAKE, page_size=8, prefix_cache=False) as pair:
        for address, size in mooncake.regions.items():
            ctypes.memset(address, 0xFF, size)  # NaNs, where a last page is not full
        assert bits(pair.run(*ASKED)) == bits(pair.run(*ASKED[::-1]))[::-1] == expected
    assert mooncake.registered == [SIZE, SIZE]


def test_what_does_not_fit_goes_through_the_host(tiny, expected, mooncake, staged, caplog):
    with Pair(tiny, **MOONCAKE, prefix_cache=False) as pair:
        assert bits(pair.run(*ASKED, *ASKED)) == 2 * expected
    assert len(mooncake.registered) > 2 and list(mooncake.regions.values()) == [SIZE, SIZE]
    assert caplog.text.count("has no room") == 2  # once for each worker


@pytest.mark.parametrize(
    ("protocol", "name", "fault", "reason"),
    [
        ("tcp", "SUPPORT_CUDA", True, "only mooncake_protocol=rdma"),
        ("rdma", "SUPPORT_CUDA", False, "no support for CUDA"),
        ("rdma", "register_memory", lambda *_: -1, "needs GPUDirect RDMA"),
        ("rdma", "batch_transfer_sync_read", lambda *_: -1, "could not read"),
        ("rdma", "batch_transfer_sync_read", lambda *_: 0, "arrived damaged"),
    ],
)
def test_a_start_that_falls_back_says_why(
    tiny, mooncake, staged, caplog, protocol, name, fault, reason
):
    setattr(mooncake, name, fault)
    LocalEngine(tiny, **WORKER | MOONCAKE | {f"{PD}.mooncake_protocol": protocol})
    assert "go through host memory" in caplog.text and reason in caplog.text
    assert not mooncake.regions


@pytest.mark.parametrize("status", [None, -1], ids=["aborted", "abandoned"])
def test_a_block_that_bytes_may_still_reach_is_not_lent(tiny, expected, mooncake, staged, status):
    over, held = threading.Event(), []

    def stuck(peer, targets, *_):
        del mooncake.batch_transfer_sync_read
        held.append(targets[0])
        return status or over.wait(30) - 1

    with Pair(tiny, **MOONCAKE) as pair:
        pair.callback(over.set)
        mooncake.batch_transfer_sync_read, engine = stuck, pair.decode.engine
        engine.scheduler.add(replace(continued(ASKED[0], pair.run_prefill(ASKED[0])), id=7), 0)
        engine.step()
        wait_until(lambda: held)
        engine.scheduler.remove(7)
        [rest] = pair.decode.run(continued(ASKED[1], pair.run_prefill(ASKED[1])))
        assert rest.tokens == expected[1][0][1:]
        assert mooncake.targets[-1] >= held[0] + 70 * PER_TOKEN


def test_a_block_is_lent_again_only_after_the_work_queued_on_it():
    device, done = Device(), []
    staging = StagingBuffer(device, 1024)
    first, second = staging.allocate(300), staging.allocate(512)
    assert second.address == first.address + 512
    device.record_event = lambda: SimpleNamespace(query=lambda: bool(done))
    staging.free(first)
    assert staging.allocate(1) is None
    done.append(True)
    assert staging.allocate(513) is None and staging.allocate(512).address == first.address


def test_the_kv_cache_leaves_room_for_it(mooncake, monkeypatch):
    def take(gpu, transport, size):
        gpu.free -= size
        sizes.append(size)

    def cache_tokens(fraction):
        settings = WORKER | MOONCAKE | {f"{PD}.mooncake_gpu_fraction": fraction}
        small = {"max_reqs": 1, "max_seq_len": 8, "use_cuda_graph": False, "full_warmup": False}
        with engines_on(small_gpu, "cuda"):
            return LocalEngine("Qwen3-8B", miniature=True, **settings, **small).ready.cache_tokens

    def small_gpu():
        (gpu := Dataless()).free = 1 << 32
        return gpu

    pytest.importorskip("triton")
    sizes = []
    monkeypatch.setattr(startup, "open_staging", take)
    monkeypatch.setattr("chitu.engine.self_check.check_gpu", lambda *_: None)
    monkeypatch.setattr(startup, "_worker_facts", lambda *_: {})  # it reads a weight
    monkeypatch.setattr("chitu.weights.source.Source.pieces", lambda *_: [])
    monkeypatch.setattr("chitu.engine.memory.MOST_SPARE_PAGES", 1 << 30)
    assert cache_tokens(0.25) / cache_tokens(0) == pytest.approx(0.75, abs=0.02)
    assert sizes == [1 << 30]


REAL = """
import sys
from chitu.engine import startup
from chitu.kv_transfer.transports import MooncakeTransport
from support.cluster import PD
from support.engine import LocalEngine, request
from support.pair import Pair

startup._staging_size = lambda *_: 1 << 20
MooncakeTransport.require_gpu_direct = lambda _: None
register = MooncakeTransport.register
MooncakeTransport.register = lambda self, buffer: buffer.address and register(self, buffer)
asked = request(range(70), 6)
with Pair(sys.argv[1], **{f"{PD}.transport": "mooncake", f"{PD}.mooncake_protocol": "tcp"}) as pair:
    print("equal:", pair.run(asked)[0].tokens == LocalEngine(sys.argv[1]).run(asked)[0].tokens)
"""


@pytest.mark.slow
def test_with_the_real_transfer_engine_over_tcp(tiny, request):
    if subprocess.run([sys.executable, "-c", "import mooncake.engine"]).returncode:
        pytest.skip("Mooncake is not installed: see .ci/tools")
    with two_hosts() as (host, _), inside(host):  # it listens on every interface, so it gets none
        command, tests = [sys.executable, "-c", REAL, tiny], request.config.rootpath / "test"
        assert "equal: True" in subprocess.check_output(command, cwd=tests, text=True, timeout=60)
