"""How each model family writes tool calls and reasoning, as data.

The parsers, the grammars and the prompts all read these tables, so a new format is one entry.
Spell its markup exactly as the model's chat template does. The parsers accept other spacing.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct, structs

from chitu.errors import ChituError
from chitu.text.conversation import Function, ToolConfig

NAME = r"[\w.:/-]+"  # a function's name: none of these characters can begin markup
# The keys of a call that is one JSON object.
ARGUMENT_KEYS = ("arguments", "parameters")
LABEL_KEYS = ("name", "id", "type")
UNMARKED_STARTS = ("{", '{"type": "function", ')  # of a call with no trigger, up to `"name"`
PLAIN_KEY = r"[a-zA-Z0-9_$@.-]+"  # among literals, any other key is quoted

NEXT_MESSAGE = "<|end|><|start|>assistant"  # in Harmony, from one message to the next one's header


class ArgumentTags(Struct, frozen=True, kw_only=True):
    """An argument is `open`, its key, `string` and raw text or `json` and JSON, and `close`."""

    open: str
    string: str
    json: str  # where it equals `string`, only the tool's schema tells "5" from 5
    close: str
    close_optional: bool = False


class Literals(Struct, frozen=True, kw_only=True):
    """Arguments are bare keys, each with a literal. The defaults are those of a Python call."""

    open: str = "("
    assign: str = "="
    separator: str = ", "
    close: str = ")"
    # Stands around raw strings. Objects are then written as arguments are, with their keys sorted.
    quote: str | None = None

    def write(self, members: Mapping[str, Any]) -> str:
        written = (self.key(key) + self.value(members[key]) for key in self.ordered([*members]))
        return self.open + self.separator.join(written) + self.close

    def ordered(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower) if self.quote else keys

    def key(self, key: str) -> str:
        return (key if re.fullmatch(PLAIN_KEY, key) else self.value(key)) + self.assign

    def value(self, value: object) -> str:
        if not self.quote:
            return repr(value) if isinstance(value, bool | None) else to_json(value)
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, list):
            return f"[{self.separator.join(map(self.value, value))}]"
        return self.write(value) if isinstance(value, dict) else to_json(value)


class ToolFormat(Struct, frozen=True, kw_only=True):
    """Calls stand between `open` and `close`, and each between `call_open` and `call_close`."""

    detect_by: tuple[str, ...]  # `auto` looks for all of these in the template or vocabulary
    open: str = ""
    separator: str = "\n"
    close: str = ""
    call_open: str = ""
    after_name: str | None = None  # None: name and arguments are the members of a JSON object
    tags: ArgumentTags | None = None  # with neither these nor `literals`, arguments are JSON
    literals: Literals | None = None
    call_close: str = ""
    bare_close: str | None = None  # may follow the name of a call with no arguments, and ends it
    trigger: str = ""  # what turns text into calls; by default the first <tag> or [TAG]
    other_trigger: str | None = None  # what the model may write in place of `trigger`
    spaced: bool = False  # a space may follow the trigger
    unmarked: bool = False  # a reply that begins with calls needs no trigger
    arguments_key: str = "arguments"
    namespace: str = ""  # stands before a name
    numbered: bool = False  # a colon and a number follow the name
    before_id: str | None = None  # this and an id may follow the name
    parallel: bool = True  # a reply may have several calls
    end: str | None = None  # ends a reply after its calls, even where it is no EOS token
    # What shows in a prompt that the template knows this format, if the trigger does not.
    sign: str | None = None
    call_id: str | None = None  # with it, past calls get such ids, and results their calls' order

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

    @property
    def first_mark(self) -> str:
        """The character with which arguments begin."""
        return self.literals.open if self.literals else "<" if self.tags else "{"

    @property
    def markup(self) -> str:
        """A sample with every tag that the parser may look for."""
        call = Function("f", {"string": "", "json": None})
        return self.write([call, call]) + (self.before_id or "") + (self.end or "")

    def frame(self, name: str, number: int = 0) -> tuple[str, str]:
        """What stands between `call_open` and the arguments, and what follows them."""
        if self.after_name is None:
            return f'{{"name": {to_json(name)}, "{self.arguments_key}": ', "}" + self.call_close
        label = f"{name}:{number}" if self.numbered else name
        return self.namespace + label + self.after_name, self.call_close

    def write(self, calls: Sequence[Function]) -> str:
        written = (self._call(call, number) for number, call in enumerate(calls))
        return self.open + self.separator.join(written) + self.close

    def _call(self, call: Function, number: int) -> str:
        head, tail = self.frame(call.name, number)
        if self.literals:
            return self.call_open + head + self.literals.write(call.arguments) + tail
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
    around_answer: tuple[str, str] | None = None  # tags that may stand around what follows it
    channels: bool = False  # the whole reply is a series of messages: see `harmony`
    efforts: tuple[str, ...] = ()  # if its only switch is `reasoning_effort`, the possible values

    @property
    def markup(self) -> str:
        others = NEXT_MESSAGE + TOOL_FORMATS["harmony"].markup if self.channels else ""
        return self.open + self.close + "".join(self.around_answer or ()) + others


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
        return "".join(fmt.markup for fmt in (self.reasoning, self.calls) if fmt)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def header(channel: str) -> str:
    """Of a Harmony message."""
    return f"<|channel|>{channel}<|message|>"


def _gemma(opener: str, closer: str, quote: str, end: str) -> ToolFormat:
    return ToolFormat(
        detect_by=(opener,),
        separator="",
        call_open=f"{opener}call:",
        after_name="",
        literals=Literals(open="{", assign=":", separator=",", close="}", quote=quote),
        call_close=closer,
        end=end,
        sign="declaration:",
        call_id="{digest}",
    )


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


# In both tables, `auto` picks the first that matches. Most names are SGLang's and vLLM's.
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
    "harmony": ToolFormat(
        detect_by=("<|channel|>", "<|message|>"),
        separator="",
        call_open="<|channel|>commentary to=functions.",
        after_name=" <|constrain|>json<|message|>",
        parallel=False,
        end="<|call|>",
        sign="namespace functions",
    ),
    "kimi_k2": ToolFormat(
        detect_by=("<|tool_calls_section_begin|>",),
        open="<|tool_calls_section_begin|>",
        separator="",
        close="<|tool_calls_section_end|>",
        call_open="<|tool_call_begin|>",
        namespace="functions.",
        numbered=True,
        after_name="<|tool_call_argument_begin|>",
        call_close="<|tool_call_end|>",
        sign="tool_declare",
        call_id="functions.{name}:{number}",
    ),
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    "functiongemma": _gemma(
        "<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"
    ),
    "lfm2": ToolFormat(
        detect_by=("<|tool_call_start|>",),
        open="<|tool_call_start|>[",
        separator=", ",
        close="]<|tool_call_end|>",
        after_name="",
        literals=Literals(),
        sign="List of tools:",
        call_id="{digest}",
    ),
    "olmo3": ToolFormat(
        detect_by=("<function_calls>", "<functions>"),
        open="<function_calls>",
        close="</function_calls>",
        after_name="",
        literals=Literals(),
        sign="<functions>",
        call_id="{digest}",
    ),
    "phi4_mini": ToolFormat(
        detect_by=("<|/tool|>",),
        open="<|tool_call|>[",
        separator=", ",
        close="]<|/tool_call|>",
        sign="<|/tool|>",
        call_id="{digest}",
    ),
    "nemotron": ToolFormat(
        detect_by=("<TOOLCALL>",),
        open="<TOOLCALL>[",
        separator=", ",
        close="]</TOOLCALL>",
        call_id="{digest}",
    ),
    "mistral": ToolFormat(
        detect_by=("[TOOL_CALLS]", "[ARGS]"),
        separator="",
        call_open="[TOOL_CALLS]",
        before_id="[CALL_ID]",
        after_name="[ARGS]",
        sign="[AVAILABLE_TOOLS]",
        call_id="{digest}",
    ),
    "mistral_list": ToolFormat(
        detect_by=("[TOOL_CALLS]",),
        open="[TOOL_CALLS][",
        separator=", ",
        close="]",
        spaced=True,
        sign="[AVAILABLE_TOOLS]",
        call_id="{digest}",
    ),
    "llama3": ToolFormat(
        detect_by=("<|start_header_id|>", "ipython"),
        open="<|python_tag|>",
        separator="; ",
        unmarked=True,
        arguments_key="parameters",
        end="<|eom_id|>",
        sign='"parameters": ',
    ),
}

REASONING_FORMATS = {
    "deepseek-v4": ReasoningFormat(detect_by=("</think>", "｜DSML｜")),
    "deepseek-v3": ReasoningFormat(detect_by=("</think>", "<｜Assistant｜>", "thinking")),
    # Only R1's templates cut at the closing tag with no switch. Its vocabulary is also V3's.
    "deepseek-r1": ReasoningFormat(detect_by=("split('</think>')", "<｜Assistant｜>"), always=True),
    "glm45": ReasoningFormat(detect_by=("</think>", "<arg_key>"), ends_at_call=True),
    "granite33": ReasoningFormat(
        detect_by=("</think>", "</response>"),
        ends_at_call=True,
        around_answer=("<response>", "</response>"),
    ),
    "qwen3": ReasoningFormat(detect_by=("</think>",), ends_at_call=True),
    "olmo3": ReasoningFormat(detect_by=("<think>", "<functions>")),
    "granite": ReasoningFormat(
        detect_by=("Here is my thought process:",),
        open="Here is my thought process:",
        close="Here is my response:",
    ),
    "harmony": ReasoningFormat(
        detect_by=TOOL_FORMATS["harmony"].detect_by,
        open=header("analysis"),
        close="<|end|>",
        channels=True,
        efforts=("low", "medium", "high"),
    ),
    "gemma4": ReasoningFormat(
        detect_by=("<channel|>",), open="<|channel>thought", close="<channel|>", ends_at_call=True
    ),
    "mistral": ReasoningFormat(
        detect_by=("[/THINK]",),
        open="[THINK]",
        close="[/THINK]",
        ends_at_call=True,
        efforts=("none", "low", "medium", "high"),
    ),
}

# SGLang's and vLLM's other names. Each counts in whichever table lacks it and has its format.
_ALIASES = {
    **dict.fromkeys(("qwen", "qwen25", "granite4"), "hermes"),
    **dict.fromkeys(("llama3_json", "llama4_json"), "llama3"),
    **dict.fromkeys(("openai", "openai_gptoss", "gpt-oss"), "harmony"),
    **dict.fromkeys(("kimi_k2", "lfm2", "nemotron_v3", "nemotron_3", "nano_v3"), "qwen3"),
    "glm": "glm45",
    "phi4_mini_json": "phi4_mini",
    "nemotron_json": "nemotron",
}
_VARIANTS = {"mistral": "mistral_list"}  # they have one name for both, so the template decides

_Format = TypeVar("_Format", ToolFormat, ReasoningFormat)


def select_format(
    formats: Mapping[str, _Format], setting: str, name: str, sources: Sequence[str]
) -> _Format | None:
    """The format that a setting names. `auto` searches each of the sources in turn."""
    if name == "none":
        return None
    if name == "auto":
        return _detected(list(formats.values()), sources)
    if chosen := formats.get(name) or formats.get(_ALIASES.get(name, "")):
        return _detected([chosen, formats.get(_VARIANTS.get(name, ""), chosen)], sources) or chosen
    known = ", ".join(["auto", "none", *sorted(formats)])
    raise ChituError(f"{setting} is {name!r}, and must be one of: {known}.")


def _detected(formats: Sequence[_Format], sources: Sequence[str]) -> _Format | None:
    matching = (f for text in sources for f in formats if all(m in text for m in f.detect_by))
    return next(matching, None)
