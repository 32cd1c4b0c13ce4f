"""From an entry of a models.yaml to the settings of its two sides."""

import ast
import logging
import operator
import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from chitu.cluster.launch import (
    as_router,
    as_worker,
    check_sharing,
    run_locally,
    run_router,
    run_workers,
)
from chitu.compat.flags import DEPLOYED_PORT, OFF, ON, positive
from chitu.compat.translation import Translation
from chitu.config.command_line import compose_arguments, masked
from chitu.config.layout import Layout
from chitu.config.rules import apply_rules
from chitu.config.schema import Address, Config, closest
from chitu.config.sources import preset_names, read_yaml
from chitu.errors import ChituError
from chitu.utils.sockets import address

# MERGED chitu.cluster.inputs
# A recipe's inputs, and its formulas over them.

# Each one's default, and what it is.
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
MAY_BE_ZERO = ("DECODE_MTP_SIZE", "NODE_RANK")
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


class Inputs:
    def __init__(self, given: Mapping[str, str], defaults: Mapping[str, int]) -> None:
        """An empty value is unset. `defaults` replace the table's."""
        self._values = {name: default for name, (default, _) in INPUTS.items()} | dict(defaults)
        self._values |= {n: _typed(n, text) for n in INPUTS if (text := given.get(n, "").strip())}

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
            case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
                return int(OPERATORS[type(operation)](self._value(left), self._value(right)))
        raise ValueError


def _typed(name: str, text: str) -> str | int | bool:
    default, least = INPUTS[name][0], int(name not in MAY_BE_ZERO)
    if isinstance(default, bool):
        if text.lower() not in (*ON, *OFF):
            raise ChituError(f"{name} takes true or false, not {text}")
        return text.lower() in ON
    if isinstance(default, int):
        if not text.isdecimal() or int(text) < least:
            raise ChituError(f"{name} takes a whole number from {least} up, not {text}")
        return int(text)
    return text


# MERGED chitu.cluster.recipes
# From an entry of a models.yaml to the settings of its two sides.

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


# MERGED chitu.cluster.nodes
# This node's part of a recipe's cluster.

RENDEZVOUS = 100  # ports above a worker's own


def plan_node(prefill: Config, decode: Config, inputs: Inputs) -> Callable[[], None]:
    """Checks that the workers suit the nodes, and gives the call that runs this one's part.

    Workers take the nodes in turn, prefill first. Node 0 has the router too.
    """
    reading, decoding = [prefill] * inputs.number("xP"), [decode] * inputs.number("yD")
    hosts, node = inputs.text("IPADDRS").replace(",", " ").split(), inputs.number("NODE_RANK")
    if node >= max(len(hosts), 1):
        raise ChituError(f"NODE_RANK is {node}, and IPADDRS lists {len(hosts)} nodes")
    if len(hosts) < 2:
        check_sharing([prefill, decode])
        return partial(run_locally, decode, decoding, reading)
    hosts[0] = inputs.text("NODE0_ADDR") or hosts[0]
    workers = [*reading, *decoding]
    spans = [-(-Layout.of(each.infer).world // inputs.number("GPUS_PER_NODE")) for each in workers]
    if sum(spans) != len(hosts):
        raise ChituError(f"these workers need {sum(spans)} nodes, and IPADDRS lists {len(hosts)}")
    addresses, own = [], []
    for number, (config, span) in enumerate(zip(workers, spans, strict=True)):
        first = sum(spans[:number])
        head = Address(host=hosts[first], port=config.dp_config.scheduler_base_port + number)
        addresses.append(head)
        if first <= node < first + span:
            own.append(as_worker(_spread(config, span, node - first, head), head, splits=True))
    if node:
        return partial(run_workers, own)
    router = as_router(decode, addresses[len(reading) :], addresses[: len(reading)])
    return partial(run_router, router, own)


def _spread(config: Config, nodes: int, node: int, head: Address) -> Config:
    if nodes == 1:
        return config
    meeting = address(head.host, head.port + RENDEZVOUS)
    infer = replace(config.infer, num_nodes=nodes, node_rank=node, rendezvous=meeting)
    return apply_rules(replace(config, infer=infer))


# MERGED chitu.cluster.sides
# The config of a cluster's prefill or decode side, from a command line that is for both.

log = logging.getLogger(__name__)

SIDES = ("prefill", "decode")
# What the router alone reads, and the exceptions to that.
ROUTERS_OWN = ("serve.", "metrics.prometheus_", f"{ROUTER}.")
WORKERS_TOO = ("serve.log_level", "serve.drain_timeout", f"{ROUTER}.pd_disaggregation.mooncake_")
# What launching replaces, and what chooses it instead.
REPLACED = {
    f"{ROUTER}.host": "the router listens on serve.host",
    f"{ROUTER}.port": "the router listens on serve.port",
    "dp_config.dp_size": "the command counts the workers",
} | dict.fromkeys(
    (
        *(f"{ROUTER}.{key}" for key in ("dp_addresses", "prefill_schedulers", "decode_schedulers")),
        *("dp_config.scheduler_base_host", "dp_config.dp_id"),
    ),
    "the command places the workers; `chitu serve` starts one where you say",
)


def check_overrides(overrides: Sequence[str]) -> None:
    """Speaks up for those that a launch would pass over."""
    for each in overrides:
        key = typed = each.partition("=")[0]
        if sided := typed.partition(".")[0] in SIDES:
            key = typed.partition(".")[2]
        if instead := REPLACED.get(key := key.lstrip("+")):
            log.warning("%s has no effect here: %s", typed, instead)
        elif sided and key.startswith(ROUTERS_OWN) and not key.startswith(WORKERS_TOO):
            raise ChituError(f"{typed} is for the whole cluster, not for one side: set {key}")


def compose_side(
    given: Namespace, side: str | None, first: Mapping[str, Any] | None = None
) -> Config:
    """The command line wins over `first`, and a side's own overrides over those for both."""
    both = [each for each in given.overrides if not side or each.partition(".")[0] not in SIDES]
    own = [each.removeprefix(f"{side}.") for each in given.overrides if each.startswith(f"{side}.")]
    quiet = Namespace(**vars(given) | {"cfg": None}) if side else given  # see print_sides
    # `enabled` says that dp_config is in use. Launching gives each process its own role.
    return compose_arguments(quiet, [*both, *own, "dp_config.enabled=true"], first)


def print_sides(prefill: Config, decode: Config) -> None:
    """What `--cfg job` prints for a split."""
    sides = {"prefill": masked(prefill), "decode": masked(decode)}
    print(msgspec.yaml.encode(sides).decode(), end="")
