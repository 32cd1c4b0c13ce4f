"""How each model family writes tool calls and reasoning, as data.

The parsers, the grammars and the prompts all read these tables, so a new format is one entry.
Spell its markup exactly as the model's chat template does. The parsers accept other spacing.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec import Struct, structs

from chitu.errors import ChituError
from chitu.text.conversation import Function, ToolConfig

NAME = r"[\w.:/-]+"  # a function's name: none of these characters can begin markup
# The keys of a call that is one JSON object.
ARGUMENT_KEYS = ("arguments", "parameters")
LABEL_KEYS = ("name", "id", "type")


class ArgumentTags(Struct, frozen=True, kw_only=True):
    """An argument is `open`, its key, `string` and raw text or `json` and JSON, and `close`."""

    open: str
    string: str
    json: str  # where it equals `string`, only the tool's schema tells "5" from 5
    close: str
    close_optional: bool = False


class ToolFormat(Struct, frozen=True, kw_only=True):
    """Calls stand between `open` and `close`, and each between `call_open` and `call_close`."""

    detect_by: tuple[str, ...]  # `auto` looks for all of these in the template or vocabulary
    open: str = ""
    separator: str = "\n"
    close: str = ""
    call_open: str = ""
    after_name: str | None = None  # None: name and arguments are the members of a JSON object
    tags: ArgumentTags | None = None  # None: the arguments are a JSON object
    call_close: str = ""
    bare_close: str | None = None  # may follow the name of a call with no arguments, and ends it
    trigger: str = ""  # what turns text into calls; by default the first <tag> or [TAG]
    other_trigger: str | None = None  # what the model may write in place of `trigger`

    def __post_init__(self) -> None:
        opening = self.open + self.call_open
        if not self.trigger and (tag := re.match(r"<.*?>|\[.*?]", opening)):
            structs.force_setattr(self, "trigger", tag[0])
        if not (self.trigger and (self.open or self.call_open).startswith(self.trigger)):
            raise ValueError(f"{opening!r} must begin with the format's trigger.")

    @property
    def open_rest(self) -> str:
        """`open` without the trigger."""
        return self.open.removeprefix(self.trigger)

    @property
    def call_open_rest(self) -> str:
        """`call_open` without the trigger."""
        return self.call_open.removeprefix(self.trigger)

    @property
    def triggers(self) -> list[str]:
        return [self.trigger, *filter(None, [self.other_trigger])]

    def frame(self, name: str) -> tuple[str, str]:
        """What stands between `call_open` and the arguments, and what follows them."""
        if self.after_name is None:
            return f'{{"name": {to_json(name)}, "arguments": ', "}" + self.call_close
        return name + self.after_name, self.call_close

    def write(self, calls: Sequence[Function]) -> str:
        return self.open + self.separator.join(map(self._call, calls)) + self.close

    def _call(self, call: Function) -> str:
        head, tail = self.frame(call.name)
        if not (tags := self.tags):
            return self.call_open + head + to_json(call.arguments) + tail
        arguments = (
            key + (tags.string + value if isinstance(value, str) else tags.json + to_json(value))
            for key, value in call.arguments.items()
        )
        return self.call_open + head + "".join(tags.open + a + tags.close for a in arguments) + tail


class ReasoningFormat(Struct, frozen=True, kw_only=True):
    """Reasoning stands between `open` and `close`, at the start of a reply."""

    detect_by: tuple[str, ...]
    open: str = "<think>"
    close: str = "</think>"
    always: bool = False  # a reply begins as reasoning even if nothing opens it
    ends_at_call: bool = False  # a tool call ends the reasoning even without `close`


class ReplyLayout(Struct, frozen=True, kw_only=True):
    """What one reply may hold: reasoning, then text and calls. By default, only text."""

    reasoning: ReasoningFormat | None = None
    reasoning_open: bool = False  # the reply starts inside the reasoning
    calls: ToolFormat | None = None
    tool_config: ToolConfig = ToolConfig()
    structured: bool = False  # the text follows a grammar, so calls can only replace it

    @property
    def reasoning_ends(self) -> tuple[str, ...]:
        assert self.reasoning
        if self.calls and self.reasoning.ends_at_call:
            return self.reasoning.close, self.calls.trigger
        return (self.reasoning.close,)

    @property
    def markup(self) -> str:
        """A sample with every tag that the parser may look for."""
        reasoning = self.reasoning.open + self.reasoning.close if self.reasoning else ""
        call = Function("f", {"string": "", "json": None})
        return reasoning + (self.calls.write([call, call]) if self.calls else "")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _dsml(block: str, *detect_by: str) -> ToolFormat:
    return ToolFormat(
        detect_by=("｜DSML｜", *detect_by),
        open=f"<｜DSML｜{block}>\n",
        close=f"\n</｜DSML｜{block}>",
        call_open='<｜DSML｜invoke name="',
        after_name='">\n',
        tags=ArgumentTags(
            open='<｜DSML｜parameter name="',
            string='" string="true">',
            json='" string="false">',
            close="</｜DSML｜parameter>\n",
        ),
        call_close="</｜DSML｜invoke>",
        bare_close='"/>',
    )


def _glm(gap: str) -> ToolFormat:
    between = f"</arg_key>{gap}<arg_value>"
    return ToolFormat(
        detect_by=(between if gap else "<arg_key>",),
        separator=gap,
        call_open="<tool_call>",
        after_name=gap,
        tags=ArgumentTags(
            open="<arg_key>", string=between, json=between, close=f"</arg_value>{gap}"
        ),
        call_close="</tool_call>",
    )


# In both tables, `auto` picks the first that matches. The names are SGLang's and vLLM's.
TOOL_FORMATS = {
    "deepseekv32": _dsml("function_calls", "function_calls"),
    "deepseekv4": _dsml("tool_calls"),
    "deepseekv3": ToolFormat(
        detect_by=("<｜tool▁calls▁begin｜>", "```json"),
        open="<｜tool▁calls▁begin｜>",
        close="<｜tool▁calls▁end｜>",
        call_open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        call_close="\n```<｜tool▁call▁end｜>",
    ),
    "deepseekv31": ToolFormat(
        detect_by=("<｜tool▁calls▁begin｜>",),
        open="<｜tool▁calls▁begin｜>",
        separator="",
        close="<｜tool▁calls▁end｜>",
        call_open="<｜tool▁call▁begin｜>",
        after_name="<｜tool▁sep｜>",
        call_close="<｜tool▁call▁end｜>",
    ),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "qwen3_coder": ToolFormat(
        detect_by=("<tool_call>", "<parameter="),
        call_open="<tool_call>\n<function=",
        after_name=">\n",
        tags=ArgumentTags(
            open="<parameter=",
            string=">\n",
            json=">\n",
            close="\n</parameter>\n",
            close_optional=True,
        ),
        call_close="</function>\n</tool_call>",
    ),
    "granite": ToolFormat(
        detect_by=("<|tool_call|>", "<|start_of_role|>"),
        open="<|tool_call|>[",
        separator=", ",
        close="]",
        other_trigger="<tool_call>",
    ),
    "hermes": ToolFormat(
        detect_by=("<tool_call>",), call_open="<tool_call>\n", call_close="\n</tool_call>"
    ),
}

REASONING_FORMATS = {
    "deepseek-v4": ReasoningFormat(detect_by=("</think>", "｜DSML｜")),
    "deepseek-v3": ReasoningFormat(detect_by=("</think>", "<｜Assistant｜>", "thinking")),
    # Only R1's templates cut at the closing tag with no switch. Its vocabulary is also V3's.
    "deepseek-r1": ReasoningFormat(detect_by=("split('</think>')", "<｜Assistant｜>"), always=True),
    "glm45": ReasoningFormat(detect_by=("</think>", "<arg_key>"), ends_at_call=True),
    "qwen3": ReasoningFormat(detect_by=("</think>",), ends_at_call=True),
}

_ALIASES = {"qwen": "hermes", "qwen25": "hermes", "glm": "glm45"}  # as SGLang has them

_Format = TypeVar("_Format", ToolFormat, ReasoningFormat)


def select_format(
    formats: Mapping[str, _Format], setting: str, name: str, sources: Sequence[str]
) -> _Format | None:
    """The format that a setting names. `auto` searches each of the sources in turn."""
    if name == "none":
        return None
    if name == "auto":
        matching = (f for text in sources for f in formats.values() if _detects(f, text))
        return next(matching, None)
    if chosen := formats.get(_ALIASES.get(name, name)):
        return chosen
    known = ", ".join(["auto", "none", *sorted(formats)])
    raise ChituError(f"{setting} is {name!r}, and must be one of: {known}.")


def _detects(fmt: ToolFormat | ReasoningFormat, text: str) -> bool:
    return all(marker in text for marker in fmt.detect_by)
