"""Holds a request's output to its grammar, with llguidance."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from chitu.protocol.messages import Vocabulary


class Grammar:
    """Where one output stands. After an error it stays in error, and the request fails."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        """Whether only EOS may follow."""
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def allowed(self) -> NDArray[np.uint8]:
        """For each token, 0 if it may not come next."""
        return np.frombuffer(bytearray(self._matcher.compute_logit_bias()), np.uint8)

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        if not self.complete:
            self._matcher.consume_token(token)

    def after(self, token: int) -> "Grammar":
        """Where it would stand. This one stays where it is."""
        following = Grammar(self._matcher.deep_copy())
        following.advance(token)
        return following


class Grammars:
    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._vocabulary, self._width = vocabulary, max(width, vocabulary.size)
        # Every stream waits for a compilation, so a request's choices must share one.
        self._compiled = lru_cache(maxsize=8)(self._compile)

    def start(self, source: str, generated: Sequence[int]) -> Grammar:
        grammar = Grammar(self._compiled(source).deep_copy())
        for token in generated:
            grammar.advance(token)
        return grammar

    def _compile(self, source: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)  # or an error holds the whole grammar
        return LLMatcher(self._tokenizer, source, log_level=0, limits=limits)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Built at the first need: it takes tens of megabytes, and most servers never have one."""
        assert self._vocabulary.tokenizer
        return LLTokenizer(self._vocabulary.tokenizer, self._width, list(self._vocabulary.eos))
