"""Runs the prompt encoder that a DeepSeek checkpoint ships. It is remote code, in no sandbox."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from chitu.errors import ChituError
from chitu.text.conversation import Conversation
from chitu.text.deepseek import Dialect, arranged, effort, generation_prompt, is_thinking
from chitu.text.encoder_wording import Wording
from chitu.text.formats import to_json

_WAYS_OUT = "Set models.trust_remote_code=false for chitu's encoder, or set models.chat_template."


class CheckpointEncoder:
    def __init__(self, dialect: Dialect, file: Path | None, wording: Wording | str) -> None:
        self.dialect = dialect
        self.wording = wording
        self._file = file

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        encode = self._encode
        try:
            prompt = encode(_messages(conversation), **self._options(conversation))
            if not isinstance(prompt, str):
                raise TypeError(f"it returned {type(prompt).__name__}, not text")
        except Exception as error:  # the checkpoint's code may raise anything
            raise ChituError(
                f"The checkpoint's {self.dialect.encoder} failed on these messages: {error!r}"
            ) from error
        # It has no switch for this ending, which it writes only after a user or a result.
        ending = generation_prompt(self.dialect, conversation)
        if conversation.messages[-1].role not in ("user", "tool"):
            return prompt + ending if conversation.add_generation_prompt else prompt
        return prompt if conversation.add_generation_prompt else prompt.removesuffix(ending)

    def _options(self, conversation: Conversation) -> dict[str, str]:
        options = {"thinking_mode": "thinking" if is_thinking(conversation) else "chat"}
        if self.dialect.has_efforts and (asked := effort(conversation)):
            options["reasoning_effort"] = asked
        return options

    @cached_property
    def _encode(self) -> Callable[..., object]:
        """Loaded at first use, so that a broken encoder leaves plain completions working."""
        name = self.dialect.encoder
        if self._file is None:
            raise ChituError(f"The checkpoint has no {name} to write chat prompts. {_WAYS_OUT}")
        # An import would write its bytecode into the checkpoint's folder.
        names: dict[str, Any] = {"__name__": self._file.stem, "__file__": str(self._file)}
        try:
            exec(compile(self._file.read_bytes(), name, "exec"), names)
            encode: Callable[..., object] = names["encode_messages"]
        except (Exception, SystemExit) as error:
            raise ChituError(
                f"Can't load encode_messages from the checkpoint's {name}: {error!r}. {_WAYS_OUT}"
            ) from error
        return encode


def _messages(conversation: Conversation) -> list[dict[str, Any]]:
    """OpenAI's form, except that the system message holds the tools."""
    messages: list[dict[str, Any]] = msgspec.to_builtins(arranged(conversation))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = to_json(call["function"]["arguments"])
    if tools := msgspec.to_builtins(conversation.toolbox.tools):
        messages[0]["tools"] = [{"type": "function", "function": tool} for tool in tools]
    return messages
