"""What chitu asks of torch.cuda and of the system, with those calls mocked to their signatures."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import DEFAULT, Mock, patch

import pytest
import torch

from chitu.compat.translation import config_for
from chitu.config.layout import RankInfo
from chitu.config.schema import InferConfig
from chitu.engine.hardware import place_gpu_rank
from chitu.errors import ChituError
from chitu.ops.gpu.device import CudaGpu
from chitu.ops.triton.common import TILES, tile_for

CALLS = ["device_count", "set_device", "get_device_properties", "synchronize", "stream"]


@pytest.fixture
def cuda():
    log = []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            log.append("begin, sharing" if pool else "begin")

        def capture_end(self):
            log.append("end")

        def replay(self):
            log.append("replay")

        def pool(self):
            return self

    with patch.multiple(torch.cuda, autospec=True, **dict.fromkeys(CALLS, DEFAULT)) as mocks:
        mocks["device_count"].return_value = 2
        mocks["get_device_properties"].return_value = about = SimpleNamespace(
            name="TestGPU", major=9, minor=0, multi_processor_count=132, gcnArchName="gfx942:xnack-"
        )
        about.pci_domain_id, about.pci_bus_id, about.pci_device_id = 0, 0x1B, 0
        with patch.multiple(torch.cuda, Stream=object, CUDAGraph=Graph, current_stream=Mock()):
            yield SimpleNamespace(about=about, log=log, **mocks)


@pytest.mark.parametrize(
    ("version", "hip", "tiles", "fp8"),
    [
        ((8, 6), None, "sm_80", False),
        ((8, 9), None, "sm_80", True),
        ((10, 0), None, "sm_90", True),
        ((12, 0), None, "sm_80", True),
        ((9, 4), "7.0", "gfx942", False),
    ],
)
def test_each_gpu_gets_tiles_that_fit_it(cuda, monkeypatch, version, hip, tiles, fp8):
    cuda.about.major, cuda.about.minor = version
    monkeypatch.setattr(torch.version, "hip", hip)
    gpu = CudaGpu(1)
    assert tile_for(gpu, "floats", 1) is TILES[tiles]["floats"][16]
    assert (gpu.has_fp8, gpu.bus_id) == (fp8, "0000:1b:00.0")


def test_a_gpu_that_is_absent_or_too_old(cuda):
    with pytest.raises(ChituError, match="needs GPU 2, and this node shows 2"):
        CudaGpu(2)
    cuda.about.major, cuda.about.minor = 7, 5
    with pytest.raises(ChituError, match="TestGPU is sm_75"):
        CudaGpu(0)


def test_graphs_share_a_pool_for_as_long_as_one_lives(cuda):
    gpu, passes = CudaGpu(0), []
    replays = [gpu.capture(lambda: passes.append(1)) for _ in range(2)]
    replays.clear()
    gpu.capture(lambda: passes.append(1))
    assert cuda.log[::2] == ["begin", "begin, sharing", "begin"] and len(passes) == 6


def test_the_hosts_work_cuts_a_graph_in_two(cuda):
    gpu = CudaGpu(0)
    gpu.capture(lambda: gpu.call_on_host(lambda: cuda.log.append("work")))()
    assert cuda.log == ["work", "begin", "end", "begin, sharing", "end", "replay", "work", "replay"]


def test_a_rank_stays_near_its_gpu(tmp_path, monkeypatch):
    bound = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: bound.append(cpus))
    (tmp_path / "known").mkdir()
    (tmp_path / "known/local_cpulist").write_text("4-7\n")
    for bus_id in ("known", "unknown"):
        place_gpu_rank(InferConfig(), RankInfo(), bus_id, tmp_path)
        place_gpu_rank(InferConfig(bind_process_to_cpu="none"), RankInfo(), bus_id, tmp_path)
    assert bound == [{4, 5}]
    with pytest.raises(ChituError, match="near the GPU at unknown"):
        place_gpu_rank(InferConfig(bind_process_to_cpu="numa_near_device"), RankInfo(), "unknown")


def test_the_benchmark_counts_what_qwen3_8b_reads_and_multiplies():
    benchmark = runpy.run_path(Path(__file__).parents[3] / "benchmarks/benchmark_gpu.py")
    size, operations = benchmark["needs"](config_for("Qwen3-8B"))
    layers = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    assert size == 2 * (layers + 151936 * 4096)
    assert operations == 2 * 4096 * layers + 36 * 32 * 4 * 128 * 4096 * 4097 // 2
