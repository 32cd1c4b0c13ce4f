"""A reply in Anthropic's form."""

from contextlib import suppress
from typing import Any

import msgspec

from chitu.server.anthropic import errors
from chitu.server.blocks import Block, BlockReply
from chitu.server.errors import describe
from chitu.server.generating import Json

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageReply(BlockReply):
    id_prefixes = {"reasoning": "", "text": "", "call": "toolu"}  # noqa: RUF012

    def body(self) -> Json:
        return {
            "id": f"msg_{self.generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.model,
            "content": [_content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def started(self) -> list[Json]:
        return [{"type": "message_start", "message": self.body()}]

    def opened(self, block: Block) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.head.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def finished(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def failed(self, error: Exception) -> list[Json]:
        status, body = describe(error)
        return [errors.body(status, body["error"]["message"])]

    def _ending(self) -> Json:
        if not (last := self.last):
            return {"stop_reason": None, "stop_sequence": None}
        if last.finish_reason == "stop" and isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        if last.finish_reason == "length" and self.generation.job_of(last).capped:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[last.finish_reason or "stop"], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.head.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.head.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = {}  # for a call that is unfinished or malformed: the field must be an object
    with suppress(ValueError, RecursionError):
        arguments = msgspec.json.decode(block.text, type=dict[str, Any])
    return {"type": "tool_use", "id": block.id, "name": block.head.name, "input": arguments}
