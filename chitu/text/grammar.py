"""Structured outputs: turns a request's constraints into a grammar that is safe to run.

One llguidance grammar covers the whole reply: any reasoning, then structured text or tool calls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import msgspec
from msgspec import structs

from chitu.errors import ChituError
from chitu.protocol.matcher import TOO_COMPLEX
from chitu.text.conversation import StructuredOutputsParams, Tool, ToolConfig
from chitu.text.formats import ReplyLayout
from chitu.text.grammar_check import GrammarChecker
from chitu.text.lark import write_grammar
from chitu.text.schema_rewriting import rewritten, standalone
from chitu.text.schemas import IN_PLACE, MAPS, Schema, mapped, walk
from chitu.text.tokenizer import Tokenizer

_MAX_CHARACTERS = 2**20
_MAX_TRIALS = 120  # for one request
_TIMEOUT_TRIALS = 24  # the trials that one counts as if it runs out of time
# The keywords that matter most, and seldom fail. They are settled first.
_STRUCTURAL = frozenset(
    ("type", "properties", "required", "items", "prefixItems", "$ref", "anyOf", "enum", "const")
) | {"additionalProperties"}
# Without those on the right, these would apply to more than they were meant to.
_REMAINDERS = {"additionalProperties": MAPS, "items": ("prefixItems",)}
_NAMING_KEYS = (*IN_PLACE, "if", "dependencies", "dependentSchemas", "unevaluatedProperties")

_Keyword = tuple[int, str]  # with the id of the schema that has it


class Grammars:
    """Builds grammars that are safe for the engine, or raises ChituError. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, eos: Sequence[int]) -> None:
        self._checker = GrammarChecker(tokenizer, eos)

    def compose(
        self, layout: ReplyLayout, constraint: StructuredOutputsParams | None, salt: str = ""
    ) -> str:
        """`salt` keeps clients' grammars apart in caches, so timing can't show who shares one."""
        checked = partial(self._checked, salt)
        if constraint and constraint.grammar is not None:
            source, error = self._checker.as_lark(_bounded(constraint.grammar))
            _raise_for(error)
            constraint = StructuredOutputsParams(grammar=source)
        tool_config = layout.tool_config
        offered = (
            (tool_config.required or tool_config.allowed or tool_config.tools)
            if layout.calls
            else ()
        )
        with _schema_errors():
            tools = [_rewrite_tool(tool) for tool in offered]
            constraint = constraint and _rewrite_constraint(constraint)
        try:
            return checked(layout, constraint, tools)
        except ChituError:
            if all(tool.strict for tool in tools):
                raise
        # A non-strict tool may lose keywords. If it fails with none, the error is elsewhere.
        minimal = [tool if tool.strict else _names_only(tool) for tool in tools]
        grammar = checked(layout, constraint, minimal)
        calls = ReplyLayout(calls=layout.calls, tool_config=ToolConfig(required=tuple(tools)))
        with suppress(ChituError):
            tools = _SchemaSearch(lambda some: checked(calls, None, some)).run(tools)
            grammar = checked(layout, constraint, tools)
        return grammar

    def close(self) -> None:
        self._checker.close()

    def _checked(
        self,
        salt: str,
        layout: ReplyLayout,
        constraint: StructuredOutputsParams | None,
        tools: Sequence[Tool],
    ) -> str:
        special = self._special
        with _schema_errors():
            grammar = write_grammar(layout, constraint, tools, special, salt)
        _raise_for(self._checker.error(_bounded(grammar)))
        return grammar

    @cached_property
    def _special(self) -> dict[str, int]:
        return self._checker.special_tokens()


@contextmanager
def _schema_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ChituError(f"The schema can't be read: {error}") from None


def _rewrite_constraint(constraint: StructuredOutputsParams) -> StructuredOutputsParams:
    if (schema := constraint.json) is None:
        return constraint
    if isinstance(schema, str):
        schema = msgspec.json.decode(schema, type=dict[str, Any])
    return StructuredOutputsParams(json=rewritten(schema, exact=True, close=constraint.strict))


def _rewrite_tool(tool: Tool) -> Tool:
    """The tool with the schema that its grammar is made from. The prompt keeps the client's."""
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    if tool.strict:
        try:
            return structs.replace(tool, parameters=rewritten(schema, exact=True, close=True))
        except ChituError as error:
            raise ChituError(f"{error} It is in the strict tool {tool.name}.") from None
    try:
        # A schema allows unlisted keys unless it says not to, but a function has no use for them.
        closed = {"additionalProperties": False} if _lists_every_key(schema) else {}
        return structs.replace(tool, parameters=rewritten(closed | schema, exact=False))
    except (ValueError, TypeError, RecursionError):
        return _names_only(tool)


def _names_only(tool: Tool) -> Tool:
    """The loosest schema that still lets tags write the arguments."""
    listed = (tool.parameters or {}).get("properties")
    names = dict.fromkeys(listed if isinstance(listed, dict) else (), True)
    return structs.replace(tool, parameters={"type": "object", "properties": names})


def _lists_every_key(schema: Schema) -> bool:
    listed, needed = schema.get("properties"), schema.get("required")
    if not isinstance(listed, dict) or schema.keys() & _NAMING_KEYS:
        return False
    return not isinstance(needed, list) or all(str(key) in listed for key in needed)


class _SchemaSearch:
    """Finds how much of each non-strict tool's schema a grammar can enforce.

    Only llguidance knows what it can't compile, so the keywords at fault are found by bisection.
    `attempt` raises ChituError if the tools that it is given don't compile.
    """

    def __init__(self, attempt: Callable[[list[Tool]], object]) -> None:
        self._attempt, self._left = attempt, _MAX_TRIALS

    def run(self, tools: Sequence[Tool]) -> list[Tool]:
        """The tools, with strict ones unchanged."""
        reduced = iter(self._tools([tool for tool in tools if not tool.strict]))
        return [tool if tool.strict else next(reduced) for tool in tools]

    def _tools(self, tools: list[Tool]) -> list[Tool]:
        if len(tools) == 1:
            return [self._tool(tools[0])]
        halves = tools[: len(tools) // 2], tools[len(tools) // 2 :]
        works = [self._compiles(half) for half in halves]  # before a faulty one uses up the trials
        return [
            tool
            for half, whole in zip(halves, works, strict=True)
            for tool in (half if whole else self._tools(half))
        ]

    def _tool(self, tool: Tool) -> Tool:
        nodes = walk(tool.parameters or {})
        every = [(id(node), word) for node in nodes for word in node if word != "$defs"]
        structural = self._extend(tool, set(), [each for each in every if each[1] in _STRUCTURAL])
        if not structural:
            return _names_only(tool)
        details = [each for each in every if each[1] not in _STRUCTURAL]
        return _with_only(tool, self._extend(tool, structural, details))

    def _extend(self, tool: Tool, kept: set[_Keyword], more: list[_Keyword]) -> set[_Keyword]:
        """Adds as many of the keywords as work."""
        if not more or self._left <= 0:
            return kept
        if self._compiles([_with_only(tool, kept.union(more))]):
            return kept.union(more)
        if not (half := len(more) // 2):
            return kept
        return self._extend(tool, self._extend(tool, kept, more[:half]), more[half:])

    def _compiles(self, tools: list[Tool]) -> bool:
        if self._left <= 0:
            return False
        try:
            self._attempt(tools)
        except ChituError as error:
            self._left -= _TIMEOUT_TRIALS if TOO_COMPLEX in str(error) else 1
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


def _bounded(grammar: str) -> str:
    if len(grammar) > _MAX_CHARACTERS:
        raise ChituError(f"The grammar is over {_MAX_CHARACTERS} characters.")
    return grammar


def _raise_for(error: str) -> None:
    if error:
        raise ChituError(f"It can't be enforced: {error}")
