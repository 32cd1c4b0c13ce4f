"""POST /v1/completions"""

from functools import partial
from itertools import accumulate

from fastapi import APIRouter, Request, Response

from chitu.frontend.admission import AdmittedPrompt
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.generation import Generation
from chitu.frontend.params import SamplingParams
from chitu.frontend.prompts import Verbatim
from chitu.protocol.messages import Logprob
from chitu.server.fields import Dialect, Route
from chitu.server.generating import Json, ParsedRequest, as_batch, generate
from chitu.server.openai.options import Alternatives, Options
from chitu.server.openai.reply import OpenAIReply
from chitu.text.conversation import Event
from chitu.text.tokenizer import Detokenizer

router = APIRouter()

_Row = tuple[int, int, Logprob | None]  # a token, its offset in the text, and its logprob


class _CompletionOptions(Options, kw_only=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Alternatives | None = None
    suffix: str | None = None

    def check(self) -> None:
        super().check()
        if self.echo and self.suffix:
            raise RequestError("A prompt that has a suffix can't be echoed.", "echo")


_DIALECT = Dialect(Route.COMPLETIONS, SamplingParams, _CompletionOptions)


@router.post("/v1/completions", openapi_extra=_DIALECT.openapi)
async def complete(request: Request) -> Response:
    return await generate(request, _read)


def _read(request: Request, stated: Json) -> ParsedRequest:
    fields = _DIALECT.vet(request, stated)
    options = checked(fields, _CompletionOptions)
    options.check()
    counts = (options.prompt_logprobs, options.logprobs if options.echo else None)
    translated = {"prompt_logprobs": max((n for n in counts if n is not None), default=None)}
    params = checked(fields | translated, SamplingParams)
    prompts = as_batch(options.prompt, "prompt")
    if not options.add_special_tokens:
        prompts = [Verbatim(each) if isinstance(each, str) else each for each in prompts]
    return ParsedRequest(
        prompts=[(each, params) for each in prompts],
        reply=partial(_CompletionReply, options=options),
        stream=options.stream,
        name=options.conversation_id,
    )


class _CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    options: _CompletionOptions

    def __init__(self, generation: Generation, options: _CompletionOptions) -> None:
        super().__init__(generation, options)
        self._echoed: dict[int, int] = {}  # characters of prompt before each choice's own text

    def content(self, event: Event) -> Json:
        content: Json = {"text": event.text, "logprobs": None} | self.prompt_logprobs(event)
        rows: list[_Row] = []
        if event.first and self.with_ids:
            content["prompt_token_ids"] = self.generation.job_of(event).tokens
        if event.first and self.options.echo:
            job = self.generation.job_of(event)
            text, offsets = self._echo(job)
            content["text"] = text + event.text
            self._echoed[event.index] = len(text)
            # Nothing predicts the first token, so it has no logprob.
            rows += zip(job.tokens, offsets, [None, *event.prompt_logprobs], strict=False)
        if self.options.logprobs is not None:
            offsets = [self._echoed.get(event.index, 0) + offset for offset in event.offsets]
            rows += zip(event.token_ids, offsets, event.logprobs, strict=True)
            content["logprobs"] = self._columns(rows)
        return content

    def _echo(self, job: AdmittedPrompt) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens begins."""
        detokenizer = Detokenizer(self.generation.tokenizer)
        pieces = [detokenizer.feed(token) for token in job.tokens]
        decoded = "".join(pieces) + detokenizer.flush()
        text = decoded if job.text is None else job.text
        added = len(decoded) - len(text)  # a BOS that the tokenizer put before the caller's text
        starts = accumulate(map(len, pieces[:-1]), initial=0)
        return text, [max(start - added, 0) for start in starts]

    def _columns(self, rows: list[_Row]) -> Json:
        label = self.generation.tokenizer.label

        def top(token: int, logprob: Logprob) -> dict[str, float]:
            """The alternatives, and the token itself even when it is not among them."""
            pairs = [*logprob.top[: self.options.logprobs], (token, logprob.value)]
            return {label(each): value for each, value in pairs}

        return {
            "tokens": [label(token) for token, _, _ in rows],
            "text_offset": [offset for _, offset, _ in rows],
            "token_logprobs": [logprob.value if logprob else None for _, _, logprob in rows],
            "top_logprobs": [
                top(token, logprob) if logprob else None for token, _, logprob in rows
            ],
        }
