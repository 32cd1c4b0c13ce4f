import re

import pytest

from chitu.config.compose import compose_config
from chitu.config.rules import map_legacy_keys, warn_of_workloads, without_workloads
from chitu.config.schema import Config, InferConfig, PipelineConfig, SchedulerConfig
from chitu.errors import ChituError


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("models=auto", "add models.ckpt_dir="),
        ("infer.num_blocks=0", "must be positive, or -1"),
        ("request.prompt_tokens_len=0", "must be positive, or -1"),
        ("infer.cpu_experts=all infer.fuse_shared_experts=true", "can't be used with infer.cpu_e"),
        ("infer.prefix_cache_dir=kept infer.prefix_cache=false", "needs infer.prefix_cache=true"),
        ("infer.symmetric_memory=true infer.tp_size=3", "needs infer.tp_size of 2, 4 or 8"),
        ("infer.num_blocks=8 infer.max_total_tokens=128", "both size the cache"),
        ("infer.attn_type=npu", "use infer.attn_type=auto"),
        ("infer.op_impl=muxi_custom_kernel", "use infer.op_impl=torch"),
        ("infer.npu_fusion_fp4=true", "use infer.npu_fusion_fp4=false"),
        ("infer.tp_size=6 infer.ep_size=4", "infer.dp_size, 6: 1, 2, 3, 6 would"),
        (
            "infer.pp_size=3 infer.pp_layer_partition=[1,2]",
            "2 entries, and infer.pp_size=3 needs 3",
        ),
        ("infer.device_ids=[0,1]", "2 entries, and one rank needs 1"),
        ("infer.dp_size=4 infer.max_reqs=3", "at least infer.dp_size"),
        ("infer.dp_size=2 infer.moe.decode_token_dispatcher=tp", "needs infer.dp_size=1"),
        ("infer.moe.two_batch_overlap=true", "needs infer.tp_size or infer.dp_size above 1"),
        ("infer.num_nodes=2", "must divide the number of ranks, 1"),
        ("infer.node_rank=1", "below infer.num_nodes"),
        ("infer.tp_size=2 infer.num_nodes=2", "need each other"),
        ("infer.tp_size=2 infer.num_nodes=2 infer.rendezvous=node0", "is not HOST:PORT"),
        ("infer.cuda_graph_bs=8-2", "a range as in 1-128"),
        ("infer.cuda_graph_bs=0-2", "a range as in 1-128"),
        ("infer.cuda_graph_bs=[]", "a list as in [1,2,4]"),
        ("infer.cuda_graph_tokens=[64] infer.dp_size=2", "needs infer.dp_size=1"),
        ("infer.batch_invariant=true infer.attn_type=flash_infer", "leave infer.attn_type unset"),
        ("infer.cpu_experts=2 infer.moe.two_batch_overlap=true", "can't be used with"),
        ("benchmark.num_reqs_list=[]", "needs a batch size"),
        ("benchmark.dataset=sharegpt", "benchmark.dataset_path need each other"),
        ("benchmark.dataset_path=chats.json", "benchmark.dataset_path need each other"),
        ("dp_config.router.is_router=true", "dp_config.router.dp_addresses has 0"),
        ("dp_config.enabled=true dp_config.tp_size=2 infer.tp_size=4", "disagree"),
        (
            "dp_config.router.is_router=true dp_config.router.pd_disaggregation.enabled=true",
            "needs workers in both",
        ),
        ("scheduler.pp_config.enforce_decode_num_tasks_max=false", "needs scheduler.pp_config.dec"),
    ],
)
def test_what_cannot_be_honoured_is_refused(overrides, message):
    with pytest.raises(ChituError, match=re.escape(message)):
        compose_config(overrides.split())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("scheduler.prefill_delay=3", "no effect while infer.dp_size is 1"),
        ("debug.trace_mib=5", "no effect without a folder in debug.trace_dir"),
        ("dp_config.dp_id=3", "these have no effect: dp_config.dp_id"),
        ("infer.moe.prefill_memory_tolerance=3", "no effect without deepep-nl"),
        ("infer.cuda_graph_bs=1-4 infer.use_cuda_graph=false", "infer.use_cuda_graph is false"),
        ("infer.attn_type=flash_attn", "taking it as infer.attn_type=auto"),
        ("infer.attn_type=flash_mla", "needs infer.page_size=64: taking that"),
        ("skip_preprocess=true debug.skip_model_load=true", "despite debug.skip_model_load"),
        ("debug.miniature=true infer.mtp_size=2 infer.mtp_path=x", "infer.mtp_path is not read"),
    ],
)
def test_a_setting_that_another_overrules_says_so(overrides, message, caplog):
    compose_config(overrides.split())
    assert message in caplog.text


def test_a_workload_that_nothing_reads_says_so(caplog):
    config = compose_config(["benchmark.iters=1", "request.max_new_tokens=2", "infer.seed=3"])
    warn_of_workloads(without_workloads(config))
    assert not caplog.messages
    warn_of_workloads(config)
    assert caplog.messages == [
        "benchmark.iters=1 has no effect here: it is for benchmarks/benchmark_offline.sh",
        "request.max_new_tokens=2 has no effect here: it is for test/single_req_test.py",
    ]


def test_a_legacy_key_warns_and_maps(caplog):
    assert compose_config(["infer.do_load=false"]).debug.skip_model_load
    assert caplog.messages == [
        "infer.do_load is a legacy key; taking it as debug.skip_model_load=true"
    ]


def test_soft_fp8_widens_to_bfloat16():
    config = map_legacy_keys(Config(infer=InferConfig(soft_fp8=True)))
    assert config.infer.raise_lower_bit_float_to == "bfloat16"


def test_a_legacy_micro_batch_size_counts_only_with_its_switch_off(caplog):
    old = PipelineConfig(
        prefill_num_tasks_divided_by_pp=False, prefill_num_tasks=3, decode_num_tasks=5
    )
    new = map_legacy_keys(Config(scheduler=SchedulerConfig(pp_config=old))).scheduler.pp_config
    assert (new.pp_micro_batch_size_prefill, new.pp_micro_batch_size_decode) == (3, "auto")
    assert "decode_num_tasks has no effect" in caplog.text


@pytest.mark.parametrize(("given", "port"), [([], 21003), (["serve.port=21002"], 21002)])
def test_a_router_serves_on_serve_port_if_that_is_given(given, port):
    router = ["dp_config.router.is_router=true", "dp_config.router.dp_addresses=[{host:a,port:1}]"]
    assert compose_config([*router, *given]).serve.port == port
