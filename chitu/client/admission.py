"""The one gate to the engine, which trusts whatever it is sent."""

import itertools
import random
from collections.abc import Collection

from msgspec import Struct, structs

from chitu.client.defaults import Defaults
from chitu.client.errors import RequestError, checked
from chitu.client.params import SamplingParams
from chitu.errors import ChituError
from chitu.protocol.messages import Ready, Request, Sampling
from chitu.text.conversation import Conversation
from chitu.text.tokenizer import Tokenizer

Prompt = str | list[int] | Conversation

# Below this, a temperature overflows the logits and a top_p keeps one token: both mean greedy.
_NEGLIGIBLE = 1e-6


class Job(Struct, frozen=True, kw_only=True):
    """An admitted prompt, with a request for each of its choices."""

    text: str | None  # None if the prompt came as ids
    tokens: list[int]
    params: SamplingParams
    requests: list[Request]


class Admission:
    """Makes typed, bounded, finite requests, or raises RequestError. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, defaults: Defaults, limits: Ready, seed: int) -> None:
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._context = limits.max_seq_len
        self._vocab_size = limits.vocab_size
        # Ids between the tokenizer's size and the embedding's can be read, but never sampled.
        self._sampled = range(min(tokenizer.size, limits.vocab_size))
        eos = (*defaults.eos, tokenizer.eos)
        self._eos = frozenset(t for t in eos if t is not None and t in self._sampled)
        self._seeds = random.Random(seed)
        self._ids = itertools.count()

    def admit(self, prompt: Prompt, params: SamplingParams) -> Job:
        # A struct built in Python has not been checked, as one decoded from JSON has.
        params = checked(structs.asdict(params), SamplingParams)
        text, tokens = self._read(prompt)
        max_tokens = self._max_tokens(len(tokens), params)
        stop_tokens = self._stop_tokens(params)
        sampling = self._sampling(params)
        requests = [
            Request(
                id=next(self._ids),
                prompt=tokens,
                max_tokens=max_tokens,
                min_tokens=params.min_tokens,
                stop_tokens=stop_tokens,
                sampling=structs.replace(sampling, choice=choice),
                logprobs=self._alternatives(params.logprobs),
                prompt_logprobs=self._alternatives(params.prompt_logprobs),
            )
            for choice in range(params.n)
        ]
        return Job(text=text, tokens=tokens, params=params, requests=requests)

    def _read(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        param = "messages" if isinstance(prompt, Conversation) else "prompt"
        if isinstance(prompt, list):
            text, tokens = None, prompt
        else:
            text = prompt if isinstance(prompt, str) else self._render(prompt)
            # A template writes its own special tokens.
            tokens = self._encode(text, param, add_special_tokens=isinstance(prompt, str))
        if not tokens:
            raise RequestError("The prompt has no tokens.", param)
        self._check_ids(tokens, param)
        return text, tokens

    def _render(self, conversation: Conversation) -> str:
        try:
            return self._tokenizer.render(conversation)
        except ChituError as error:
            raise RequestError(str(error), "messages") from None

    def _encode(self, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
        # Megabytes take seconds to tokenize, and their length alone may rule them out.
        at_least = len(text) // self._tokenizer.longest_token
        if at_least > self._context:
            raise self._too_long(f"the prompt has at least {at_least}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text holds a lone surrogate.", param) from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _max_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        room = self._context - prompt_length
        max_tokens = params.max_tokens
        if max_tokens is None:
            max_tokens = max(min(self._defaults.max_tokens or room, room), params.min_tokens, 1)
        if max_tokens > room:
            raise self._too_long(
                f"the request needs {prompt_length + max_tokens}: "
                f"{prompt_length} in the prompt and {max_tokens} for the output"
            )
        if params.min_tokens > max_tokens:
            raise RequestError(f"It exceeds max_tokens, which is {max_tokens}.", "min_tokens")
        return max_tokens

    def _stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        stop_tokens = frozenset(params.stop_token_ids or ())
        self._check_ids(stop_tokens, "stop_token_ids")
        if not params.ignore_eos:
            stop_tokens |= self._eos
        if params.min_tokens and all(token in stop_tokens for token in self._sampled):
            raise RequestError("Every token is a stop token, so it can't be met.", "min_tokens")
        return stop_tokens

    def _sampling(self, params: SamplingParams) -> Sampling:
        logit_bias = params.logit_bias or {}
        self._check_ids(logit_bias, "logit_bias")
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        if not -(2**63) <= seed < 2**64:
            raise RequestError("It must fit in 64 bits.", "seed")

        def setting(name: str, neutral: float) -> float:
            asked: float | None = getattr(params, name)
            return self._defaults.sampling.get(name, neutral) if asked is None else asked

        temperature, top_p = setting("temperature", 1.0), setting("top_p", 1.0)
        top_k = int(setting("top_k", 0))
        greedy = min(temperature, top_p) < _NEGLIGIBLE
        return Sampling(
            temperature=0.0 if greedy else temperature,
            top_k=top_k if top_k in self._sampled else 0,
            top_p=1.0 if greedy else top_p,
            min_p=setting("min_p", 0.0),
            repetition_penalty=setting("repetition_penalty", 1.0),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=logit_bias,
            seed=seed % 2**64,
        )

    def _alternatives(self, asked: int | None) -> int | None:
        return None if asked is None else min(asked, len(self._sampled))

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                last = self._vocab_size - 1
                raise RequestError(
                    f"Token ids run from 0 to {last}, and {token} is not one.", param
                )

    def _too_long(self, need: str) -> RequestError:
        # Agents recognise an overflow by OpenAI's phrase, "maximum context length".
        return RequestError(f"The maximum context length is {self._context} tokens, but {need}.")
