"""Finds, by trial, how much of a non-strict tool's schema a grammar can hold it to.

Only llguidance knows all that it can't compile, so the keywords at fault are found by halving.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from chitu.errors import ChituError
from chitu.protocol.matcher import TOO_COMPLEX
from chitu.text.call_grammar import names_only
from chitu.text.conversation import Tool
from chitu.text.schema_graph import MAPS, mapped, walk
from chitu.text.schema_rewriting import standalone

_TRIALS = 120  # for one request
_SLOW = 24  # the trials that one counts as if it runs out of time
# The keywords that matter most, and seldom fail. They are settled first.
_OUTLINE = frozenset(
    ("type", "properties", "required", "items", "prefixItems", "$ref", "anyOf", "enum", "const")
) | {"additionalProperties"}
# Without those on the right, these would apply to more than they were meant to.
_REMAINDERS = {"additionalProperties": MAPS, "items": ("prefixItems",)}

_Keyword = tuple[int, str]  # with the id of the schema that has it


def relaxed(tools: Sequence[Tool], attempt: Callable[[list[Tool]], object]) -> list[Tool]:
    """The tools, with strict ones unchanged. `attempt` raises ChituError if some can't be had."""
    loose = iter(_Search(attempt).tools([tool for tool in tools if not tool.strict]))
    return [tool if tool.strict else next(loose) for tool in tools]


class _Search:
    def __init__(self, attempt: Callable[[list[Tool]], object]) -> None:
        self._attempt, self._left = attempt, _TRIALS

    def tools(self, tools: list[Tool]) -> list[Tool]:
        if len(tools) == 1:
            return [self._tool(tools[0])]
        halves = tools[: len(tools) // 2], tools[len(tools) // 2 :]
        works = [self._works(half) for half in halves]  # before a faulty one uses up the trials
        return [
            tool
            for half, whole in zip(halves, works, strict=True)
            for tool in (half if whole else self.tools(half))
        ]

    def _tool(self, tool: Tool) -> Tool:
        nodes = walk(tool.parameters or {})
        every = [(id(node), word) for node in nodes for word in node if word != "$defs"]
        outline = self._grown(tool, set(), [each for each in every if each[1] in _OUTLINE])
        if not outline:
            return names_only(tool)
        details = [each for each in every if each[1] not in _OUTLINE]
        return _with_only(tool, self._grown(tool, outline, details))

    def _grown(self, tool: Tool, kept: set[_Keyword], more: list[_Keyword]) -> set[_Keyword]:
        """Adds as many of the keywords as work."""
        if not more or self._left <= 0:
            return kept
        if self._works([_with_only(tool, kept.union(more))]):
            return kept.union(more)
        if not (half := len(more) // 2):
            return kept
        return self._grown(tool, self._grown(tool, kept, more[:half]), more[half:])

    def _works(self, tools: list[Tool]) -> bool:
        if self._left <= 0:
            return False
        try:
            self._attempt(tools)
        except ChituError as error:
            self._left -= _SLOW if TOO_COMPLEX in str(error) else 1
            return False
        self._left -= 1
        return True


def _with_only(tool: Tool, kept: set[_Keyword]) -> Tool:
    def pruned(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        gone = {word for word in node if word != "$defs" and (id(node), word) not in kept}
        gone |= {word for word, others in _REMAINDERS.items() if gone.intersection(others)}
        return mapped({word: node[word] for word in node if word not in gone}, pruned)

    schema = pruned(tool.parameters)
    return structs.replace(tool, parameters=standalone(schema, schema))
