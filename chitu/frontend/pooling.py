"""Admits texts to embed and pairs to score, as sentence-transformers would tokenize them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Literal

from msgspec import Meta, Struct

from chitu.checkpoint.pooling import Pipeline
from chitu.frontend.errors import RequestError
from chitu.frontend.prompts import Prompts
from chitu.frontend.request import Limit
from chitu.protocol.messages import Pooling, Ready, Request
from chitu.text.tokenizer import Tokenizer

MAX_INPUTS = 2048  # of an HTTP request, as in OpenAI's API

_GROUP = 64  # texts that are tokenized in one call
_LONG = 2**15  # characters, beyond which only as much of a text is tokenized as can matter
_MOST = 2**20  # characters that are ever tokenized of a text, unless the context could hold more

# Qwen3-Reranker was trained on this prompt. Its pieces alternate text and control tokens.
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_JUDGE = (
    "system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_OPENING = f"<|im_start|>{_JUDGE}<|im_end|>\n<|im_start|>user\n"
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

PoolingInput = tuple[list[int], Pooling]


class PoolingParams(Struct, kw_only=True):
    truncate: bool = False
    truncate_prompt_tokens: Limit | None = None  # -1: as many as the model takes
    prompt_name: str | None = None  # one of the folder's prompts. Empty is none
    instruction: str | None = None  # the text of a prompt, or a causal reranker's task


class EmbeddingParams(PoolingParams, kw_only=True):
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    input_type: Literal["query", "document", "passage"] | None = None
    add_special_tokens: bool = True


class ScoringParams(PoolingParams, kw_only=True):
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None


class PoolingAdmission:
    """Its generators block, and raise RequestError. Threads may share it."""

    def __init__(
        self, tokenizer: Tokenizer, prompts: Prompts, pipeline: Pipeline, limits: Ready
    ) -> None:
        self._tokenizer, self._prompts, self._pipeline = tokenizer, prompts, pipeline
        self._longest, self._dimensions = limits.max_seq_len, limits.dimensions
        self._most = max(_MOST, 32 * self._longest)
        self._ids = itertools.count()

    def requests(
        self, inputs: Iterable[PoolingInput], priority: int, most: int | None
    ) -> list[Request]:
        """`most` limits their tokens in all."""
        requests, total = [], 0
        for index, (tokens, pooling) in enumerate(inputs):
            if most and (total := total + len(tokens)) > most:
                raise RequestError(f"One request may have {most:,} tokens in all. Split it.")
            with _naming(index):
                if not tokens:
                    raise RequestError("It has no tokens.", "input")
                self._prompts.check_ids(tokens, "input")
            requests.append(
                Request(
                    id=next(self._ids),
                    prompt=tokens,
                    max_tokens=0,
                    priority=priority,
                    pooling=pooling,
                )
            )
        return requests

    def texts(
        self, inputs: Sequence[str | list[int]], params: EmbeddingParams
    ) -> Iterator[PoolingInput]:
        """Token ids are taken as they are, with no prompt and no special tokens."""
        if (params.dimensions or 0) > self._dimensions:
            raise RequestError(f"This model's vectors have {self._dimensions}.", "dimensions")
        limit, prompt = self._limit(params), self._prompt(params, params.input_type)
        _check_texts([prompt, each] if isinstance(each, str) else [] for each in inputs)
        before, after = self._frame() if params.add_special_tokens else ([], [])
        pooling = Pooling()
        if prompt and not self._pipeline.include_prompt:
            pooling = Pooling(skip=len(before) + len(next(self._encode([prompt]))[0]))
        encoded = self._encode(prompt + each for each in inputs if isinstance(each, str))
        for index, each in enumerate(inputs):
            with _naming(index):
                if isinstance(each, str):
                    body, is_whole = next(encoded)
                    self._check_length(len(before) + len(body) + len(after), limit, is_whole)
                    room = _room(limit, len(before) + len(after))
                    item = before + body[:room] + after, pooling
                    if pooling.skip >= len(item[0]):
                        raise RequestError("It has no tokens beyond its prompt.", "input")
                else:
                    self._check_length(len(each), limit, True)
                    closing = self._frame()[1]
                    closing = closing if closing and each[-len(closing) :] == closing else []
                    body = each[: len(each) - len(closing)]
                    item = body[: _room(limit, len(closing))] + closing, Pooling()
            yield item

    def pairs(
        self, pairs: Sequence[tuple[str, str]], params: ScoringParams
    ) -> Iterator[PoolingInput]:
        """Each is a query and a document."""
        self._prompts.need_text("query")
        limit, prompt = self._limit(params), self._prompt(params, None)
        _check_texts([prompt, *pair] for pair in pairs)
        if self._pipeline.yes_no:
            yield from self._questions(pairs, prompt or _INSTRUCTION, params)
            return
        if params.max_tokens_per_doc:  # whoever sends it expects no error for a long document
            limit = limit or self._longest
        before, between, after, has_segments = self._tokenizer.pair_frame
        specials = len(before) + len(between) + len(after)
        distinct = list(dict.fromkeys(query for query, _ in pairs))
        queries = dict(zip(distinct, self._encode(prompt + q for q in distinct), strict=True))
        documents = self._encode(document for _, document in pairs)
        for index, (query, _) in enumerate(pairs):
            with _naming(index):
                (first, first_whole), (second, second_whole) = queries[query], next(documents)
                second = second[: params.max_tokens_per_doc]
                length = specials + len(first) + len(second)
                self._check_length(length, limit, first_whole and second_whole)
                if room := _room(limit, specials):
                    first, second = _cut_longest_first(first, second, room)
            head = before + first + between
            yield head + second + after, Pooling(second=len(head) if has_segments else 0)

    def shorten(self, vectors: list[bytes], dimensions: int | None) -> list[bytes]:
        """Keeps each one's first values. Those of a model that normalises get length 1 again."""
        if dimensions in (None, self._dimensions):
            return vectors
        import numpy as np  # slow, and most servers never need it

        rows = [np.frombuffer(vector, "<f4")[:dimensions].astype(float) for vector in vectors]
        if self._pipeline.normalizes:
            rows = [row / max(float(np.sqrt(np.square(row).sum())), 1e-12) for row in rows]
        return [row.astype("<f4").tobytes() for row in rows]

    def _questions(
        self, pairs: Sequence[tuple[str, str]], instruction: str, params: ScoringParams
    ) -> Iterator[PoolingInput]:
        """A causal reranker's prompts. A cut takes only from the document."""
        tokenizer, limit = self._tokenizer, self._limit(params)
        if not {"<|im_start|>", "<|im_end|>"} <= tokenizer.added.keys():
            raise RequestError("chitu writes only Qwen3-Reranker's prompt, and it is in ChatML.")
        control = frozenset(
            name
            for name, token in tokenizer.added.items()
            if token in tokenizer.special or name in _OPENING + _CLOSING
        )

        def encode(text: str) -> list[int]:
            return tokenizer.encode_parts([text], control, add_special_tokens=False)

        before, after = tokenizer.encode_batch([_OPENING, _CLOSING])
        limit = limit or (self._longest if params.max_tokens_per_doc else None)
        for index, (query, document) in enumerate(pairs):
            with _naming(index):
                head = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>:"
                text = self._clip(f"{head} {document}")
                body, asked = encode(text), len(encode(self._clip(head)))
                body = body[: params.max_tokens_per_doc and asked + params.max_tokens_per_doc]
                is_whole = len(text) > len(head) + len(document)
                self._check_length(len(before) + len(body) + len(after), limit, is_whole)
                if room := _room(limit, len(before) + asked + len(after)):
                    body = body[: asked + room]
            yield before + body + after, Pooling()

    def _frame(self) -> tuple[list[int], list[int]]:
        return self._tokenizer.frame if self._tokenizer.has_text else ([], [])

    def _limit(self, params: PoolingParams) -> int | None:
        """The length to cut to, if the request asks for that."""
        asked = params.truncate_prompt_tokens
        if asked is not None and asked != -1 and not 0 < asked <= self._longest:
            message = f"It must be from 1 to {self._longest}, or -1 for as many as fit."
            raise RequestError(message, "truncate_prompt_tokens")
        if asked is None and not params.truncate:
            return None
        return self._longest if asked in (None, -1) else asked

    def _prompt(self, params: PoolingParams, input_type: str | None) -> str:
        prompts, name = self._pipeline.prompts, params.prompt_name
        if sum(each is not None for each in (params.instruction, name, input_type)) > 1:
            raise RequestError("Send only one of instruction, prompt_name and input_type.")
        if params.instruction is not None:
            return params.instruction
        if name and name not in prompts:
            known = f"This model's prompts are {', '.join(prompts)}."
            raise RequestError(known if prompts else "This model has no prompts.", "prompt_name")
        if input_type:  # as in encode_query and encode_document
            names = ["query"] if input_type == "query" else ["document", "passage", "corpus"]
            name = next(filter(prompts.get, names), None)
        return prompts.get((self._pipeline.default_prompt_name or "") if name is None else name, "")

    def _encode(self, texts: Iterable[str]) -> Iterator[tuple[list[int], bool]]:
        """Each one's tokens, with no special ones, and whether those are all that it has."""
        texts = iter(texts)
        while group := list(itertools.islice(texts, _GROUP)):
            self._prompts.need_text("input")
            group = list(map(_lower, group)) if self._pipeline.do_lower_case else group
            clipped = list(map(self._clip, group))
            is_whole = (len(start) == len(text) for start, text in zip(clipped, group, strict=True))
            yield from zip(self._tokenizer.encode_batch(clipped), is_whole, strict=True)

    def _clip(self, text: str) -> str:
        """A start of it that has far more tokens than fit. Tokenizing takes 200 times its size."""
        end = _LONG
        while end < min(len(text), self._most):
            if len(self._tokenizer.encode_batch([text[:end]])[0]) > 2 * self._longest:
                break
            end *= 2
        return text[:end]

    def _check_length(self, length: int, limit: int | None, is_whole: bool) -> None:
        if not limit and length > self._longest:
            count = length if is_whole else f"over {self._longest}"
            raise self._prompts.too_long(
                length, f"the input has {count}, and `truncate: true` would cut it"
            )
        if not limit and not is_whole:
            message = f"It has over {self._most:,} characters, and `truncate: true` would cut it."
            raise RequestError(message)


def _check_texts(inputs: Iterable[list[str]]) -> None:
    for index, texts in enumerate(inputs):
        with _naming(index):
            try:
                for text in texts:
                    text.encode()
            except UnicodeEncodeError:
                raise RequestError("The text holds a lone surrogate.") from None


def _lower(text: str) -> str:
    """Letter by letter, as the tokenizers library does it: Python would write a final sigma."""
    return text.replace("\u03a3", "\u03c3").lower()


def _room(limit: int | None, fixed: int) -> int | None:
    """What a cut to `limit` leaves for the text, beside `fixed` tokens that must stay."""
    if limit and limit <= fixed:
        raise RequestError(f"A cut to {limit} tokens leaves no text: {fixed} tokens must stay.")
    return limit and limit - fixed


def _cut_longest_first(a: list[int], b: list[int], room: int) -> tuple[list[int], list[int]]:
    """As the tokenizers library does: the shorter keeps up to half, and the longer the rest."""
    shorter = min(len(a), len(b), room // 2)
    kept = shorter if len(a) <= len(b) else room - shorter
    return a[:kept], b[: room - min(kept, len(a))]


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.args = (f"{error} (the input at index {index})",)
        raise
