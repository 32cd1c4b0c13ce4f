"""A reply of the Responses API."""

import itertools
import time

from chitu.client.generation import Generation
from chitu.server.blocks import Block, BlockReply
from chitu.server.errors import describe
from chitu.server.generating import Json

# For each kind of block: what its events are called, and the field that ends with its whole text.
_NAMES = {
    "reasoning": ("reasoning_text", "text"),
    "text": ("output_text", "text"),
    "call": ("function_call_arguments", "arguments"),
}
# The fields of a request that its reply repeats, with their defaults.
_ECHOED: Json = {
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "reasoning": None,
    "max_output_tokens": None,
    "temperature": None,
    "top_p": None,
    "metadata": None,
}


class ResponsesReply(BlockReply):
    id_prefixes = {"reasoning": "rs", "text": "msg", "call": "fc"}  # noqa: RUF012

    def __init__(self, generation: Generation, fields: Json) -> None:
        super().__init__(generation)
        self._sequence = itertools.count()
        self._head = {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model,
            "store": False,
            **{name: fields.get(name, default) for name, default in _ECHOED.items()},
        }

    def body(self) -> Json:
        status = self._status() if self.last else "in_progress"
        return self._head | {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": self._usage() if self.last else None,
        }

    def started(self) -> list[Json]:
        return [_event(name, response=self.body()) for name in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        added = _event("output_item.added", output_index=block.index, item=item)
        if block.head.kind == "call":
            return [added]
        item["content"] = []
        return [added, _event("content_part.added", **_place(block), part=_part(block))]

    def grew(self, block: Block, text: str) -> Json:
        name, _ = _NAMES[block.head.kind]
        return _event(f"{name}.delta", **_place(block), delta=text, **_no_logprobs(block))

    def closed(self, block: Block) -> list[Json]:
        name, key = _NAMES[block.head.kind]
        done = _event(f"{name}.done", **_place(block), **{key: block.text}, **_no_logprobs(block))
        item_done = _event("output_item.done", output_index=block.index, item=self._item(block))
        if block.head.kind == "call":
            return [done | {"name": block.head.name}, item_done]
        return [done, _event("content_part.done", **_place(block), part=_part(block)), item_done]

    def finished(self) -> list[Json]:
        return [_event(self._status(), response=self.body())]

    def failed(self, error: Exception) -> list[Json]:
        _, body = describe(error)
        fault = {"code": "server_error", "message": body["error"]["message"]}
        return [_event("failed", response=self.body() | {"status": "failed", "error": fault})]

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._sequence)})

    def _status(self) -> str:
        return "incomplete" if self.last and self.last.finish_reason == "length" else "completed"

    def _item(self, block: Block) -> Json:
        item = {
            "id": block.id,
            "status": self._status() if block is self.blocks[-1] else "completed",
        }
        if block.head.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.head.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        call_id = block.id.replace("fc", "call", 1)
        call = {"call_id": call_id, "name": block.head.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _event(name: str, /, **fields: object) -> Json:
    return {"type": f"response.{name}", **fields}


def _place(block: Block) -> Json:
    place = {"item_id": block.id, "output_index": block.index}
    return place if block.head.kind == "call" else place | {"content_index": 0}


def _no_logprobs(block: Block) -> Json:
    """Events of text must have the field."""
    return {"logprobs": []} if block.head.kind == "text" else {}


def _part(block: Block) -> Json:
    if block.head.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
