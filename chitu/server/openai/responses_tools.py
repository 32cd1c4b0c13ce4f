"""The Responses API's kinds of tool, as the plain functions that a model is shown."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from chitu.frontend.errors import RequestError
from chitu.frontend.messages import Mode, offer
from chitu.server.openai.responses_custom import ARGUMENT
from chitu.text.conversation import Tool, ToolConfig

SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"  # prompts name its tools without it
_MAX_NAMESPACE = 128  # characters, which each of its tools repeats

Kind = Literal["function", "custom", "tool_search"]


class _Format(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Member(Struct):
    """Any of the kinds: hosted ones are added all the time, so they can't be a tagged union."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None
    execution: str | None = None


class StatedTool(_Member):
    tools: list[_Member] = field(default_factory=list)  # of a namespace


class _Reference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoice(_Reference):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Reference] | None = None  # of `allowed_tools`


class Callee(Struct, frozen=True):
    """A tool as the client knows it."""

    kind: Kind
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        if self.namespace in (None, _DEFAULT_NAMESPACE):
            return self.name
        return f"{self.namespace}__{self.name}"


class Catalog:
    """Gives each tool a name of its own for the model, and finds the tool from that name."""

    def __init__(self, stated: Sequence[StatedTool], loaded: Iterable[StatedTool] = ()) -> None:
        """`loaded` come from items of the history, where a tool may be defined again."""
        self.hosted: list[str] = []  # the types that were left out
        self._about: dict[str | None, str] = {}
        own = list(self._members(stated))
        if len({(callee.namespace, callee.name) for callee, _ in own}) < len(own):
            raise RequestError("Two tools have the same name.", "tools")
        members = dict([*own, *self._members(loaded)])

        self._callees: dict[str, Callee] = {}
        numbers = itertools.count(2)
        # Those outside namespaces go first, and so keep their names.
        for callee in sorted(members, key=lambda callee: callee.namespace is not None):
            name = callee.flat_name
            while name in self._callees:
                name = f"{callee.flat_name}_{next(numbers)}"
            self._callees[name] = callee
        self._names = {callee: name for name, callee in self._callees.items()}
        self._tools = [self._function(*each) for each in members.items()]

    @property
    def callees(self) -> Iterable[Callee]:
        return self._names.keys()

    def callee(self, name: str) -> Callee:
        """A name that the model made up is the client's to refuse."""
        return self._callees.get(name) or Callee("function", name)

    def name_of(self, callee: Callee) -> str:
        """A past call's tool may no longer be on offer."""
        return self._names.get(callee, callee.flat_name)

    def tool_config(self, choice: Mode | ToolChoice, *, parallel: bool) -> ToolConfig:
        if isinstance(choice, str):
            return offer(self._tools, choice, None, parallel=parallel)
        if choice.type == "allowed_tools":
            if choice.tools is None:
                raise RequestError("It has no `tools`.", "tool_choice")
            return offer(self._tools, choice.mode, self._chosen(choice.tools), parallel=parallel)
        if not (names := self._chosen([choice])):
            raise RequestError("It requires a hosted tool, which can't run here.", "tool_choice")
        return offer(self._tools, "required", names, parallel=False)

    def _members(self, tools: Iterable[StatedTool]) -> Iterator[tuple[Callee, _Member]]:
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
                    kind: Kind = "custom" if member.type == "custom" else "function"
                    yield Callee(kind, member.name, namespace), member
                elif member.type == SEARCH and member.execution == "client":
                    yield Callee("tool_search", SEARCH), member
                else:
                    self.hosted.append(member.type)

    def _function(self, callee: Callee, tool: _Member) -> Tool:
        notes, parameters, strict = [tool.description], tool.parameters, tool.strict
        if about := self._about.pop(callee.namespace, None):  # once, since it may be long
            notes.append(f"About all the tools of {callee.namespace}: {about}")
        if callee.kind == "custom":
            form = tool.format or _Format("text")
            notes.append(_wording(form))
            parameters = _one_string(form)
            strict = (form.type, form.syntax) == ("grammar", "regex") or None
        return Tool(
            name=self._names[callee],
            description="\n\n".join(filter(None, notes)) or None,
            parameters=parameters,
            strict=strict,
        )

    def _chosen(self, references: Sequence[_Reference]) -> list[str]:
        """Their names for the model. A hosted tool has none."""
        index: dict[tuple[str, str | None, str | None], list[str]] = {}
        for name, callee in self._callees.items():
            index[callee.kind, callee.name, callee.namespace] = [name]
        for name, callee in self._callees.items():
            if callee.namespace:
                index.setdefault(("namespace", callee.namespace, None), []).append(name)
                # A choice need not name the namespace, if no tool outside one has that name.
                if Callee(callee.kind, callee.name) not in self._names:
                    index.setdefault((callee.kind, callee.name, None), []).append(name)
        names: list[str] = []
        for key in dict.fromkeys((each.type, each.name, each.namespace) for each in references):
            kind, name_asked, _ = key
            if kind == SEARCH:
                names += index.get((SEARCH, SEARCH, None), [])
            elif kind in ("function", "custom", "namespace"):
                if key not in index:
                    raise RequestError(f"No {kind} tool is named {name_asked!r}.", "tool_choice")
                names += index[key]
        return names


def _wording(form: _Format) -> str:
    where = f"Put the tool's whole input, as plain text, in the argument `{ARGUMENT}`."
    if form.type == "text":
        return where
    if not form.definition:
        raise RequestError("A grammar needs a definition.", "tools")
    what = "regular expression" if form.syntax == "regex" else "Lark grammar"
    return f"{where} It must match this {what}:\n{form.definition}"


def _one_string(form: _Format) -> dict[str, Any]:
    text = {"type": "string"}
    if (form.type, form.syntax) == ("grammar", "regex"):
        text["pattern"] = f"^(?:{_without_anchors(form.definition)})$"
    return {
        "type": "object",
        "properties": {ARGUMENT: text},
        "required": [ARGUMENT],
        "additionalProperties": False,
    }


def _without_anchors(pattern: str) -> str:
    """The whole input must match anyway, and a grammar takes no anchor inside a group."""
    return re.sub(r"(\\.|\[\^?]?(?:\\.|[^]\\])*+]?)|[$^]", lambda found: found[1] or "", pattern)
