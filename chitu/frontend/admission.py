"""Validates each request and builds what the engine is sent. The engine checks nothing again."""

import itertools
import random
from dataclasses import replace
from functools import lru_cache
from typing import Self

from msgspec import Struct, structs

from chitu.checkpoint import open_checkpoint
from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.frontend.errors import OverloadedError, RequestError
from chitu.frontend.images import Images
from chitu.frontend.prompts import Prompt, Prompts, Truncation
from chitu.frontend.request import GenerationConfig, SamplingParams
from chitu.protocol.cache import root_key
from chitu.protocol.messages import (
    ANONYMOUS,
    Adapter,
    Image,
    Ready,
    ReasoningBudget,
    Request,
    Sampling,
    Vocabulary,
)
from chitu.text.chat import ChatFormat
from chitu.text.conversation import Conversation
from chitu.text.formats import ReplyLayout
from chitu.text.grammar import GrammarBuilder, GrammarQueueFullError
from chitu.text.loading import byte_tokenizer, load_encoder, load_template, load_tokenizer
from chitu.text.reasoning_budget import ReasoningBudgetBuilder
from chitu.text.tokenizer import NO_TEXT, Tokenizer

_MAX_BAD_TOKENS = 2**15  # in all spellings of all the words
# Below this, a temperature overflows the logits and a top_p keeps one token: both mean greedy.
_NEGLIGIBLE = 1e-6
_MAX_IMAGE_BYTES = 2**29  # of a prompt's pixels, of which each choice has a copy
_TRUNCATE = "truncate_prompt_tokens"


class Metadata(Struct, frozen=True):
    """All that the front end reads from a checkpoint."""

    tokenizer: Tokenizer
    chat: ChatFormat
    defaults: GenerationConfig

    @classmethod
    def load(cls, model: ModelConfig) -> Self:
        tokenizer = load_tokenizer(model)
        chat = ChatFormat(model, tokenizer, load_template(model) or load_encoder(model))
        return cls(tokenizer, chat, GenerationConfig.load(open_checkpoint(model.location)))

    @classmethod
    def miniature(cls, model: ModelConfig) -> Self:
        """For debug.miniature, which reads nothing."""
        model = replace(model, chat_template=model.chat_template or "chatml")
        tokenizer = byte_tokenizer()
        defaults = GenerationConfig(sampling={}, max_tokens=None, eos=frozenset())
        return cls(tokenizer, ChatFormat(model, tokenizer, load_template(model)), defaults)

    @property
    def eos(self) -> tuple[int, ...]:
        named = {*self.defaults.eos, self.tokenizer.eos}
        return tuple(sorted(t for t in named if t is not None and 0 <= t < self.tokenizer.size))

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer.size, self.tokenizer.to_json(), self.eos)


class AdmittedPrompt(Struct, frozen=True, kw_only=True):
    """An admitted prompt, with a request for each of its choices."""

    text: str | None  # None if the prompt came as ids
    tokens: list[int]
    params: SamplingParams
    layout: ReplyLayout
    requests: list[Request]
    capped: bool  # the context ends its output before max_tokens would


class Admission:
    """Makes typed, bounded, finite requests, or raises RequestError. Threads may share it."""

    def __init__(
        self, metadata: Metadata, limits: Ready, seed: int | None, images: Images | None = None
    ) -> None:
        self._tokenizer = tokenizer = metadata.tokenizer
        self.prompts = Prompts(tokenizer, metadata.chat, limits, images)
        self._chat = metadata.chat
        self._defaults = metadata.defaults
        self._grammars = GrammarBuilder(tokenizer, metadata.eos)
        self._context = limits.max_seq_len
        # Ids between the tokenizer's size and the embedding's can be read, but never sampled.
        self._sampled = range(min(tokenizer.size, limits.vocab_size))
        self._eos = frozenset(token for token in metadata.eos if token in self._sampled)
        self._token_filter = _TokenFilter(tokenizer, self._sampled)
        self._budgets = ReasoningBudgetBuilder(tokenizer)
        self._seeds = random.Random(seed)
        self._ids = itertools.count()

    def admit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        priority: int = 1,
        owner: str = ANONYMOUS,
        adapter: Adapter | None = None,
    ) -> AdmittedPrompt:
        """The fields of `params` have been checked, each by itself: see `checked_params`."""
        text: str | None
        if self.prompts.needs_images(prompt):
            text, tokens, images = self._read_images(prompt, params)
        else:
            (text, tokens), images = self._tokenize_prompt(prompt, params), ()
        if params.stop_strings:
            self.prompts.need_text("stop")
        max_tokens, capped = self._max_tokens(len(tokens), params)
        layout = self._layout(prompt, text or "", params)
        extra_keys = _extra_keys(owner, params.cache_salt, adapter)
        grammar = self._grammar(layout, params, extra_keys)
        # EOS is how a grammar ends, so it can't be ignored there.
        needed = self._eos if grammar else frozenset()
        stop_tokens = self._stop_tokens(params) | needed
        sampling = self._sampling(params)
        if params.allowed_token_ids or params.bad_words:
            sampling = self._token_filter.add(sampling, params, stop_tokens, needed)
        budget = None
        if params.thinking_token_budget is not None:
            budget = self._reasoning_budget(prompt, tokens, layout, params, max_tokens)
        requests = [
            Request(
                id=next(self._ids),
                prompt=tokens,
                max_tokens=max_tokens,
                min_tokens=params.min_tokens,
                stop_tokens=stop_tokens,
                sampling=structs.replace(sampling, choice=choice),
                logprobs=self._top_logprobs(params.logprobs),
                prompt_logprobs=self._top_logprobs(params.prompt_logprobs),
                priority=priority,
                grammar=grammar,
                reasoning_budget=budget,
                extra_keys=extra_keys,
                images=images,
                adapter=adapter,
            )
            for choice in range(params.n)
        ]
        return AdmittedPrompt(
            text=text, tokens=tokens, params=params, layout=layout, requests=requests, capped=capped
        )

    def close(self) -> None:
        self._grammars.close()

    def _read_images(
        self, chat: Conversation, params: SamplingParams
    ) -> tuple[str, list[int], tuple[Image, ...]]:
        if params.suffix:
            raise RequestError("It goes only with a prompt that is plain text.", "suffix")
        text, tokens, images = self.prompts.read_images(chat)
        if (truncation := self._truncation(params)) and len(tokens) > truncation.keep:
            raise RequestError("A prompt with images can't be cut short.", _TRUNCATE)
        if params.n > 1 and params.n * sum(len(each.pixels) for each in images) > _MAX_IMAGE_BYTES:
            raise RequestError("The images are too large for so many choices.", "n")
        return text, tokens, images

    def _tokenize_prompt(
        self, prompt: Prompt, params: SamplingParams
    ) -> tuple[str | None, list[int]]:
        truncation = self._truncation(params)
        if not params.suffix:
            return self.prompts.read(prompt, truncation)
        if truncation:
            raise RequestError("It would cut off the tokens that mark a suffix.", _TRUNCATE)
        return self.prompts.read_infill(prompt, params.suffix)

    def _truncation(self, params: SamplingParams) -> Truncation | None:
        keep = params.truncate_prompt_tokens
        if keep is None:
            return None
        if keep == 0:
            raise RequestError("It must be at least 1, or -1 for as many as fit.", _TRUNCATE)
        if keep == -1:
            output = params.max_tokens
            if output is None or output >= self._context:  # it takes whatever the prompt leaves
                output = max(params.min_tokens, 1)
            keep = max(self._context - output, 1)
        return Truncation(keep, keeps_start=params.truncation_side == "right")

    def _reasoning_budget(
        self,
        prompt: Prompt,
        tokens: list[int],
        layout: ReplyLayout,
        params: SamplingParams,
        max_tokens: int,
    ) -> ReasoningBudget | None:
        """None if the model does not reason, or if max_tokens would end the output first."""
        budget, form = params.thinking_token_budget, self._chat.reasoning
        if not form or budget is None or not 0 <= budget < max_tokens:
            return None
        # A raw prompt's reply is not parsed, but may reason all the same unless a grammar binds it.
        if not isinstance(prompt, Conversation) and not params.structured_outputs:
            self.prompts.need_text("thinking_token_budget")
            text = self.prompts.decode(tokens)
            is_open = text.rfind(form.open) > text.rfind(form.close)
            layout = ReplyLayout(reasoning=form, reasoning_open=is_open)
        if not layout.reasoning:
            return None
        unseen = self._tokenizer.special_outside(layout.markup)
        composed = self._budgets.compose(
            budget, layout, unseen if params.skip_special_tokens else frozenset()
        )
        if not composed.closing or max(composed.closing) not in self._sampled:
            message = f"This model has no tokens for {form.close}."
            raise RequestError(message, "thinking_token_budget")
        return composed

    def _layout(self, prompt: Prompt, text: str, params: SamplingParams) -> ReplyLayout:
        if not isinstance(prompt, Conversation):
            return ReplyLayout()
        return self._chat.layout(prompt, text, structured=bool(params.structured_outputs))

    def _grammar(
        self, layout: ReplyLayout, params: SamplingParams, extra_keys: tuple[str, ...]
    ) -> str | None:
        structure, tool_config = params.structured_outputs, layout.tool_config
        if not structure and not tool_config.enforced:
            return None
        if tool_config.enforced and not layout.calls:
            raise RequestError("No call can be enforced: models.tool_call_parser is none.", "tools")
        if params.min_tokens:
            raise RequestError("A grammar decides where its output may end.", "min_tokens")
        try:
            return self._grammars.compose(layout, structure, root_key(extra_keys).hex())
        except GrammarQueueFullError:
            raise OverloadedError("Many costly grammars are waiting. Try again shortly.") from None
        except ChituError as error:
            param = "structured_outputs" if structure and not tool_config.required else "tools"
            raise RequestError(str(error), param) from None

    def _max_tokens(self, prompt_length: int, params: SamplingParams) -> tuple[int, bool]:
        """The output's limit, and whether the context length has lowered it."""
        room, asked = self._context - prompt_length, params.max_tokens
        if asked is None:
            asked = max(self._defaults.max_tokens or self._context, params.min_tokens)
        if params.min_tokens > asked:
            raise RequestError(f"It exceeds max_tokens, which is {asked}.", "min_tokens")
        if (least := max(min(asked, 1), params.min_tokens)) > room:
            detail = f"the prompt has {prompt_length}, and the output needs at least {least}"
            raise self.prompts.too_long(prompt_length + least, detail)
        return min(asked, room), asked > room

    def _stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        stop_tokens = frozenset(params.stop_token_ids or ())
        self.prompts.check_ids(stop_tokens, "stop_token_ids")
        if not params.ignore_eos:
            stop_tokens |= self._eos
            if params.suffix and (infill := self.prompts.infill):
                stop_tokens |= {token for token in infill.ends if token in self._sampled}
        if params.min_tokens and all(token in stop_tokens for token in self._sampled):
            raise RequestError("Every token is a stop token, so it can't be met.", "min_tokens")
        return stop_tokens

    def _sampling(self, params: SamplingParams) -> Sampling:
        logit_bias = params.logit_bias or {}
        self.prompts.check_ids(logit_bias, "logit_bias")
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

    def _top_logprobs(self, asked: int | None) -> int | None:
        return asked if asked is None or asked in self._sampled else len(self._sampled)


class _TokenFilter:
    """Turns bad_words and allowed_token_ids into the tokens that the sampler masks."""

    def __init__(self, tokenizer: Tokenizer, sampled: range) -> None:
        self._tokenizer, self._sampled = tokenizer, sampled
        self._tokenize_cached = lru_cache(1)(
            self._tokenize
        )  # the prompts of one call share their words

    def add(
        self,
        sampling: Sampling,
        params: SamplingParams,
        stop_tokens: frozenset[int],
        needed: frozenset[int],
    ) -> Sampling:
        """Refuses a filter that leaves no first token. `needed` are always allowed."""
        allowed = set(params.allowed_token_ids or ())
        for token in (min(allowed, default=0), max(allowed, default=0)):
            if token not in self._sampled:
                last = self._sampled[-1]
                message = f"Ids from 0 to {last} can be sampled, and {token} is not one."
                raise RequestError(message, "allowed_token_ids")
        words = self._tokenize_cached(tuple(params.bad_words or ()))
        banned = {word[0] for word in words if len(word) == 1}
        candidates = allowed or self._sampled
        if all(token in banned for token in candidates):
            raise RequestError("They rule out every token that is allowed.", "bad_words")
        if params.min_tokens and all(t in banned or t in stop_tokens for t in candidates):
            raise RequestError("Only stop tokens are allowed, so it can't be met.", "min_tokens")
        listed = tuple(allowed | needed) if allowed else ()
        return structs.replace(sampling, allowed_tokens=listed, bad_words=words)

    def _tokenize(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """Each word as it is written after a space, and elsewhere."""
        if words and not self._tokenizer.has_text:
            raise RequestError(NO_TEXT, "bad_words")
        spellings, total = set(), 0
        for word in words:
            try:
                word.encode()
            except UnicodeEncodeError:
                raise RequestError("A word holds a lone surrogate.", "bad_words") from None
            bare = word.lstrip() or word
            for text in (bare, f" {bare}"):
                tokens = self._tokenizer.encode(text, add_special_tokens=False)
                if (total := total + len(tokens)) > _MAX_BAD_TOKENS:
                    message = (
                        f"With and without a space, they have over {_MAX_BAD_TOKENS:,} tokens."
                    )
                    raise RequestError(message, "bad_words")
                if tokens and max(tokens) in self._sampled:
                    spellings.add(tuple(tokens))
        return tuple(sorted(spellings))


def _extra_keys(owner: str, salt: str | None, adapter: Adapter | None) -> tuple[str, ...]:
    """Each has a place of its own, so that no salt can pass for an adapter's digest."""
    if adapter:
        return owner, salt or "", adapter.digest
    return (owner, salt) if salt else (owner,)


def has_images(prompt: Prompt) -> bool:
    return isinstance(prompt, Conversation) and prompt.has_images


def needs_grammar(prompt: Prompt, params: SamplingParams) -> bool:
    enforced = isinstance(prompt, Conversation) and prompt.tool_config.enforced
    return enforced or params.structured_outputs is not None
