"""Writes a generation as a Response object, or as its stream of events."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from chitu.frontend.client import Generation
from chitu.server.body import Json
from chitu.server.errors import describe_error
from chitu.server.responses.tools import CustomInputRewriter, ToolCatalog
from chitu.server.serving import BlockReply, ContentBlock, random_id
from chitu.text.conversation import Event, OutputPiece

# For each kind of block: what its events are called, and the field that ends with its whole text.
# A tool search has no such events.
_NAMES = {
    "reasoning": ("reasoning_text", "text"),
    "text": ("output_text", "text"),
    "function": ("function_call_arguments", "arguments"),
    "custom": ("custom_tool_call_input", "input"),
}
_ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
# By status. Clients retry after a server's error, and not after one of their own.
_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
# The fields of a request that its reply repeats, with their defaults.
_ECHOED: Json = {
    "instructions": None,
    "previous_response_id": None,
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
    def __init__(
        self,
        generation: Generation,
        fields: Json,
        catalog: ToolCatalog,
        save: Callable[[Json], bool] | None,
    ) -> None:
        super().__init__(generation)
        self._catalog, self._save = catalog, save
        self._custom = CustomInputRewriter(lambda name: catalog.client_tool(name).kind == "custom")
        self._sequence = itertools.count()
        self._head = {
            "id": random_id("resp"),  # not the request's id, which a client may choose or repeat
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model,
            "store": save is not None,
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

    def on_start(self) -> list[Json]:
        return [_event(name, response=self.body()) for name in ("created", "in_progress")]

    def on_block_start(self, block: ContentBlock) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        added = _event("output_item.added", output_index=block.index, item=item)
        if block.head.kind == "call":
            return [added]
        item["content"] = []
        return [added, _event("content_part.added", **_position(block), part=_part(block))]

    def on_block_delta(self, block: ContentBlock, text: str) -> Json | None:
        if not (names := _NAMES.get(self._kind(block.head))):
            return None
        return _event(f"{names[0]}.delta", **_position(block), delta=text, **_no_logprobs(block))

    def on_block_stop(self, block: ContentBlock) -> list[Json]:
        item = self._item(block)
        item_done = _event("output_item.done", output_index=block.index, item=item)
        if (kind := self._kind(block.head)) not in _NAMES:
            return [item_done]
        name, key = _NAMES[kind]
        done = _event(
            f"{name}.done", **_position(block), **{key: block.text}, **_no_logprobs(block)
        )
        if kind == "function":
            return [done | {"name": item["name"]}, item_done]
        if kind == "custom":
            return [done, item_done]
        return [done, _event("content_part.done", **_position(block), part=_part(block)), item_done]

    def on_finish(self) -> list[Json]:
        return [_event(self._status(), response=self._final())]

    def on_error(self, error: Exception) -> list[Json]:
        status, body = describe_error(error)
        code = _CODES.get(status, "server_error")
        details = {"code": code, "message": body["error"]["message"]}
        failure = {"status": "failed", "error": details, "store": False}
        return [_event("failed", response=self.body() | failure)]

    def id_prefix(self, head: OutputPiece) -> str:
        return _ID_PREFIXES[self._kind(head)]

    def whole(self, choices: list[Event]) -> bytes:
        self.step(choices)
        return msgspec.json.encode(self._final())

    def step(self, events: list[Event]) -> bytes:
        return super().step(list(map(self._custom.rewrite, events)))

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._sequence)})

    def _final(self) -> Json:
        """The body, stored before a client can learn that it is done. An aborted one is not."""
        body = self.body()
        return body | {"store": bool(self._save and self.last and self._save(body))}

    def _kind(self, head: OutputPiece) -> str:
        return self._catalog.client_tool(head.name).kind if head.kind == "call" else head.kind

    def _status(self) -> str:
        return "incomplete" if self.last and self.last.finish_reason == "length" else "completed"

    def _item(self, block: ContentBlock) -> Json:
        item = {
            "id": block.id,
            "status": self._status() if block is self.blocks[-1] else "completed",
        }
        if block.head.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.head.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        client_tool = self._catalog.client_tool(block.head.name)
        item["call_id"] = f"call_{block.id.partition('_')[2]}"
        if client_tool.kind == "tool_search":
            search = {"execution": "client", "arguments": _object(block.text)}
            return {"type": "tool_search_call", **item, **search}
        item["name"] = client_tool.name
        if client_tool.namespace:
            item["namespace"] = client_tool.namespace
        if client_tool.kind == "custom":
            return {"type": "custom_tool_call", **item, "input": block.text}
        return {"type": "function_call", **item, "arguments": block.text}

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


def _object(arguments: str) -> Json:
    with suppress(ValueError, RecursionError):  # they may be cut off
        return msgspec.json.decode(arguments, type=Json)
    return {}


def _position(block: ContentBlock) -> Json:
    position = {"item_id": block.id, "output_index": block.index}
    return position if block.head.kind == "call" else position | {"content_index": 0}


def _no_logprobs(block: ContentBlock) -> Json:
    """Events of text must have the field."""
    return {"logprobs": []} if block.head.kind == "text" else {}


def _part(block: ContentBlock) -> Json:
    if block.head.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
