"""From an entry of a models.yaml to the settings of its two sides."""

import re
from pathlib import Path
from typing import Any

from chitu.cluster.inputs import Inputs
from chitu.compat.flags import DEPLOYED_PORT
from chitu.compat.values import positive
from chitu.config.keys import closest
from chitu.config.presets import preset_names
from chitu.config.syntax import read_yaml
from chitu.config.translation import Translation
from chitu.errors import ChituError

LINES = ("base_flags", "ep_flags", "mtp_flags", "dp_flags")  # in the order that they apply
BRANCHES = ("dp", "ep_only", "no_dp")
FORMULAS = ("max_running_requests", "chunked_prefill_size", "context_length", "max_total_tokens")
ROUTER = "dp_config.router"

# What a miniature's settings are cut down to.
TOY = {
    "infer.max_reqs": 16,
    "infer.max_seq_len": 4096,
    "infer.prefill_chunk_size": 512,
    "infer.max_total_tokens": 16384,
    "serve.tokenizer_workers": 2,
}
TOY_RANKS = {"PREFILL_TP_SIZE": 2, "DECODE_TP_SIZE": 2}


def find_entry(file: Path, model: str, *, agentic: bool) -> dict[str, Any]:
    entries = read_yaml(file)
    for name in (model, f"{model}-AgentX" if agentic else model, f"{model}-DI"):
        if name in entries:
            entry = _section(entries, name)
            for key in entry.keys() - {*LINES, "prefill", "decode"}:
                raise ChituError(f"{name} has {key}, which is not a field that chitu knows")
            return entry
    guess = "".join(f" Did you mean {match}?" for match in closest(model, entries))
    raise ChituError(f"{file} has no entry {model}.{guess} It has {', '.join(entries) or 'none'}")


def translate(
    entry: dict[str, Any], model: str, inputs: Inputs, *, fake_routing: bool, miniature: bool
) -> dict[str, Translation]:
    """By side."""
    fields = {side: _fields(entry, side, inputs) for side in ("prefill", "decode")}
    if "context_length" in fields["prefill"]:  # or a request could suit only one side
        fields["decode"].setdefault("context_length", fields["prefill"]["context_length"])
    if balance := fields["decode"].pop("prefill_round_robin_balance", None):
        fields["prefill"]["prefill_round_robin_balance"] = balance
    sides = {side: _side(entry, side, own, inputs) for side, own in fields.items()}
    for side in sides.values():
        if "models" in side.values:
            raise ChituError("a recipe's model is its entry's name, in MODEL_DIR: drop that flag")
        if "@replicas" in side.values:
            raise ChituError("--data-parallel-size can't be used here: xP and yD count the workers")
        side.values |= _model(model, inputs.text("MODEL_DIR"), miniature)
        side.values[f"{ROUTER}.pd_disaggregation.enabled"] = True
        if inputs.number("IS_AGENTIC"):
            side.values[f"{ROUTER}.load_balancer_algorithm"] = "cache_aware"
            side.values[f"{ROUTER}.decode_algorithm"] = "round_robin"
        if side.take("@fake_routing", bool):
            side.values["debug.force_moe_balance"] = fake_routing
            verdict = (
                "makes the text MEANINGLESS" if fake_routing else "needs --fake-routing: left out"
            )
            side.notes[f"--ep-dispatch-algorithm fake {verdict}"] = None
        if miniature:
            side.values.setdefault("infer.max_seq_len", TOY["infer.max_seq_len"])
        for key, most in TOY.items() if miniature else ():
            if side.values.get(key):
                side.values[key] = min(side.take(key, positive) or most, most)
    return sides


def _fields(entry: dict[str, Any], side: str, inputs: Inputs) -> dict[str, Any]:
    section = _section(entry, side)
    branch = "dp" if inputs.number(f"{side.upper()}_ENABLE_DP") else "no_dp"
    if (side, branch) == ("decode", "no_dp") and inputs.number("DECODE_ENABLE_EP"):
        branch = "ep_only"
    own = {key: value for key, value in section.items() if key not in BRANCHES}
    return own | _section(section, branch if branch in section else "no_dp")


def _side(entry: dict[str, Any], side: str, fields: dict[str, Any], inputs: Inputs) -> Translation:
    ranks, dp, ep = (
        inputs.number(f"{side.upper()}_{n}") for n in ("TP_SIZE", "ENABLE_DP", "ENABLE_EP")
    )
    drafts, result = inputs.number("DECODE_MTP_SIZE"), Translation()
    result.values |= {"@ranks": ranks, "@dp_attention": dp, "infer.mtp_size": 1 + drafts}
    result.values |= {"infer.ep_size": ranks if ep else 1, "serve.port": DEPLOYED_PORT}
    for line, applies in zip(LINES, (True, ep, drafts, dp), strict=True):
        if applies:
            result.apply_flags(_text(entry, line))
    for name in (name for name, value in fields.items() if value is not None):
        text = _text(fields, name)
        result.apply(name, str(inputs.evaluate(text)) if name in FORMULAS else text)
    return result


def _model(name: str, folder: str, miniature: bool) -> dict[str, str]:
    preset = re.sub(r"-(AgentX|DI)$", "", name)
    if preset not in preset_names():
        return {"models": "auto", "models.name": name, "models.ckpt_dir": str(Path(folder, name))}
    reads = folder and not miniature
    return {"models": preset} | ({"models.ckpt_dir": str(Path(folder, name))} if reads else {})


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := parent.get(key) or {}, dict):
        raise ChituError(f"in the recipe, {key} must hold lines of `key: value`")
    return section


def _text(parent: dict[str, Any], key: str) -> str:
    if isinstance(value := parent.get(key) or "", dict):
        raise ChituError(f"in the recipe, {key} is not a branch ({', '.join(BRANCHES)}) or a field")
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
