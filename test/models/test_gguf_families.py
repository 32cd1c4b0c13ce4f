"""Every family as a GGUF file, against transformers on the checkpoint that it was made from."""

import numpy as np
import pytest

from chitu.errors import ChituError
from chitu.models.deepseek import DeepSeekV3Config
from chitu.models.gemma import Gemma3Config
from chitu.models.llama import LlamaConfig
from chitu.protocol.messages import Sampling
from support.checkpoints import FAMILIES, edit_config, random_model, save_checkpoint
from support.engine import LocalEngine, request, worst_error
from support.gguf_files import convert
from support.mtp import MTP

pytestmark = pytest.mark.slow

# A file has no keys for some settings, so these have the values of the published models.
AS_PUBLISHED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "gemma3_text": {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 32},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers(tmp_path, family):
    overrides = AS_PUBLISHED.get(family, {})
    file = convert(save_checkpoint(tmp_path, family, **overrides))
    assert worst_error(file, random_model(family, **overrides), tp_size=2) < 1e-4


def test_llama_3_with_divisors_for_its_frequencies_and_with_biases(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 5000.0}
    scaled = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    settings = {
        "rope_parameters": plain | scaled | {"original_max_position_embeddings": 32},
        "attention_bias": True,
        "mlp_bias": True,
    }
    model, unscaled = (
        random_model("llama", **settings),
        random_model("llama", rope_parameters=plain),
    )
    divisors = unscaled.model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    folder = save_checkpoint(tmp_path, "llama", **settings)
    assert worst_error(convert(folder, extra={"rope_freqs.weight": divisors.numpy()}), model) < 1e-4


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen3_5_moe_text"])
def test_the_mtp_layer_drafts_from_the_file_or_from_its_own(tmp_path, family):
    def drafts(model, **settings):
        engine = LocalEngine(model, dtype="float32", mtp_size=3, **settings)
        [output] = engine.run(request(range(2, 20), 60, Sampling(temperature=1.5, seed=1)))
        return output.tokens, engine.load.accepted_drafts

    folder = MTP(family).save(tmp_path)
    expected = drafts(folder)
    assert expected[1] > 0 and drafts(convert(folder)) == expected
    main = convert(folder, keep=r"^(?!blk\.3\.)", name="main.gguf")
    layer = convert(folder, keep=r"^(?!blk\.[012]\.)", name="mtp.gguf")
    assert drafts(main, mtp_path=str(layer)) == expected


def test_the_first_mistral_gets_its_window_back(tmp_path, monkeypatch):
    first = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768}
    assert LlamaConfig.from_gguf(first) == {"gguf_window": 4096}
    assert LlamaConfig.from_gguf(first | {"rope.freq_base": 1e6}) == {"gguf_window": None}
    file = convert(save_checkpoint(tmp_path, "mistral", sliding_window=16))
    model = random_model("mistral", sliding_window=16)
    assert worst_error(file, model) > 0.01
    monkeypatch.setattr("chitu.models.llama._FIRST_MISTRAL", {})
    monkeypatch.setattr("chitu.models.llama._FIRST_MISTRAL_WINDOW", 16)
    assert worst_error(file, model) < 1e-4


def test_settings_that_published_files_lack():
    gemma = Gemma3Config.from_gguf({"block_count": 34})
    assert gemma["rope_scaling"] == {"rope_type": "linear", "factor": 8}
    assert "rope_scaling" not in Gemma3Config.from_gguf({"block_count": 26})
    sizes = {"attention.key_length": 192, "attention.value_length": 128, "rope.dimension_count": 64}
    r1 = DeepSeekV3Config.from_gguf(sizes | {"expert_count": 256, "embedding_length": 7168})
    assert (r1["n_group"], r1["topk_group"]) == (8, 4)


def test_deepseek_v2_is_refused_by_name(tmp_path):
    with pytest.raises(ChituError, match="DeepSeek-V2"):
        LocalEngine(convert(save_checkpoint(tmp_path, "deepseek_v3"), keep="^(?!.*exp_probs)"))


def test_fused_attention_is_refused_by_name(tmp_path):
    fused = {"blk.0.attn_qkv.weight": np.zeros((4, 64), np.float32)}
    with pytest.raises(ChituError, match="without --fuse-qkv"):
        LocalEngine(convert(save_checkpoint(tmp_path, "llama"), extra=fused))


def test_an_architecture_that_we_lack_is_refused(tmp_path):
    edit_config(save_checkpoint(tmp_path, "qwen2"), lambda config: config | {"model_type": "olmo2"})
    with pytest.raises(ChituError, match=r"GGUF architecture olmo2 is not one of .*qwen3moe"):
        LocalEngine(convert(tmp_path, keep="embd"))
