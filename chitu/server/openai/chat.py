"""POST /v1/chat/completions"""

from fastapi import APIRouter, Request, Response

from chitu.client.errors import checked
from chitu.client.messages import Chat
from chitu.client.params import Count
from chitu.server.incoming import json_fields, ready_client
from chitu.server.openai.options import Alternatives, Options, refuse_unsupported
from chitu.server.openai.reply import Json, OpenAIReply
from chitu.server.response import GenerationResponse
from chitu.text.events import Event

router = APIRouter()


class _ChatOptions(Options, kw_only=True):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    client = ready_client(request)
    fields = await json_fields(request)
    refuse_unsupported(fields, "echo")
    options = checked(fields, _ChatOptions)
    params = options.sampling_params(
        fields,
        max_tokens=fields.get("max_completion_tokens", options.max_tokens),
        logprobs=options.top_logprobs if options.logprobs or options.top_logprobs else None,
        prompt_logprobs=None,
    )
    generation = await client.admit([(checked(fields, Chat).conversation(), params)])
    reply = _ChatReply(generation, client.model, options)
    return GenerationResponse(generation, reply, stream=options.stream)


class _ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, event: Event) -> Json:
        message = {"content": event.text}
        if event.first:
            message["role"] = "assistant"
        logprobs = {"content": self._logprobs(event)} if event.logprobs else None
        return {"delta" if self.options.stream else "message": message, "logprobs": logprobs}

    def envelope(self, events: list[Event]) -> Json:
        envelope = super().envelope(events)
        if self.options.return_token_ids and events and events[0].first:
            envelope["prompt_token_ids"] = self.generation.job_of(events[0]).tokens
        return envelope

    def _logprobs(self, event: Event) -> list[Json]:
        tokenizer = self.generation.tokenizer

        def entry(token: int, value: float) -> Json:
            data = list(tokenizer.token_bytes(token))
            return {"token": tokenizer.label(token), "logprob": value, "bytes": data}

        return [
            entry(token, logprob.value) | {"top_logprobs": [entry(*pair) for pair in logprob.top]}
            for token, logprob in zip(event.token_ids, event.logprobs, strict=True)
        ]
