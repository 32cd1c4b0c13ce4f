"""Our encoding of the prompts of DeepSeek-V4 and V3.2, which have no chat template."""

from collections.abc import Iterator
from itertools import groupby, zip_longest

import msgspec
from msgspec import Struct, structs

from chitu.config.checkpoint import ENCODERS
from chitu.errors import ChituError
from chitu.text.conversation import Conversation, Message, Tool
from chitu.text.encoder_wording import Wording
from chitu.text.formats import TOOL_FORMATS, ToolFormat, to_json

ASSISTANT = "<｜Assistant｜>"
_USER = "<｜User｜>"
_BEGIN = "<｜begin▁of▁sentence｜>"
_END = "<｜end▁of▁sentence｜>"


class Dialect(Struct, frozen=True, kw_only=True):
    encoder: str  # the checkpoint's own, within its folder
    instructions: str  # the constant there that tells the model about tools
    calls: ToolFormat
    has_efforts: bool  # its encoder takes a `reasoning_effort`
    user_gives_results: bool  # or else they stand within the assistant's turn
    joins_users: bool  # or else each message of the user's opens a reply, even if none comes
    tools_keep_reasoning: bool  # of the turns before the user's last

    @property
    def markup(self) -> str:
        """The clues that a template would give to the parsers."""
        return f"{ASSISTANT}</think>{self.calls.trigger}"

    def lead_in(self, after: Message) -> str:
        """What stands between a message and the assistant's first tag."""
        return "\n\n" if after.role == "tool" and not self.user_gives_results else ASSISTANT


DIALECTS = {  # by model_type
    "deepseek_v4": Dialect(
        encoder=ENCODERS["deepseek_v4"],
        instructions="TOOLS_TEMPLATE",
        calls=TOOL_FORMATS["deepseekv4"],
        has_efforts=True,
        user_gives_results=True,
        joins_users=True,
        tools_keep_reasoning=True,
    ),
    "deepseek_v32": Dialect(
        encoder=ENCODERS["deepseek_v32"],
        instructions="TOOLS_SYSTEM_TEMPLATE",
        calls=TOOL_FORMATS["deepseekv32"],
        has_efforts=False,
        user_gives_results=False,
        joins_users=False,
        tools_keep_reasoning=False,
    ),
}


class BuiltInEncoder:
    def __init__(self, dialect: Dialect, wording: Wording | str) -> None:
        """In place of the checkpoint's wording, it may be given the reason why there is none."""
        self.dialect = dialect
        self.wording = wording

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        dialect, tools = self.dialect, conversation.toolbox.tools
        turns = list(self._turns(arranged(conversation)))
        kept_from = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
        if tools and dialect.tools_keep_reasoning:
            kept_from = 0

        parts = [_BEGIN, self._effort(conversation)]
        for at, (turn, following) in enumerate(zip_longest(turns, turns[1:])):
            reasons = is_thinking(conversation) and at >= kept_from
            if turn.role == "assistant":
                parts.append(self._reply(turn, reasons=reasons))
            else:
                parts += _USER if turn.role == "user" else "", turn.content
            asks = turn.role in ("user", "tool")
            if asks and following and (following.role == "assistant" or not dialect.joins_users):
                parts += dialect.lead_in(turn), "<think>" if reasons else "</think>"
            if tools and at == 0:
                parts += "\n\n", self._instructions(tools)
        if conversation.add_generation_prompt:
            parts.append(generation_prompt(dialect, conversation))
        return "".join(parts)

    def _turns(self, messages: list[Message]) -> Iterator[Message]:
        """Marks up results, and may make one turn of all that the user says in a row."""
        if self.dialect.user_gives_results:
            messages = [_as_users(m) if m.role == "tool" else m for m in messages]
        for role, run in groupby(messages, lambda message: message.role):
            if role == "user" and self.dialect.joins_users:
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
        form = self.dialect.calls
        block = f"\n\n{form.write(calls)}" if calls else ""
        # A call with no arguments still has a line for them.
        block = block.replace(f'">\n{form.call_close}', f'">\n\n{form.call_close}')
        return f"{reasoning}{turn.content}{block}{_END}"

    def _instructions(self, tools: tuple[Tool, ...]) -> str:
        schemas = "\n".join(to_json(msgspec.to_builtins(tool)) for tool in tools)
        return schemas.join(self._need_wording("Tools need").around_schemas)

    def _effort(self, conversation: Conversation) -> str:
        if not (self.dialect.has_efforts and is_thinking(conversation)):
            return ""
        asked = effort(conversation)
        if not asked and isinstance(self.wording, str):
            return ""
        return self._need_wording("This reasoning effort needs").efforts.get(asked, "")

    def _need_wording(self, subject: str) -> Wording:
        if isinstance(self.wording, str):
            raise ChituError(
                f"{subject} the wording in the checkpoint's {self.dialect.encoder}, but "
                f"{self.wording}. Copy that file from DeepSeek's release of the model into the "
                "checkpoint or models.tokenizer_path, or set models.chat_template."
            )
        return self.wording


def effort(conversation: Conversation) -> str | None:
    """Every revision of the encoder takes `high` and `max`. Its default stands for lower ones."""
    asked = conversation.template_kwargs.get("reasoning_effort")
    return "high" if asked == "high" else "max" if asked in ("xhigh", "max") else None


def is_thinking(conversation: Conversation) -> bool:
    return bool(conversation.template_kwargs.get("thinking"))


def generation_prompt(dialect: Dialect, conversation: Conversation) -> str:
    tag = "<think>" if is_thinking(conversation) else "</think>"
    return dialect.lead_in(conversation.messages[-1]) + tag


def arranged(conversation: Conversation) -> list[Message]:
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


def _as_users(result: Message) -> Message:
    return structs.replace(
        result, role="user", content=f"<tool_result>{result.content}</tool_result>"
    )
