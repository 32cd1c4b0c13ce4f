"""POST /v1/chat/completions"""

from functools import partial

from fastapi import APIRouter, Request, Response

from chitu.frontend.errors import checked
from chitu.frontend.messages import Chat
from chitu.frontend.params import Count, SamplingParams
from chitu.server.fields import Dialect, Route
from chitu.server.generating import Json, ParsedRequest, generate
from chitu.server.hosted import log_left_out
from chitu.server.openai.options import Alternatives, Options
from chitu.server.openai.reply import OpenAIReply
from chitu.server.response import fresh_id
from chitu.text.conversation import Event, Piece

router = APIRouter()


class _ChatOptions(Options, kw_only=True):
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


_DIALECT = Dialect(Route.CHAT, SamplingParams, _ChatOptions, Chat)


@router.post("/v1/chat/completions", openapi_extra=_DIALECT.openapi)
async def chat(request: Request) -> Response:
    return await generate(request, _read)


def _read(request: Request, stated: Json) -> ParsedRequest:
    fields = _DIALECT.vet(request, stated)
    options = checked(fields, _ChatOptions)
    options.check()
    logprobs = options.top_logprobs if options.logprobs or options.top_logprobs else None
    translated = {"max_tokens": options.max_tokens, "logprobs": logprobs}
    params = checked(fields | translated, SamplingParams)
    asked = checked(fields, Chat)
    log_left_out(request, asked.hosted_tools)
    return ParsedRequest(
        prompts=[(asked.conversation(), params)],
        reply=partial(_ChatReply, options=options),
        stream=options.stream,
        name=options.conversation_id,
    )


class _ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, event: Event) -> Json:
        # Beside tools, clients expect no text to be null.
        message: Json = {"content": None if self.generation.jobs[0].layout.calls else ""}
        if event.first:
            message["role"] = "assistant"
        for piece in event.pieces:
            if piece.kind == "call":
                message.setdefault("tool_calls", []).append(self._call(piece))
            else:
                key = "content" if piece.kind == "text" else "reasoning_content"
                message[key] = (message.get(key) or "") + piece.text
        logprobs = {"content": self._logprobs(event)} if event.logprobs else None
        return {"delta" if self.options.stream else "message": message, "logprobs": logprobs}

    def envelope(self, events: list[Event]) -> Json:
        envelope = super().envelope(events)
        if events and events[0].first:
            envelope |= self.prompt_logprobs(events[0])
            if self.with_ids:
                envelope["prompt_token_ids"] = self.generation.job_of(events[0]).tokens
        return envelope

    def _call(self, piece: Piece) -> Json:
        place = {"index": piece.call} if self.options.stream else {}
        if not piece.name:
            return place | {"function": {"arguments": piece.text}}
        function = {"name": piece.name, "arguments": piece.text}
        return place | {"id": fresh_id("call"), "type": "function", "function": function}

    def _logprobs(self, event: Event) -> list[Json]:
        tokenizer = self.generation.tokenizer

        def entry(token: int, value: float) -> Json:
            data = list(tokenizer.token_bytes(token))
            return {"token": tokenizer.label(token), "logprob": value, "bytes": data}

        return [
            entry(token, logprob.value) | {"top_logprobs": [entry(*pair) for pair in logprob.top]}
            for token, logprob in zip(event.token_ids, event.logprobs, strict=True)
        ]
