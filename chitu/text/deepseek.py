"""The prompts of DeepSeek-V4 and V3.2, which ship a Python encoder in place of a chat template.

`BuiltInEncoder` writes them, and reads only string constants from that file. `CheckpointEncoder`
runs the file itself, which takes models.trust_remote_code.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby, zip_longest
from pathlib import Path
from string import Formatter
from typing import Any, Self

from msgspec import Struct, structs

from chitu.checkpoint.hf import ENCODERS
from chitu.errors import ChituError
from chitu.text.conversation import Conversation, Message, Tool
from chitu.text.formats import TOOL_FORMATS, ToolFormat
from chitu.text.template import openai_messages, openai_tools, tool_lines

_ASSISTANT = "<｜Assistant｜>"
_USER = "<｜User｜>"
_BEGIN = "<｜begin▁of▁sentence｜>"
_END = "<｜end▁of▁sentence｜>"
_SCHEMAS = "tool_schemas"
_ADVICE = "Set models.trust_remote_code=false for chitu's encoder, or set models.chat_template."


class EncoderSpec(Struct, frozen=True, kw_only=True):
    """How the prompts of one model type differ from the other's."""

    encoder: str  # the checkpoint's own, within its folder
    instructions: str  # the constant there that tells the model about tools
    calls: ToolFormat
    has_efforts: bool  # its encoder takes a `reasoning_effort`
    user_gives_results: bool  # or else they stand within the assistant's turn
    joins_users: bool  # or else each message of the user's opens a reply, even if none comes
    tools_keep_reasoning: bool  # of the turns before the user's last

    @property
    def markup(self) -> str:
        """Stands in for a template's source when the parsers are detected."""
        return f"{_ASSISTANT}</think>{self.calls.trigger}"

    def lead_in(self, after: Message) -> str:
        """What stands between a message and the assistant's first tag."""
        return "\n\n" if after.role == "tool" and not self.user_gives_results else _ASSISTANT


ENCODER_SPECS = {  # by model_type
    "deepseek_v4": EncoderSpec(
        encoder=ENCODERS["deepseek_v4"],
        instructions="TOOLS_TEMPLATE",
        calls=TOOL_FORMATS["deepseekv4"],
        has_efforts=True,
        user_gives_results=True,
        joins_users=True,
        tools_keep_reasoning=True,
    ),
    "deepseek_v32": EncoderSpec(
        encoder=ENCODERS["deepseek_v32"],
        instructions="TOOLS_SYSTEM_TEMPLATE",
        calls=TOOL_FORMATS["deepseekv32"],
        has_efforts=False,
        user_gives_results=False,
        joins_users=False,
        tools_keep_reasoning=False,
    ),
}


class EncoderStrings(Struct, frozen=True, kw_only=True):
    """The fixed passages that the model was trained on, read from its encoder as data."""

    around_schemas: list[str]  # the tool instructions, cut where the schemas go
    efforts: dict[str | None, str]  # what a prompt begins with, by reasoning effort
    constants: list[str]  # all of them, which include its control tokens

    @classmethod
    def read(cls, file: Path, instructions: str) -> Self:
        """`instructions` names the constant that holds them."""
        constants = _constants(file)
        strings = {name: value for name, value in constants.items() if isinstance(value, str)}
        if instructions not in strings:
            raise ChituError(f"it has no string named {instructions}")
        tables = [_table(value) for value in constants.values()]
        # Early revisions have a passage for one effort, and later ones a table.
        efforts: dict[str | None, str] = {"max": strings.get("REASONING_EFFORT_MAX", "")}
        efforts |= _table(constants.get("REASONING_EFFORT_PROMPTS")).items()
        efforts[None] = efforts.get(strings.get("DEFAULT_REASONING_EFFORT"), "")
        return cls(
            around_schemas=_filled(instructions, strings),
            efforts=efforts,
            constants=[*strings.values(), *(text for table in tables for text in table.values())],
        )


class BuiltInEncoder:
    """Writes the prompt without running any of the checkpoint's code."""

    def __init__(self, spec: EncoderSpec, strings: EncoderStrings | str) -> None:
        """If the encoder's strings could not be read, `strings` is the reason."""
        self.spec = spec
        self.strings = strings

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        spec, tools = self.spec, conversation.tool_config.tools
        turns = list(self._turns(_ordered_messages(conversation)))
        kept_from = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
        if tools and spec.tools_keep_reasoning:
            kept_from = 0

        parts = [_BEGIN, self._effort(conversation)]
        for at, (turn, following) in enumerate(zip_longest(turns, turns[1:])):
            reasons = _is_thinking(conversation) and at >= kept_from
            if turn.role == "assistant":
                parts.append(self._reply(turn, reasons=reasons))
            else:
                parts += _USER if turn.role == "user" else "", turn.content
            asks = turn.role in ("user", "tool")
            if asks and following and (following.role == "assistant" or not spec.joins_users):
                parts += spec.lead_in(turn), "<think>" if reasons else "</think>"
            if tools and at == 0:
                parts += "\n\n", self._instructions(tools)
        if conversation.add_generation_prompt:
            parts.append(_generation_prompt(spec, conversation))
        return "".join(parts)

    def _turns(self, messages: list[Message]) -> Iterator[Message]:
        """Marks up results, and may make one turn of all that the user says in a row."""
        if self.spec.user_gives_results:
            messages = [_as_user_message(m) if m.role == "tool" else m for m in messages]
        for role, run in groupby(messages, lambda message: message.role):
            if role == "user" and self.spec.joins_users:
                yield Message(role=role, content="\n\n".join(message.content for message in run))
            elif role == "tool":
                results = "".join(f"<result>{message.content}</result>\n" for message in run)
                block = f"\n\n<function_results>\n{results}</function_results>"
                yield Message(role=role, content=block)
            else:
                yield from run

    def _reply(self, turn: Message, *, reasons: bool) -> str:
        reasoning = f"{turn.reasoning_content or ''}</think>" if reasons else ""
        calls = [call.function for call in turn.tool_calls]
        fmt = self.spec.calls
        block = f"\n\n{fmt.write(calls)}" if calls else ""
        # A call with no arguments still has a line for them.
        block = block.replace(f'">\n{fmt.call_close}', f'">\n\n{fmt.call_close}')
        return f"{reasoning}{turn.content}{block}{_END}"

    def _instructions(self, tools: tuple[Tool, ...]) -> str:
        return tool_lines(tools).join(self._require_strings("Tools need").around_schemas)

    def _effort(self, conversation: Conversation) -> str:
        if not (self.spec.has_efforts and _is_thinking(conversation)):
            return ""
        asked = _reasoning_effort(conversation)
        if not asked and isinstance(self.strings, str):
            return ""
        return self._require_strings("This reasoning effort needs").efforts.get(asked, "")

    def _require_strings(self, subject: str) -> EncoderStrings:
        if isinstance(self.strings, str):
            raise ChituError(
                f"{subject} the prompt text in the checkpoint's {self.spec.encoder}, but "
                f"{self.strings}. Copy that file from DeepSeek's release of the model into the "
                "checkpoint or models.tokenizer_path, or set models.chat_template."
            )
        return self.strings


class CheckpointEncoder:
    """Calls the checkpoint's own encoder. It is remote code, and runs in no sandbox."""

    def __init__(self, spec: EncoderSpec, file: Path | None, strings: EncoderStrings | str) -> None:
        self.spec = spec
        self.strings = strings
        self._file = file

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        encode = self._encode
        try:
            prompt = encode(_messages(conversation), **self._options(conversation))
            if not isinstance(prompt, str):
                raise TypeError(f"it returned {type(prompt).__name__}, not text")
        except Exception as error:  # the checkpoint's code may raise anything
            raise ChituError(
                f"The checkpoint's {self.spec.encoder} failed on these messages: {error!r}"
            ) from error
        # It has no switch for this ending, which it writes only after a user or a result.
        ending = _generation_prompt(self.spec, conversation)
        if conversation.messages[-1].role not in ("user", "tool"):
            return prompt + ending if conversation.add_generation_prompt else prompt
        return prompt if conversation.add_generation_prompt else prompt.removesuffix(ending)

    def _options(self, conversation: Conversation) -> dict[str, str]:
        options = {"thinking_mode": "thinking" if _is_thinking(conversation) else "chat"}
        if self.spec.has_efforts and (asked := _reasoning_effort(conversation)):
            options["reasoning_effort"] = asked
        return options

    @cached_property
    def _encode(self) -> Callable[..., object]:
        """Loaded at first use, so that a broken encoder leaves plain completions working."""
        name = self.spec.encoder
        if self._file is None:
            raise ChituError(f"The checkpoint has no {name} to write chat prompts. {_ADVICE}")
        # An import would write its bytecode into the checkpoint's folder.
        names: dict[str, Any] = {"__name__": self._file.stem, "__file__": str(self._file)}
        try:
            exec(compile(self._file.read_bytes(), name, "exec"), names)
            encode: Callable[..., object] = names["encode_messages"]
        except (Exception, SystemExit) as error:
            raise ChituError(
                f"Can't load encode_messages from the checkpoint's {name}: {error!r}. {_ADVICE}"
            ) from error
        return encode


def _messages(conversation: Conversation) -> list[dict[str, Any]]:
    """OpenAI's form, except that the system message holds the tools."""
    messages = openai_messages(_ordered_messages(conversation), quote_arguments=True)
    if tools := conversation.tool_config.tools:
        messages[0]["tools"] = openai_tools(tools)
    return messages


def _reasoning_effort(conversation: Conversation) -> str | None:
    """Every revision of the encoder takes `high` and `max`. Its default stands for lower ones."""
    asked = conversation.template_kwargs.get("reasoning_effort")
    return "high" if asked == "high" else "max" if asked in ("xhigh", "max") else None


def _is_thinking(conversation: Conversation) -> bool:
    return bool(conversation.template_kwargs.get("thinking"))


def _generation_prompt(spec: EncoderSpec, conversation: Conversation) -> str:
    tag = "<think>" if _is_thinking(conversation) else "</think>"
    return spec.lead_in(conversation.messages[-1]) + tag


def _ordered_messages(conversation: Conversation) -> list[Message]:
    """The messages, led by a system message that can carry the tools, with results in order."""
    messages = list(_in_call_order(conversation.messages))
    if messages[0].role == "system":
        return messages
    return [Message(role="system", content=""), *messages]


def _in_call_order(messages: list[Message]) -> Iterator[Message]:
    """The prompt has no ids, so only its place ties a result to its call."""
    places: dict[str | None, int] = {}
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            calls = (call for message in run for call in message.tool_calls)
            places = {call.id: place for place, call in enumerate(calls)}
        elif role == "tool" and all(result.tool_call_id in places for result in run):
            run.sort(key=lambda result: places[result.tool_call_id])
        yield from run


def _as_user_message(result: Message) -> Message:
    return structs.replace(
        result, role="user", content=f"<tool_result>{result.content}</tool_result>"
    )


def _constants(file: Path) -> dict[str, object]:
    """The literals that a module assigns to names at its top level."""
    try:
        module = ast.parse(file.read_bytes())
    except OSError as error:
        raise ChituError(f"it can't be read: {error.strerror}") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ChituError(f"it is not Python: {error}") from None
    constants: dict[str, object] = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                constants.pop(name, None)  # what is computed from a literal is not that literal
                with suppress(ValueError, TypeError):
                    constants[name] = value and ast.literal_eval(value)
    return constants


def _table(value: object) -> dict[str, str]:
    items = value.items() if isinstance(value, dict) else ()
    return {key: text for key, text in items if isinstance(text, str)}


def _filled(name: str, strings: dict[str, str]) -> list[str]:
    """Only plain fields are filled in: `str.format` would also follow attributes."""
    try:
        fields = list(Formatter().parse(strings[name]))
    except ValueError as error:
        raise ChituError(f"its {name} is not a format string: {error}") from None
    pieces = [""]
    for literal, field, spec, conversion in fields:
        if spec or conversion or field not in (None, _SCHEMAS, *strings):
            raise ChituError(f"its {name} has the unknown field {field!r}")
        pieces[-1] += literal
        if field == _SCHEMAS:
            pieces.append("")
        elif field:
            pieces[-1] += strings[field]
    if len(pieces) == 1:
        raise ChituError(f"its {name} has no place for {_SCHEMAS}")
    return pieces
