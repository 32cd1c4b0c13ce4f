"""Every preset at toy size."""

from math import prod

import pytest

from chitu.checkpoint import architecture_at_hand
from chitu.compat.translation import config_for
from chitu.config.sources import presets
from chitu.engine import model as models
from chitu.engine.memory import imagine_stages
from support.engine import LocalEngine, request
from support.tools import repeats

pytestmark = pytest.mark.slow

PRESETS = [
    name for name, preset in presets().items() if preset.architecture and preset.task == "auto"
]


def design(name):
    """What a preset has but for its sizes."""
    architecture = presets()[name].architecture
    return str({k: v for k, v in sorted(architecture.items()) if type(v) not in (int, float, list)})


DISTINCT = list({design(name): name for name in PRESETS}.values())
FEW = {"n_routed_experts": 16, "num_experts": 16}  # for speed
FEW_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}  # MLA has matrices for each head


def kind(block):
    windowed = any(state.window for state in getattr(block.mixer, "states", []))
    return type(block.mixer), type(block.mlp), windowed, not getattr(block.mixer, "rotary", None)


def kinds(name, **overrides):
    """Its kinds of layer, and the number format of each kind of matrix."""
    config = config_for(name, mtp_size=2, **overrides)
    architecture = architecture_at_hand(config) | FEW
    architecture |= FEW_HEADS if architecture.get("kv_lora_rank") else {}
    [imagined] = imagine_stages(config, architecture)
    stacks = imagined.model.stacks
    layers = [{kind(x) for x in stack.layers} for stack in stacks]
    formats = {
        ("".join(c for c in matrix.name if not c.isdigit()), source.encoding)
        for matrix, source in imagined.weights.matrices.items()
    }
    return layers, formats


@pytest.mark.parametrize("name", [*DISTINCT, *repeats(*sorted(set(PRESETS) - set(DISTINCT)))])
def test_a_miniature_keeps_its_kinds_and_runs_with_no_download(name, monkeypatch):
    monkeypatch.setattr("chitu.checkpoint.open_checkpoint", pytest.fail)
    monkeypatch.setattr(models, "open_checkpoint", pytest.fail)
    assert kinds(name, miniature=True) == kinds(name)
    engine = LocalEngine(name, miniature=True, drafter="mtp", mtp_size=2, max_seq_len=64)
    [output] = engine.run(request(range(20), 8))
    assert len(output.tokens) == 8
    has_mtp = name.startswith(("DeepSeek", "GLM", "Qwen3.5", "Qwen3-Next"))
    assert (engine.load.proposed_drafts > 0) == has_mtp


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("granite-4.0-h-tiny", 6_939_037_248),
        ("Olmo-3-7B-Instruct", 7_298_011_136),
        ("gemma-2-2b-it", 2_614_341_888),
        ("gemma-2-9b-it", 9_241_705_984),
        ("Ministral-3-3B-Instruct-2512", 3_429_006_336),  # without its vision tower
        ("LFM2-1.2B", 1_170_340_608),
        ("LFM2.5-350M", 354_483_968),
    ],
)
def test_a_preset_has_as_many_parameters_as_its_checkpoint(name, published):
    config = config_for(name)
    [stage] = imagine_stages(config, config.models.architecture)
    declared = stage.model.parameters
    assert sum(prod(each.shape) for each in declared.matrices + declared.vectors) == published
