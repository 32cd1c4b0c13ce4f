"""Structured outputs: turns a request's constraints into a grammar that is safe to run.

One llguidance grammar covers the whole reply: any reasoning, then structured text or tool calls.
"""

import json
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import structs

from chitu.errors import ChituError
from chitu.protocol.matcher import TOO_COMPLEX
from chitu.text.conversation import StructuredOutputsParams, Tool, ToolConfig
from chitu.text.formats import ReplyLayout
from chitu.text.lark import write_grammar
from chitu.text.schema_rewriting import rewritten, standalone
from chitu.text.schemas import IN_PLACE, MAPS, Schema, mapped, walk
from chitu.text.tokenizer import Tokenizer
from chitu.utils.processes import start_module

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

# CPU time. A grammar's cost is known only by trying it, so a short one gets a quick try first.
QUICK_SECONDS, SLOW_SECONDS = 0.1, 2.0
_SHORT_CHARACTERS = 2**16
MAX_SLOW_WAITING = (
    12  # grammars waiting for a slow try: more would use up the threads of quick ones
)
_CACHED_RESULTS = 1024  # agents repeat their schemas


class GrammarBuilder:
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


class GrammarQueueFullError(Exception):
    """Too many slow grammars are waiting. Not a ChituError, as this one may well be valid."""


class GrammarChecker:
    """Has each new grammar tried in a `grammar_worker` process, which starts at first use.

    llguidance recurses without limit on a long chain of rules or references, and some short regexes
    take it very long. In the engine, either would fail every request. A quick grammar never waits
    for a slow one.
    """

    def __init__(self, tokenizer: Tokenizer, eos: Sequence[int]) -> None:
        self._tokenizer, self._eos = tokenizer, eos
        self._quick_slots, self._slow_slots = threading.Semaphore(2), threading.Semaphore(1)
        self._slow_queue = threading.Semaphore(MAX_SLOW_WAITING)
        self._results: dict[bytes, str] = {}  # the most recently used comes last
        self._results_lock, self._child_lock = threading.Lock(), threading.RLock()
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def special_tokens(self) -> dict[str, int]:
        """The added tokens that no text in a grammar can match."""
        special = set(self._query("special", list(self._tokenizer.added.values()), SLOW_SECONDS))
        return {name: token for name, token in self._tokenizer.added.items() if token in special}

    def as_lark(self, grammar: str) -> tuple[str, str]:
        """Converts Lark or GBNF to Lark, which can take quadratic time. Also returns any error."""
        for slots, seconds in self._attempts(grammar):
            with self._acquire(slots):
                if answer := self._query("lark", grammar, seconds):
                    return answer[0], answer[1]
        return "", TOO_COMPLEX

    def error(self, grammar: str) -> str:
        """What is wrong with the grammar, or an empty string."""
        key = blake2b(grammar.encode()).digest()
        if (result := self._cached(key)) is not None:
            return result
        for slots, seconds in self._attempts(grammar):
            with self._acquire(slots):
                if (result := self._cached(key)) is None:  # or one ahead of it was the same
                    result = self._query("error", grammar, seconds)
                if result is None and slots is self._slow_slots:
                    result = TOO_COMPLEX
                if result is not None:
                    self._cache(key, result)
                    break
        assert result is not None
        return result

    def close(self) -> None:
        with self._child_lock:
            if self._child:
                (process, connection), self._child = self._child, None
                connection.close()
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # its forks too
                process.wait()

    def _attempts(self, grammar: str) -> list[tuple[threading.Semaphore, float]]:
        quick, slow = (self._quick_slots, QUICK_SECONDS), (self._slow_slots, SLOW_SECONDS)
        return [quick, slow] if len(grammar) <= _SHORT_CHARACTERS else [slow]

    @contextmanager
    def _acquire(self, slots: threading.Semaphore) -> Iterator[None]:
        with ExitStack() as stack:
            if slots is self._slow_slots:
                if not self._slow_queue.acquire(blocking=False):
                    raise GrammarQueueFullError
                stack.callback(self._slow_queue.release)
            with slots:
                yield

    def _cached(self, key: bytes) -> str | None:
        with self._results_lock:
            if (result := self._results.pop(key, None)) is not None:
                self._results[key] = result
            return result

    def _cache(self, key: bytes, result: str) -> None:
        with self._results_lock:
            self._results[key] = result
            if len(self._results) > _CACHED_RESULTS:
                del self._results[next(iter(self._results))]

    def _query(self, job: str, argument: object, seconds: float) -> Any:
        """The worker's answer, or None if the job ran out of time or memory."""
        with self._child_lock:
            if self._child is None or self._child[0].poll() is not None:
                self._start()
            connection = self._connect()
        return _exchange(connection, [job, argument, seconds])

    def _start(self) -> None:
        self.close()
        source = self._tokenizer.to_json()
        if source is None or not self._eos:
            raise ChituError("Grammars need a model with a tokenizer.json and an EOS token.")
        ours, theirs = socket.socketpair()
        with theirs:  # in a group of its own, as a terminal's Ctrl-C is for the parent
            process = start_module("chitu.text.grammar_worker", stdin=theirs, process_group=0)
        self._child = process, ours
        if (error := _exchange(self._connect(), [source, self._eos])) != "":
            self.close()
            raise ChituError(f"Grammars don't work with this model's tokenizer: {error}")

    def _connect(self) -> socket.socket:
        """A connection to the worker for one query."""
        assert self._child
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._child[1], [b"?"], [theirs.fileno()])
        return ours


def _exchange(connection: socket.socket, query: object) -> Any:
    """None if the other end died."""
    with connection, connection.makefile("rb") as stream, suppress(ConnectionError):
        connection.sendall(json.dumps(query).encode() + b"\n")
        if (answer := stream.readline()).endswith(b"\n"):
            return json.loads(answer)
    return None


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
