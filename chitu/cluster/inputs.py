"""A recipe's inputs, and its formulas over them."""

import ast
import operator
import re
from collections.abc import Mapping

from chitu.compat.values import OFF, ON
from chitu.errors import ChituError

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
