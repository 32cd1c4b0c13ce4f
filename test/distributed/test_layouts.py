"""Every layout computes what one rank does, and the same bits under any load."""

import random
import re
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from chitu.cli.preprocess import preprocess
from chitu.compat.translation import config_for
from chitu.config.layout import RankInfo
from chitu.engine.memory import check_fit
from chitu.errors import ChituError
from chitu.protocol.messages import Sampling
from chitu.utils.machine import ResourceLimit
from support.checkpoints import VARIANTS, random_model, save_checkpoint, save_with_mtp
from support.engine import GREEDY, SMOL, LocalEngine, as_table, miniatures_of, request, worst_error
from support.tools import GRANITE, downloaded_or_skip, repeats, slow

ALL_TO_ALL = {"prefill_token_dispatcher": "deepep-nl", "decode_token_dispatcher": "deepep-ll"}
DISPATCHERS = {
    "tp": {"prefill_token_dispatcher": "tp", "decode_token_dispatcher": "tp"},
    "allgather": {"prefill_token_dispatcher": "allgather", "decode_token_dispatcher": "allgather"},
    "deepep": ALL_TO_ALL,
    "deepep, overlapped": ALL_TO_ALL | {"two_batch_overlap": True, "prefill_memory_tolerance": 1},
    "allgather, overlapped": {"two_batch_overlap": True},
}
# FP8 blocks, MLA, shared experts and an MTP layer, in chunks.
R1 = {"miniature": True, "dtype": "float32", "mtp_size": 3, "prefill_chunk_size": 38}
FEW_LAYERS = 4  # a dense one, and experts in each of two stages


def sizes(layout):
    """tp2 dp2 becomes tp_size=2, dp_size=2."""
    return {f"{word[:2]}_size": int(word[2:]) for word in layout.split()}


def workload(top=320):
    """Uneven prompts, so that ranks are often idle or in different phases; then a prefix hit."""
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=length) for length in (70, 1, 23, 45, 9)]
    first = [
        request(
            prompt, 3 + 2 * i, Sampling(temperature=0.7, seed=i) if i % 2 else GREEDY, logprobs=top
        )
        for i, prompt in enumerate(prompts)
    ]
    first[3] = replace(first[3], prompt_logprobs=top)
    return first, request([*prompts[0], 5, 6], 4, logprobs=top)


def answers(model, top=320, **overrides):
    first, again = workload(top)
    with LocalEngine(model, **overrides) as engine:
        outputs = engine.run(*first) + engine.run(again)
        assert engine.load.cache_usage == 0
    assert outputs[-1].cached_tokens
    return outputs


@cache
def one_rank(layers=FEW_LAYERS):
    with miniatures_of(layers):
        return answers("DeepSeek-R1", **R1)


def assert_close(outputs, expected, size=320):
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.tokens == theirs.tokens
        a, b = (as_table(o.prompt_logprobs + o.logprobs, size) for o in (ours, theirs))
        assert (a - b).abs().max() < 1e-4


@pytest.mark.parametrize(
    "layout", ["dp2 ep2", *slow("tp2 dp2 ep2"), *repeats("tp2 pp2", "tp4 ep2", "dp2 pp2 ep2")]
)
@miniatures_of(FEW_LAYERS)
def test_a_layout_matches_one_rank_under_every_dispatcher(layout):
    names = [name for name in DISPATCHERS if name != "tp" or "dp" not in layout]
    outputs = {n: answers("DeepSeek-R1", **R1, **sizes(layout), **DISPATCHERS[n]) for n in names}
    for name in names:
        assert_close(outputs[name], one_rank())
        assert name == "tp" or outputs[name] == outputs["allgather"]


@pytest.mark.parametrize(
    "options",
    [
        {"replicate_dense_mlp": True, "dp_local_head": True},
        {"fuse_shared_experts": True},
        {"fuse_shared_experts": True} | ALL_TO_ALL,
        {"mla_absorb": "none", "cache_type": "skew", "full_warmup": True},
        {"mla_absorb": "absorb", "use_cuda_graph": False, "p2p_check": True},
        {"attn_type": "ref", "prefill_delay": 3} | ALL_TO_ALL,
        {"schedule_overlap": True, "num_blocks": 7, "conservativeness": 0},
    ],
    ids=str,
)
@pytest.mark.slow
@miniatures_of(FEW_LAYERS)
def test_options(options):
    assert_close(answers("DeepSeek-R1", **R1, **sizes("tp2 dp2 ep4"), **options), one_rank())


@pytest.mark.parametrize(
    "options",
    [
        {"pp_size": 2},
        {"pp_size": 3, "pp_layer_partition": [1, 6, 1], "pp_micro_batch_size_decode": 1},
        {"pp_size": 4, "schedule_overlap": True, "full_warmup": True},
    ],
    ids=str,
)
def test_pipeline_stages_change_no_bit(options):
    assert answers("DeepSeek-R1", **R1, **options) == one_rank(8)


@pytest.mark.parametrize("layout", ["tp4", "tp2 pp2", "tp2 dp2 ep2", "dp3"])
@pytest.mark.slow
@miniatures_of(FEW_LAYERS)
def test_the_output_does_not_depend_on_the_batch(layout):
    model = "Qwen3-8B" if layout == "dp3" else "DeepSeek-R1"
    settings = R1 | sizes(layout) | {"dtype": "bfloat16", "prefix_cache": False}
    requests, _ = workload()
    with LocalEngine(model, **settings, **ALL_TO_ALL if "ep" in layout else {}) as engine:
        alone = [output for each in requests for output in engine.run(each)]
        assert engine.run(*requests) == alone
        assert engine.run(*requests[::-1]) == alone[::-1]  # and on other data-parallel ranks


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_every_family_matches_transformers(tmp_path, variant):
    """With four ranks, the two key-value heads are repeated. The vocabulary does not divide."""
    family, extra = VARIANTS[variant]
    extra = extra | {"vocab_size": 259}
    extra |= {
        "qwen3_next": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
        "olmo3": {"num_key_value_heads": 4},
        "llama": {"attention_bias": True, "mlp_bias": True},
        "qwen2": {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
        "qwen3_5_text": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
        "qwen3_5_moe_text": {"linear_num_key_heads": 4},
        "deepseek_v4": {"o_groups": 4},
    }.get(family, {})
    folder, model = save_checkpoint(tmp_path, family, **extra), random_model(family, **extra)
    has_experts = any(".experts." in name for name in model.state_dict())
    experts = {"ep_size": 2} if has_experts else {}
    assert worst_error(folder, model, tp_size=4, **experts) < 1e-4
    assert worst_error(folder, model, dp_size=2, pp_size=2, **experts) < 1e-4


@pytest.mark.slow
def test_drafts_that_are_accepted_cross_the_stages():
    verse = list(range(2000, 2020))
    asked = [request(verse * 3 + verse[:n], 30, logprobs=1) for n in (4, 9)]
    with LocalEngine(SMOL, drafter="ngram", mtp_size=6, pp_size=2) as engine:
        outputs = engine.run(*asked)
        assert engine.load.accepted_drafts > 40
    for ours, theirs in zip(outputs, LocalEngine(SMOL).run(*asked), strict=True):
        assert (ours.tokens, ours.logprobs) == (theirs.tokens, theirs.logprobs)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [(SMOL, ["tp3", "pp2"]), (GRANITE, ["dp2 ep2"]), *repeats((GRANITE, ["tp2"]))],
    ids=["135M", "MoE", "MoE tp2"],
)
@pytest.mark.slow
def test_trained_models(model, layouts):
    if model == GRANITE:
        downloaded_or_skip(model)

    def answer(**overrides):
        prompt = random.Random(0).choices(range(1000, 9000), k=12)
        settings = {"dtype": "float32", "keep_dtype_in_checkpoint": True, "max_seq_len": 64}
        with LocalEngine(model, **settings, **overrides) as engine:
            [output] = engine.run(request(prompt, 8, logprobs=0))
        return output.tokens, torch.tensor([entry.value for entry in output.logprobs])

    tokens, logprobs = answer()
    for layout in layouts:
        ours = answer(**sizes(layout))
        assert ours[0] == tokens and (ours[1] - logprobs).abs().max() < 1e-4


@pytest.mark.parametrize("quant", ["int8", "fp8", "int4"])
@pytest.mark.slow
def test_quantising_while_loading_gives_every_layout_the_same_weights(tmp_path, quant):
    settings = {"top": 256, "dtype": "float32", "quant": quant}
    folder = save_checkpoint(tmp_path, "qwen3_moe")
    assert_close(answers(folder, **settings, tp_size=4), answers(folder, **settings), 256)


@pytest.mark.slow
def test_preprocessing_saves_a_file_for_each_rank(tmp_path):
    original, saved = save_with_mtp(tmp_path / "original"), tmp_path / "saved"
    settings = {"quant": "int8", "mtp_size": 2, **sizes("tp2 pp2 ep2")}
    preprocess(config_for(str(original), **settings), saved)
    files = sorted(saved.glob("*.chitu"))
    assert [file.name for file in files] == [f"rank-{rank}.chitu" for rank in range(4)]
    assert answers(saved, 9, skip_preprocess=True, **settings) == answers(original, 9, **settings)
    with pytest.raises(ChituError, match=r"saved with infer\.tp_size=2 infer\.pp_size=2"):
        LocalEngine(saved, skip_preprocess=True, quant="int8")


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        (
            "SmolLM2-135M-Instruct",
            "tp2",
            "9 attention heads among 2 ranks. What divides: infer.tp_size of 1, 3",
        ),
        ("Mixtral-8x7B", "dp3 ep3", "8 experts among 3 ranks"),
        ("Mixtral-8x7B", "dp16 ep16", "infer.ep_size of 1, 2, 4, 8"),
        ("SmolLM2-135M-Instruct", "dp2 ep2", "no experts"),
        ("SmolLM2-135M-Instruct", "pp31", "1 to 30 would do"),
    ],
)
def test_a_layout_that_does_not_divide(model, layout, message):
    with pytest.raises(ChituError, match=re.escape(message)):
        LocalEngine(model, **sizes(layout))


def test_a_small_node_needs_room_only_for_its_own_stage():
    config = config_for("Qwen3-8B", pp_size=2, pp_layer_partition=[4, 32])
    job = (config, config.models.architecture, ResourceLimit(6 << 30, "the test"))
    check_fit(*job, RankInfo(rank=0).neighbours)
    for place in (RankInfo(rank=1), RankInfo(rank=0, local_size=2)):
        with pytest.raises(ChituError, match="is usable"):
            check_fit(*job, place.neighbours)
