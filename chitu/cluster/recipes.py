"""Recipes: from an entry of a models.yaml to the settings of its prefill and decode workers,
and to the part of that cluster which this node runs."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from chitu.cluster.launch import (
    as_router,
    as_worker,
    check_colocated,
    run_locally,
    run_router,
    run_workers,
)
from chitu.compat.flags import DEPLOYED_PORT, OFF, ON, positive
from chitu.compat.translation import Translation
from chitu.config.layout import Layout
from chitu.config.rules import apply_rules
from chitu.config.schema import Address, Config, closest
from chitu.config.sources import preset_names, read_yaml
from chitu.errors import ChituError
from chitu.utils.sockets import address

ROLES = ("prefill", "decode")
ROUTER = "dp_config.router"

# A recipe's inputs, each with its default and its meaning.
INPUTS: dict[str, tuple[str | int | bool, str]] = {
    "MODEL_NAME": ("", "the entry, unless the command names one"),
    "MODEL_DIR": ("", "holds the checkpoint, in a folder of the model's name"),
    "xP": (1, "prefill workers"),
    "yD": (1, "decode workers"),
    "PREFILL_TP_SIZE": (8, "ranks of a prefill worker"),
    "PREFILL_ENABLE_DP": (True, "they are data-parallel"),
    "PREFILL_ENABLE_EP": (True, "they split the experts"),
    "DECODE_TP_SIZE": (8, "ranks of a decode worker"),
    "DECODE_ENABLE_DP": (True, "they are data-parallel"),
    "DECODE_ENABLE_EP": (True, "they split the experts"),
    "DECODE_MTP_SIZE": (0, "drafts in a step; prefill then fills the MTP layer's cache too"),
    "IS_AGENTIC": (False, "prefers NAME-AgentX to NAME-DI, and routes prompts by their prefix"),
    "MORI_MAX_DISPATCH_TOKENS_PREFILL": (8192, "for formulas"),
    "MORI_MAX_DISPATCH_TOKENS_DECODE": (512, "for formulas; 64 for DeepSeek-V4-Pro"),
    "IPADDRS": ("", "every node's address, with commas between; without it, this node runs all"),
    "NODE0_ADDR": ("", "the first of those, which has the router"),
    "NODE_RANK": (0, "which of them this is"),
    "GPUS_PER_NODE": (8, "a larger worker spans several nodes"),
}
_MAY_BE_ZERO = ("DECODE_MTP_SIZE", "NODE_RANK")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}
_FLAG_LINES = ("base_flags", "ep_flags", "mtp_flags", "dp_flags")  # in the order that they apply
_BRANCHES = ("dp", "ep_only", "no_dp")
_FORMULAS = ("max_running_requests", "chunked_prefill_size", "context_length", "max_total_tokens")

# What a miniature's settings are cut down to.
_MINIATURE_LIMITS = {
    "infer.max_reqs": 16,
    "infer.max_seq_len": 4096,
    "infer.prefill_chunk_size": 512,
    "infer.max_total_tokens": 16384,
    "serve.tokenizer_workers": 2,
}
MINIATURE_INPUTS = {"PREFILL_TP_SIZE": 2, "DECODE_TP_SIZE": 2}
_RENDEZVOUS_PORT_OFFSET = 100  # from a worker's own port


class RecipeInputs:
    """The values of INPUTS, and formulas over them."""

    def __init__(self, given: Mapping[str, str], defaults: Mapping[str, int]) -> None:
        """An empty value is unset. `defaults` replace the table's."""
        self._values = {name: default for name, (default, _) in INPUTS.items()} | dict(defaults)
        self._values |= {
            n: _parse_input(n, text) for n in INPUTS if (text := given.get(n, "").strip())
        }

    def text(self, name: str) -> str:
        return str(self._values[name])

    def number(self, name: str) -> int:
        """A switch is 0 or 1."""
        return int(self._values[name])

    def evaluate(self, formula: str) -> int:
        """A shell's integer arithmetic. It is parsed, and never run."""
        try:
            bare = re.sub(r"\$\{(\w+)\}|\$", r"\1", formula).strip()
            return self._value(ast.parse(bare, mode="eval").body)
        except (SyntaxError, ValueError, ZeroDivisionError, RecursionError):
            raise ChituError(
                f"{formula} is not arithmetic on numbers and a recipe's inputs"
            ) from None

    def _value(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name) if isinstance(self._values.get(name), int):
                return self.number(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand)
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return int(_OPERATORS[type(operation)](self._value(left), self._value(right)))
        raise ValueError


def _parse_input(name: str, text: str) -> str | int | bool:
    default, least = INPUTS[name][0], int(name not in _MAY_BE_ZERO)
    if isinstance(default, bool):
        if text.lower() not in (*ON, *OFF):
            raise ChituError(f"{name} takes true or false, not {text}")
        return text.lower() in ON
    if isinstance(default, int):
        if not text.isdecimal() or int(text) < least:
            raise ChituError(f"{name} takes a whole number from {least} up, not {text}")
        return int(text)
    return text


def find_entry(file: Path, model: str, *, agentic: bool) -> dict[str, Any]:
    entries = read_yaml(file)
    for name in (model, f"{model}-AgentX" if agentic else model, f"{model}-DI"):
        if name in entries:
            entry = _section(entries, name)
            for key in entry.keys() - {*_FLAG_LINES, "prefill", "decode"}:
                raise ChituError(f"{name} has {key}, which is not a field that chitu knows")
            return entry
    guess = "".join(f" Did you mean {match}?" for match in closest(model, entries))
    raise ChituError(f"{file} has no entry {model}.{guess} It has {', '.join(entries) or 'none'}")


def translate(
    entry: dict[str, Any], model: str, inputs: RecipeInputs, *, fake_routing: bool, miniature: bool
) -> dict[str, Translation]:
    """The settings of each role."""
    fields = {role: _fields(entry, role, inputs) for role in ROLES}
    if "context_length" in fields["prefill"]:  # or a request could suit only one role
        fields["decode"].setdefault("context_length", fields["prefill"]["context_length"])
    if balance := fields["decode"].pop("prefill_round_robin_balance", None):
        fields["prefill"]["prefill_round_robin_balance"] = balance
    settings = {role: _translate_role(entry, role, own, inputs) for role, own in fields.items()}
    for each in settings.values():
        if "models" in each.values:
            raise ChituError("a recipe's model is its entry's name, in MODEL_DIR: drop that flag")
        if "@replicas" in each.values:
            raise ChituError("--data-parallel-size can't be used here: xP and yD count the workers")
        each.values |= _model_settings(model, inputs.text("MODEL_DIR"), miniature)
        each.values[f"{ROUTER}.pd_disaggregation.enabled"] = True
        if inputs.number("IS_AGENTIC"):
            each.values[f"{ROUTER}.load_balancer_algorithm"] = "cache_aware"
            each.values[f"{ROUTER}.decode_algorithm"] = "round_robin"
        if each.take("@fake_routing", bool):
            each.values["debug.force_moe_balance"] = fake_routing
            verdict = (
                "makes the text MEANINGLESS" if fake_routing else "needs --fake-routing: left out"
            )
            each.notes[f"--ep-dispatch-algorithm fake {verdict}"] = None
        if miniature:
            each.values.setdefault("infer.max_seq_len", _MINIATURE_LIMITS["infer.max_seq_len"])
        for key, most in _MINIATURE_LIMITS.items() if miniature else ():
            if each.values.get(key):
                each.values[key] = min(each.take(key, positive) or most, most)
    return settings


def _fields(entry: dict[str, Any], role: str, inputs: RecipeInputs) -> dict[str, Any]:
    section = _section(entry, role)
    branch = "dp" if inputs.number(f"{role.upper()}_ENABLE_DP") else "no_dp"
    if (role, branch) == ("decode", "no_dp") and inputs.number("DECODE_ENABLE_EP"):
        branch = "ep_only"
    own = {key: value for key, value in section.items() if key not in _BRANCHES}
    return own | _section(section, branch if branch in section else "no_dp")


def _translate_role(
    entry: dict[str, Any], role: str, fields: dict[str, Any], inputs: RecipeInputs
) -> Translation:
    ranks, dp, ep = (
        inputs.number(f"{role.upper()}_{n}") for n in ("TP_SIZE", "ENABLE_DP", "ENABLE_EP")
    )
    drafts, result = inputs.number("DECODE_MTP_SIZE"), Translation()
    result.values |= {"@ranks": ranks, "@dp_attention": dp, "infer.mtp_size": 1 + drafts}
    result.values |= {"infer.ep_size": ranks if ep else 1, "serve.port": DEPLOYED_PORT}
    for line, applies in zip(_FLAG_LINES, (True, ep, drafts, dp), strict=True):
        if applies:
            result.apply_flags(_text(entry, line))
    for name in (name for name, value in fields.items() if value is not None):
        text = _text(fields, name)
        result.apply(name, str(inputs.evaluate(text)) if name in _FORMULAS else text)
    return result


def _model_settings(name: str, folder: str, miniature: bool) -> dict[str, str]:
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
        raise ChituError(
            f"in the recipe, {key} is not a branch ({', '.join(_BRANCHES)}) or a field"
        )
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def plan_node(prefill: Config, decode: Config, inputs: RecipeInputs) -> Callable[[], None]:
    """Checks that the workers suit the nodes, and gives the call that runs this one's part.

    Workers take the nodes in turn, prefill first. Node 0 has the router too.
    """
    prefills, decodes = [prefill] * inputs.number("xP"), [decode] * inputs.number("yD")
    hosts, node = inputs.text("IPADDRS").replace(",", " ").split(), inputs.number("NODE_RANK")
    if node >= max(len(hosts), 1):
        raise ChituError(f"NODE_RANK is {node}, and IPADDRS lists {len(hosts)} nodes")
    if len(hosts) < 2:
        check_colocated([prefill, decode])
        return partial(run_locally, decode, decodes, prefills)
    hosts[0] = inputs.text("NODE0_ADDR") or hosts[0]
    workers = [*prefills, *decodes]
    spans = [-(-Layout.of(each.infer).world // inputs.number("GPUS_PER_NODE")) for each in workers]
    if sum(spans) != len(hosts):
        raise ChituError(f"these workers need {sum(spans)} nodes, and IPADDRS lists {len(hosts)}")
    addresses, own = [], []
    for number, (config, span) in enumerate(zip(workers, spans, strict=True)):
        first = sum(spans[:number])
        head = Address(host=hosts[first], port=config.dp_config.scheduler_base_port + number)
        addresses.append(head)
        if first <= node < first + span:
            own.append(
                as_worker(_across_nodes(config, span, node - first, head), head, disaggregated=True)
            )
    if node:
        return partial(run_workers, own)
    router = as_router(decode, addresses[len(prefills) :], addresses[: len(prefills)])
    return partial(run_router, router, own)


def _across_nodes(config: Config, nodes: int, node: int, head: Address) -> Config:
    if nodes == 1:
        return config
    rendezvous = address(head.host, head.port + _RENDEZVOUS_PORT_OFFSET)
    infer = replace(config.infer, num_nodes=nodes, node_rank=node, rendezvous=rendezvous)
    return apply_rules(replace(config, infer=infer))
