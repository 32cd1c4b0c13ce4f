"""Embeddings and scores in the engine, against sentence-transformers."""

import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from chitu.checkpoint.pooling import pipeline_of, read_pipeline
from chitu.compat.translation import config_for
from chitu.engine.plan import estimate_memory
from chitu.errors import ChituError
from chitu.protocol.messages import Pooling
from support.engine import LocalEngine
from support.pooling import FAMILIES, WORDS, pooled, save

pytestmark = pytest.mark.slow

_draw = random.Random(0)
TEXTS = [" ".join(_draw.choices(WORDS[6:], k=length)) for length in (1, 160, 7, 31, 130, 14)]
PAIRS = [(TEXTS[2], text) for text in TEXTS]
SENTENCES = ["How many people live in Berlin?", "Berlin has 3.5 million inhabitants. " * 20, "Hi"]


def with_stages(folder, family, *stages, **options):
    transformer = modules.Transformer(save(folder / "plain", family))
    model = SentenceTransformer(modules=[transformer, *stages], device="cpu", **options)
    model.save(str(folder / "whole"), create_model_card=False)
    return model, folder / "whole"


def ours(folder, tokenizer, texts, skip=0, **settings):
    """Each text's result, which on the native kernels has the same bits alone and among others."""
    encoded = [tokenizer(*([text] if isinstance(text, str) else text)) for text in texts]
    prompts = [each["input_ids"] for each in encoded]
    poolings = [Pooling(skip=skip)] * len(texts)
    if not isinstance(texts[0], str):
        seconds = [prompt.index(tokenizer.sep_token_id) + 1 for prompt in prompts]
        poolings = [replace(poolings[0], second=second) for second in seconds]
    engine = LocalEngine(folder, **{"dtype": "float32"} | settings)
    together = pooled(engine, prompts, poolings)
    assert together.shape[1] == (engine.ready.dimensions if engine.ready.task == "embed" else 1)
    if engine.ready.attention == "native":
        for row, prompt, pooling in zip(together, prompts, poolings, strict=True):
            assert pooled(engine, [prompt], [pooling]).tobytes() == row.tobytes()
    return together


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, np.reshape(expected, actual.shape), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_checkpoint_gives_its_mean(family, tmp_path):
    model = SentenceTransformer(save(tmp_path, family), device="cpu")
    settings = {"models.task": "embed"} if family == "qwen3" else {}
    assert_close(ours(tmp_path, model.tokenizer, TEXTS, **settings), model.encode(TEXTS))


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_the_reference_ops_agree(family, tmp_path):
    model = SentenceTransformer(save(tmp_path, family), device="cpu")
    assert_close(ours(tmp_path, model.tokenizer, TEXTS, attn_type="ref"), model.encode(TEXTS))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gemma3_text"])
def test_a_cross_encoder_gives_its_score(family, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model = CrossEncoder(save(tmp_path, family, kind, num_labels=1), device="cpu")
    expected = model.predict(PAIRS)
    assert np.ptp(expected) > 1e-3
    assert_close(ours(tmp_path, model.tokenizer, PAIRS), expected)


def test_a_saved_cross_encoder_keeps_its_activation(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    plain = save(tmp_path / "plain", "bert", kind, num_labels=1)
    model = CrossEncoder(plain, device="cpu", activation_fn=torch.nn.Tanh())
    model.save(str(tmp_path / "whole"), create_model_card=False)
    assert_close(ours(tmp_path / "whole", model.tokenizer, PAIRS), model.predict(PAIRS))


@pytest.mark.parametrize("tied", [False, True])
def test_a_causal_reranker_gives_the_probability_of_yes(tied, tmp_path):
    kind = transformers.AutoModelForCausalLM
    plain = save(tmp_path / "plain", "qwen3", kind, tie_word_embeddings=tied)
    model = CrossEncoder(plain, device="cpu")
    model.save(str(tmp_path / "whole"), create_model_card=False)
    expected = model.predict(PAIRS, batch_size=1)
    assert read_pipeline(config_for(plain)) is None
    assert_close(ours(plain, model.tokenizer, PAIRS, **{"models.task": "score"}), expected)
    template = tmp_path / "whole" / "chat_template.jinja"
    template.write_text("<|im_start|>user\nAnswer 1 if it is relevant, or else 0.")
    with pytest.raises(ChituError, match="chat template is not Qwen3-Reranker's"):
        LocalEngine(tmp_path / "whole")
    template.write_text("<|im_start|>system\nJudge whether the Document meets the requirements")
    assert_close(ours(tmp_path / "whole", model.tokenizer, PAIRS), expected)


def test_an_embedder_that_needs_its_chat_template_is_refused(tmp_path):
    plain = save(tmp_path / "plain", "qwen3")
    template = "{% for message in messages %}w1 {{ message.content }} w2{% endfor %}"
    (tmp_path / "plain" / "chat_template.jinja").write_text(template)
    model = SentenceTransformer(plain, device="cpu")
    assert WORDS.index("w1") in model.preprocess(["w5"])["input_ids"]
    model.save(str(tmp_path / "whole"), create_model_card=False)
    with pytest.raises(ChituError, match="through its chat template"):
        LocalEngine(tmp_path / "whole")


def test_a_decoders_gguf_file_embeds_by_its_last_token():
    config = config_for("Qwen3-0.6B", task="embed")
    assert pipeline_of(config, {"gguf": {}}, imagined=True).modes == ("lasttoken",)


def test_a_decoder_embeds_by_its_last_token(tmp_path):
    stages = (modules.Pooling(48, "lasttoken"), modules.Normalize())
    model, folder = with_stages(tmp_path, "qwen3", *stages)
    assert_close(ours(folder, model.tokenizer, TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_mode_and_stage(include_prompt, tmp_path):
    model, folder = with_stages(
        tmp_path,
        "gemma3_text",
        modules.Pooling(48, modules.Pooling.POOLING_MODES, include_prompt=include_prompt),
        modules.Dense(6 * 48, 40, use_residual=True),
        modules.Dense(40, 24, bias=False, activation_function=None),
        modules.Normalize(),
        prompts={"query": "w1 w2 "},
        default_prompt_name="query",
    )
    pipeline = read_pipeline(config_for(str(folder)))
    assert (pipeline.prompts["query"], pipeline.default_prompt_name) == ("w1 w2 ", "query")
    assert (pipeline.include_prompt, pipeline.max_seq_length) == (include_prompt, 190)
    texts, skip = [f"w1 w2 {text}" for text in TEXTS], 0 if include_prompt else 3
    assert_close(ours(folder, model.tokenizer, texts, skip), model.encode(TEXTS))


@pytest.mark.parametrize(("quant", "least"), [(None, 0.9999), ("int8", 0.998)])
def test_the_trained_embedder(quant, least):
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    vectors = ours("all-MiniLM-L6-v2", model.tokenizer, SENTENCES, dtype="bfloat16", quant=quant)
    assert (vectors * model.encode(SENTENCES)).sum(1).min() > least


def test_the_trained_reranker():
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [(SENTENCES[0], text) for text in SENTENCES]
    scores = ours("ms-marco-MiniLM-L6-v2", model.tokenizer, pairs, dtype="bfloat16")
    assert_close(scores, model.predict(pairs), 0.03)  # logits, from -11 to 8


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    stages = (modules.Pooling(48), modules.Dense(48, 8))
    return with_stages(tmp_path_factory.mktemp("staged"), "roberta", *stages)[1]


def test_the_longest_text_is_the_folders_unless_it_is_set(staged):
    assert LocalEngine(staged).ready.max_seq_len == 190
    assert LocalEngine(staged, max_seq_len=500).ready.max_seq_len == 198  # positions start at 2


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", '.Dense"', '.LSTM"', "the stage .*LSTM"),
        ("modules.json", '"2_Dense"', '"../2_Dense"', "outside its folder"),
        ("modules.json", '"2_Dense"', '"3_Dense"', "lacks 3_Dense/config.json"),
        ("1_Pooling/config.json", '"mean"', '"median"', "median"),
        ("2_Dense/config.json", "Tanh", "Softmin", "Softmin"),
        ("2_Dense/config.json", "48", "64", "takes 64 values, not 48"),
    ],
)
def test_a_folder_that_is_not_understood_is_refused(staged, tmp_path, file, old, new, message):
    folder = shutil.copytree(staged, tmp_path / "copy")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(ChituError, match=message):
        LocalEngine(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models.task": "generate"}, "can't generate"),
        ({"models.task": "score"}, "is made to embed"),
        ({"tp_size": 2}, "takes one rank"),
        ({"max_loras": 2}, "no LoRA adapters"),
        ({"quant": "int4"}, "use quant=int8"),
    ],
)
def test_settings_that_it_cannot_honour_are_refused(staged, settings, message):
    with pytest.raises(ChituError, match=message):
        LocalEngine(staged, **settings)


def test_a_setting_of_the_cache_is_warned_of(staged, caplog):
    LocalEngine(staged, kv_cache_dtype="fp8_e4m3")
    assert "infer.kv_cache_dtype has no effect" in caplog.text


def test_a_classifier_with_several_labels_is_no_reranker(tmp_path):
    save(tmp_path, "bert", transformers.AutoModelForSequenceClassification, num_labels=3)
    with pytest.raises(ChituError, match="3 labels"):
        LocalEngine(tmp_path)
    assert LocalEngine(tmp_path, **{"models.task": "embed"}).ready.dimensions == 48


def test_a_plan_counts_the_weights_and_no_cache(staged):
    plan = estimate_memory(config_for("ms-marco-MiniLM-L6-v2"), 1 << 30)
    assert (plan.parameters, plan.kv_bytes_per_token, plan.ranks[0].fits) == (22_713_601, 0, True)
    assert not estimate_memory(config_for(str(staged)), 1 << 20).ranks[0].fits
