"""Maps the Responses API's kinds of tool to the plain functions that a model sees, and back."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct, field, structs

from chitu.frontend.errors import RequestError
from chitu.frontend.request import Mode, build_tool_config
from chitu.text.conversation import Event, OutputPiece, Tool, ToolConfig

CUSTOM_ARGUMENT = "input"

TOOL_SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"  # prompts name its tools without it
_MAX_NAMESPACE = 128  # characters, which each of its tools repeats

_ToolKind = Literal["function", "custom", "tool_search"]

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
_MAX_OPENING = 64  # characters
_HIGH, _HEX = r"\\u[dD][89abAB][0-9a-fA-F]{2}", "[0-9a-fA-F]"
_TOKEN = re.compile(
    rf"""(?P<end>")
    | (?P<unfinished>(?:{_HIGH})?\\(?:u{_HEX}{{0,3}})?\Z | {_HIGH}\Z)
    | (?P<escape>{_HIGH}\\u[dD][c-fC-F]{_HEX}{{2}} | \\u{_HEX}{{4}} | \\["\\/bfnrt])
    | [^"\\]+ | \\""",
    re.VERBOSE,
)


class _CustomFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(Struct):
    """Any of the kinds: hosted ones are added all the time, so they can't be a tagged union."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _CustomFormat | None = None
    execution: str | None = None


class ResponsesTool(_Tool):
    tools: list[_Tool] = field(default_factory=list)  # of a namespace


class _Reference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoice(_Reference):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Reference] | None = None  # of `allowed_tools`


class ClientTool(Struct, frozen=True):
    """A tool as the client knows it."""

    kind: _ToolKind
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        if self.namespace in (None, _DEFAULT_NAMESPACE):
            return self.name
        return f"{self.namespace}__{self.name}"


class ToolCatalog:
    """Gives each tool a name of its own for the model, and finds the tool from that name."""

    def __init__(
        self, offered: Sequence[ResponsesTool], loaded: Iterable[ResponsesTool] = ()
    ) -> None:
        """`loaded` come from items of the history, where a tool may be defined again."""
        self.hosted: list[str] = []  # the types that were left out
        self._about: dict[str | None, str] = {}
        own = list(self._members(offered))
        if len({(client_tool.namespace, client_tool.name) for client_tool, _ in own}) < len(own):
            raise RequestError("Two tools have the same name.", "tools")
        members = dict([*own, *self._members(loaded)])

        self._client_tools: dict[str, ClientTool] = {}
        numbers = itertools.count(2)
        # Those outside namespaces go first, and so keep their names.
        for client_tool in sorted(
            members, key=lambda client_tool: client_tool.namespace is not None
        ):
            name = client_tool.flat_name
            while name in self._client_tools:
                name = f"{client_tool.flat_name}_{next(numbers)}"
            self._client_tools[name] = client_tool
        self._names = {client_tool: name for name, client_tool in self._client_tools.items()}
        self._tools = [self._function(*each) for each in members.items()]

    @property
    def client_tools(self) -> Iterable[ClientTool]:
        return self._names.keys()

    def client_tool(self, name: str) -> ClientTool:
        """A name that the model made up is passed on, for the client to reject."""
        return self._client_tools.get(name) or ClientTool("function", name)

    def name_of(self, client_tool: ClientTool) -> str:
        """A past call's tool may no longer be on offer."""
        return self._names.get(client_tool, client_tool.flat_name)

    def tool_config(self, choice: Mode | ToolChoice, *, parallel: bool) -> ToolConfig:
        if isinstance(choice, str):
            return build_tool_config(self._tools, choice, None, parallel=parallel)
        if choice.type == "allowed_tools":
            if choice.tools is None:
                raise RequestError("It has no `tools`.", "tool_choice")
            return build_tool_config(
                self._tools, choice.mode, self._chosen(choice.tools), parallel=parallel
            )
        if not (names := self._chosen([choice])):
            raise RequestError("It requires a hosted tool, which can't run here.", "tool_choice")
        return build_tool_config(self._tools, "required", names, parallel=False)

    def _members(self, tools: Iterable[ResponsesTool]) -> Iterator[tuple[ClientTool, _Tool]]:
        for tool in tools:
            namespace = tool.name if tool.type == "namespace" else None
            if tool.type == "namespace" and not 0 < len(namespace or "") <= _MAX_NAMESPACE:
                problem = f"A namespace needs a name of at most {_MAX_NAMESPACE} characters."
                raise RequestError(problem, "tools")
            if namespace and tool.description:
                self._about[namespace] = tool.description
            for member in tool.tools if namespace else [tool]:
                if member.type in ("function", "custom"):
                    if not member.name:
                        raise RequestError(f"A {member.type} tool needs a name.", "tools")
                    kind: _ToolKind = "custom" if member.type == "custom" else "function"
                    yield ClientTool(kind, member.name, namespace), member
                elif member.type == TOOL_SEARCH and member.execution == "client":
                    yield ClientTool("tool_search", TOOL_SEARCH), member
                else:
                    self.hosted.append(member.type)

    def _function(self, client_tool: ClientTool, tool: _Tool) -> Tool:
        notes, parameters, strict = [tool.description], tool.parameters, tool.strict
        if about := self._about.pop(client_tool.namespace, None):  # once, since it may be long
            notes.append(f"About all the tools of {client_tool.namespace}: {about}")
        if client_tool.kind == "custom":
            form = tool.format or _CustomFormat("text")
            notes.append(_input_instructions(form))
            parameters = _input_schema(form)
            strict = (form.type, form.syntax) == ("grammar", "regex") or None
        return Tool(
            name=self._names[client_tool],
            description="\n\n".join(filter(None, notes)) or None,
            parameters=parameters,
            strict=strict,
        )

    def _chosen(self, references: Sequence[_Reference]) -> list[str]:
        """Their names for the model. A hosted tool has none."""
        index: dict[tuple[str, str | None, str | None], list[str]] = {}
        for name, client_tool in self._client_tools.items():
            index[client_tool.kind, client_tool.name, client_tool.namespace] = [name]
        for name, client_tool in self._client_tools.items():
            if client_tool.namespace:
                index.setdefault(("namespace", client_tool.namespace, None), []).append(name)
                # A choice need not name the namespace, if no tool outside one has that name.
                if ClientTool(client_tool.kind, client_tool.name) not in self._names:
                    index.setdefault((client_tool.kind, client_tool.name, None), []).append(name)
        names: list[str] = []
        for key in dict.fromkeys((each.type, each.name, each.namespace) for each in references):
            kind, chosen_name, _ = key
            if kind == TOOL_SEARCH:
                names += index.get((TOOL_SEARCH, TOOL_SEARCH, None), [])
            elif kind in ("function", "custom", "namespace"):
                if key not in index:
                    raise RequestError(f"No {kind} tool is named {chosen_name!r}.", "tool_choice")
                names += index[key]
        return names


def _input_instructions(form: _CustomFormat) -> str:
    where = f"Put the tool's whole input, as plain text, in the argument `{CUSTOM_ARGUMENT}`."
    if form.type == "text":
        return where
    if not form.definition:
        raise RequestError("A grammar needs a definition.", "tools")
    what = "regular expression" if form.syntax == "regex" else "Lark grammar"
    return f"{where} It must match this {what}:\n{form.definition}"


def _input_schema(form: _CustomFormat) -> dict[str, Any]:
    text = {"type": "string"}
    if (form.type, form.syntax) == ("grammar", "regex"):
        text["pattern"] = f"^(?:{_without_anchors(form.definition)})$"
    return {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: text},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }


def _without_anchors(pattern: str) -> str:
    """The whole input must match anyway, and a grammar takes no anchor inside a group."""
    return re.sub(r"(\\.|\[\^?]?(?:\\.|[^]\\])*+]?)|[$^]", lambda found: found[1] or "", pattern)


class CustomInputParser:
    """Extracts a custom tool's input from one call's JSON arguments, as they are streamed.

    Arguments that don't begin with the expected key are buffered until they end.
    """

    def __init__(self) -> None:
        self._held = ""
        self._opened = self._closed = False

    def feed(self, arguments: str) -> str:
        if self._closed:
            return ""
        self._held += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._held, 0, _MAX_OPENING)):
                return ""
            self._opened, self._held = True, self._held[opening.end() :]
        text, self._held = self._held, ""
        parts = []
        for token in _TOKEN.finditer(text):
            if token["end"]:
                self._closed = True
                break
            if token["unfinished"]:
                self._held = token[0]
            else:
                parts.append(_unescaped(token[0]) if token["escape"] else token[0])
        return "".join(parts)

    def finish(self) -> str:
        if self._opened or f'{{"{CUSTOM_ARGUMENT}":'.startswith("".join(self._held.split())):
            return ""
        try:
            arguments = msgspec.json.decode(self._held, type=dict[str, object])
        except (ValueError, RecursionError):
            return self._held
        # A model may give the one argument a name of its own.
        match (
            [arguments[CUSTOM_ARGUMENT]]
            if CUSTOM_ARGUMENT in arguments
            else list(arguments.values())
        ):
            case []:
                return ""
            case [str(text)]:
                return text
        return self._held


class CustomInputRewriter:
    """Rewrites a choice's events, so that a custom tool's pieces hold its input."""

    def __init__(self, is_custom: Callable[[str], bool]) -> None:
        self._is_custom = is_custom
        self._call: tuple[OutputPiece, CustomInputParser] | None = None

    def rewrite(self, event: Event) -> Event:
        return structs.replace(event, pieces=list(self._pieces(event)))

    def _pieces(self, event: Event) -> Iterator[OutputPiece]:
        for piece in event.pieces:
            if not (self._call and piece.continues(self._call[0])):
                yield from self._finish()
                if piece.name and self._is_custom(piece.name):
                    self._call = piece, CustomInputParser()
            if self._call:
                yield structs.replace(piece, text=self._call[1].feed(piece.text))
            else:
                yield piece
        if event.finish_reason:
            yield from self._finish()

    def _finish(self) -> Iterator[OutputPiece]:
        if self._call:
            (head, reader), self._call = self._call, None
            yield OutputPiece("call", reader.finish(), head.call)


def _unescaped(escape: str) -> str:
    """Half of a surrogate pair could not be written as UTF-8."""
    character: str = json.loads(f'"{escape}"')
    return "\ufffd" if "\ud800" <= character <= "\udfff" else character
