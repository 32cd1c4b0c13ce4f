"""Threads and memory are fitted to the machine before anything loads."""

import logging

import pytest

from chitu.compat.translation import config_for
from chitu.config.schema import MetricsConfig
from chitu.engine import memory, model
from chitu.engine.core import StatsLogger
from chitu.engine.hardware import device_cores, list_cores, numa_domains, share_cores
from chitu.engine.memory import imagine_stages, plan_cache, plan_memory
from chitu.errors import ChituError
from chitu.ops import select
from chitu.protocol.cache import PagedState
from chitu.protocol.messages import Load
from chitu.utils.machine import ResourceLimit
from support.checkpoints import save_checkpoint
from support.engine import LocalEngine, request

GIB = 1 << 30
PUBLISHED_PARAMETERS = {
    "Qwen2-7B-Instruct": 7_615_616_512,
    "Qwen3-0.6B": 596_049_920,
    "Qwen3-8B": 8_190_735_360,
    "Llama-3.1-8B": 8_030_261_248,
    "Llama-3.2-1B": 1_235_814_400,
    "SmolLM2-135M-Instruct": 134_515_008,
    "SmolLM2-360M-Instruct": 361_821_120,
    "SmolLM2-1.7B-Instruct": 1_711_376_384,
    "Mixtral-8x7B": 46_702_792_704,
    "Qwen3-30B-A3B": 30_532_122_624,
    "granite-3.1-1b-a400m-instruct": 1_334_628_352,
}


def plan(preset, size, **overrides):
    config = config_for(preset, **overrides)
    limit = ResourceLimit(size, "the cgroup memory limit")
    [whole] = imagine_stages(config, config.models.architecture)
    return plan_memory(config, whole, limit)


@pytest.mark.parametrize("preset", PUBLISHED_PARAMETERS)
def test_a_preset_has_its_models_parameters(preset):
    assert plan(preset, 999 * GIB, dtype="float32").weights == 4 * PUBLISHED_PARAMETERS[preset]


def test_the_cache_takes_what_is_left_and_no_more_than_it_can_use():
    tight = plan("SmolLM2-360M-Instruct", 2 * GIB, memory_utilization=0.75)
    assert 0 <= 1.5 * GIB - (tight.weights + tight.working + tight.cache) < 16 * 40960
    roomy = plan("SmolLM2-360M-Instruct", 99 * GIB, max_reqs=3)
    assert roomy.cache == 3 * 8192 * 40960


def test_the_context_is_the_models_as_far_as_memory_allows():
    assert plan("Llama-3.1-8B", 999 * GIB).layout.max_seq_len == 131072
    short = plan("Llama-3.1-8B", 20 * GIB).layout
    assert 16384 < short.max_seq_len == short.groups[0].pages * short.page_size < 131072


def test_unsplit_prompts_leave_room_for_a_cache():
    unsplit = plan("Llama-3.1-8B", 20 * GIB, prefill_chunk_size=None)
    assert unsplit.fits and 4096 <= unsplit.layout.max_seq_len < unsplit.max_rows


def test_a_skew_cache_keeps_room_for_several_runs():
    layout = plan("Llama-3.1-8B", 96 * GIB, cache_type="skew").layout
    assert 10240 < layout.max_seq_len <= layout.groups[0].pages * layout.page_size // 32


def test_the_static_fraction_bounds_the_weights_and_the_cache():
    bounded = plan("SmolLM2-360M-Instruct", 4 * GIB, static_memory_fraction=0.25)
    assert 0 <= GIB - (bounded.weights + bounded.cache) < 16 * 40960


@pytest.mark.parametrize(("ratio", "pages"), [(1, 1000), (0.1, 100), (0.001, 7)])
def test_windows_get_their_ratio_of_pages_but_room_for_one_request(ratio, pages):
    infer = config_for("Qwen3-8B", num_blocks=1000, window_cache_ratio=ratio).infer
    states = [PagedState("full", (1, 8), None), PagedState("window", (1, 8), 64)]
    layout = plan_cache(states, infer, context=4096, max_chunk=32, itemsize=2, memory=GIB)
    assert {group.window: group.pages for group in layout.groups} == {None: 1000, 64: pages}


def test_snapshots_get_room_for_decoding_and_for_one_chunk():
    infer = config_for("Qwen3-8B", max_reqs=10, num_blocks=1000).infer
    states = [PagedState("full", (1, 8)), PagedState("memory", (1, 8), 9, kept=1)]
    sizes = {"context": 8192, "max_chunk": 2048, "itemsize": 2, "memory": GIB}
    full, running = plan_cache(states, infer, snapshots=True, **sizes).groups
    assert (full.pages, full.prefill_extra) == (1000, 0)
    assert (running.pages, running.max_per_request, running.prefill_extra) == (
        2 * 10 * 2 + 10,
        10,
        8,
    )


def test_snapshots_leave_short_memory_to_the_context_too():
    full, running = sorted(
        plan("Qwen3.5-27B", 80 * GIB, device="cuda", max_images=0).layout.groups,
        key=lambda g: -g.pages,
    )
    assert running.pages == full.pages // 8 and full.pages * 256 > 150_000


def test_a_model_too_large_is_refused_before_any_download(monkeypatch):
    monkeypatch.setattr(memory, "memory_budget", lambda: ResourceLimit(int(2.5 * GIB), "the limit"))
    monkeypatch.setattr("chitu.checkpoint.open_checkpoint", pytest.fail)
    monkeypatch.setattr(model, "open_checkpoint", pytest.fail)
    with pytest.raises(ChituError, match=r"needs 14\.19 GiB .*the limit .* models=Qwen3-0\.6B"):
        LocalEngine("Qwen2-7B-Instruct", compress_weights=False)


def test_a_cache_too_large_is_refused():
    with pytest.raises(ChituError, match=r"for the cache .* Lower infer\.num_blocks"):
        plan("SmolLM2-135M-Instruct", 2 * GIB, num_blocks=10**6)


def test_without_native_kernels_it_serves_only_if_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(select, "chosen_build", lambda: select.load_build("never_built"))
    with pytest.raises(ChituError, match=r"no native kernels .*g\+\+ .* infer\.attn_type=ref"):
        LocalEngine(save_checkpoint(tmp_path, "llama"))
    engine = LocalEngine(tmp_path, attn_type="ref")
    assert len(engine.run(request([5], 3))[0].tokens) == 3
    assert engine.ready.attention == "ref"
    with pytest.raises(ChituError, match="use_cuda_graph=true needs the native kernels"):
        LocalEngine(tmp_path, attn_type="ref", use_cuda_graph=True)


def test_kernels_that_were_built_for_another_processor_are_refused(monkeypatch):
    monkeypatch.setattr(select, "chosen_build", lambda: "never_built")
    with pytest.raises(ChituError, match=r"no never_built kernels .*setup\.sh --all-kernels"):
        select.select_cpu_ops("auto", [[]])


@pytest.fixture
def system(tmp_path):
    """Two NUMA nodes of two cores, where CPUs n and n + 4 are one core."""
    files = {f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    files |= {"node/node0/cpulist": "0-1,4-5", "node/node1/cpulist": "2-3,6-7"}
    for name, text in (files | {"node/node2/cpulist": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    return tmp_path


def test_binding_a_process(system):
    everything, nodes = set(range(8)), [{0, 1, 4, 5}, {2, 3, 6, 7}]
    assert numa_domains("auto", everything, 1, system) == [everything]
    assert numa_domains("auto", everything, 4, system) == nodes
    assert numa_domains("none", everything, 4, system) == [everything]
    assert numa_domains("one_numa_per_rank", everything, 1, system) == nodes
    assert numa_domains("one_numa_per_rank", {3, 6}, 1, system) == [{3, 6}]
    with pytest.raises(ChituError, match="needs a GPU"):
        numa_domains("numa_near_device", everything, 1, system)


def test_ranks_share_the_cores():
    cores = [[0, 4], [1, 5], [2], [3]]
    assert [device_cores(cores, rank, 2) for rank in (0, 1)] == [cores[:2], cores[2:]]
    assert device_cores(cores, 6, 8) == [[0, 4, 1, 5, 2, 3]]


def test_binding_threads(system):
    assert list_cores("logical_core", {0, 1, 4}, system) == [[0], [1], [4]]
    assert list_cores("physical_core", {0, 1, 4}, system) == [[0, 4], [1]]
    cores = list_cores("physical_core", set(range(8)), system)
    assert share_cores(cores, 4) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert share_cores(cores, 2) == [[0, 4, 2, 6], [1, 5, 3, 7]]


def test_the_progress_line(caplog):
    caplog.set_level(logging.INFO, "chitu")
    progress = StatsLogger(MetricsConfig(log_interval=10))
    totals = {
        "prompt_tokens": 400,
        "cached_tokens": 100,
        "prefilled_tokens": 300,
        "generated_tokens": 50,
    }
    for seconds in (5, 10, 15):
        progress.record(Load(running=2, waiting=3, cache_usage=0.125, **totals), {"run": seconds})
    assert caplog.messages == [
        "30.0 prompt and 5.0 output tokens/s; 2 running, 3 waiting; cache 12.5% held; "
        "prefix hit rate 25.0%"
    ]
