"""Holds a request's output to its grammar, with llguidance."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from chitu.protocol.matcher import fault_of

T = TypeVar("T")


@dataclass(slots=True)
class _Meter:
    seconds: float = 0.0


class Grammar:
    """Where one output stands. After an error it stays in error, and the request fails."""

    def __init__(self, matcher: LLMatcher, meter: _Meter | None = None) -> None:
        self._matcher, self._meter = matcher, meter or _Meter()

    @property
    def complete(self) -> bool:
        """Whether only EOS may follow."""
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        return fault_of(self._matcher) if self._matcher.is_error() else ""

    def allowed(self) -> NDArray[np.uint8]:
        """For each token, 0 if it may not come next."""
        return np.frombuffer(bytearray(self._timed(self._matcher.compute_logit_bias)), np.uint8)

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return self._timed(self._matcher.compute_ff_tokens)

    def advance(self, token: int) -> None:
        if not self.complete:
            self._timed(lambda: self._matcher.consume_token(token))

    def after(self, token: int) -> "Grammar":
        """Where it would stand. This one stays where it is."""
        following = Grammar(self._timed(self._matcher.deep_copy), self._meter)
        following.advance(token)
        return following

    def take_seconds(self) -> float:
        """The CPU time that this output's grammar has cost since the last call, drafts and all."""
        seconds, self._meter.seconds = self._meter.seconds, 0.0
        return seconds

    def _timed(self, work: Callable[[], T]) -> T:
        began = time.thread_time()
        result = work()
        self._meter.seconds += time.thread_time() - began
        return result
