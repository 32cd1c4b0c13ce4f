"""What constrains a request's next token: a grammar, a token filter, or a reasoning budget."""

import codecs
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from chitu.ops.device import Device
from chitu.protocol.matcher import compile_matcher, matcher_error, time_masks
from chitu.protocol.messages import ReasoningBudget, Sampling, Vocabulary

T = TypeVar("T")

_SHORT_GRAMMAR_CHARS = 2**14  # shorter grammars have their own thread, and never wait for long ones
_COMPILE_WAIT_SECONDS = 0.005  # most compile in this time, so their requests lose only one step
_GIL_PAUSE_SECONDS = 0.1

MAX_OVERRUN = 32  # tokens beyond the budget, at most, in which to finish a tag or a character
_PLAIN = b"."  # stands for a token that is part of no tag or character


class Grammar:
    """One output's position in its grammar. An error is permanent, and fails the request."""

    def __init__(self, matcher: LLMatcher, timer: "_CpuTimer | None" = None) -> None:
        self._matcher, self._timer = matcher, timer or _CpuTimer()

    @property
    def complete(self) -> bool:
        """Whether only EOS may follow."""
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        return matcher_error(self._matcher) if self._matcher.is_error() else ""

    def allowed(self) -> NDArray[np.uint8]:
        """For each token, 0 if it may not come next."""
        return np.frombuffer(bytearray(self._timed(self._matcher.compute_logit_bias)), np.uint8)

    def forced(self) -> list[int]:
        """The next tokens, for as long as the grammar allows only one."""
        return self._timed(self._matcher.compute_ff_tokens)

    def advance(self, token: int) -> None:
        if not self.complete:
            self._timed(lambda: self._matcher.consume_token(token))

    def after(self, token: int) -> "Grammar":
        """A copy that has consumed this token."""
        following = Grammar(self._timed(self._matcher.deep_copy), self._timer)
        following.advance(token)
        return following

    def untimed(self) -> "Grammar":
        """A copy whose time does not count against the request."""
        return Grammar(self._matcher.deep_copy())

    def take_seconds(self) -> float:
        """The CPU time that it and its copies have taken since the last call."""
        seconds, self._timer.seconds = self._timer.seconds, 0.0
        return seconds

    def _timed(self, work: Callable[[], T]) -> T:
        began = time.thread_time()
        result = work()
        self._timer.seconds += time.thread_time() - began
        return result


class GrammarCache:
    """Compiles the grammars that the scheduler names, on threads: llguidance releases the GIL."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._vocabulary, self._width = vocabulary, max(width, vocabulary.size)
        self._short, self._long = (ThreadPoolExecutor(1, "grammar") for _ in range(2))
        self._sources: dict[int, str] = {}
        self._compiled: dict[str, Future[tuple[LLMatcher, float]]] = {}
        self._unreported: set[int] = set()
        self._built: LLTokenizer | None = None
        self._building = threading.Lock()

    def update(self, updates: Mapping[int, str | None]) -> None:
        started = []
        for grammar_id, source in updates.items():
            if source is None:
                self._compiled.pop(self._sources.pop(grammar_id)).cancel()
                self._unreported.discard(grammar_id)
            else:
                pool = self._short if len(source) <= _SHORT_GRAMMAR_CHARS else self._long
                started.append(pool.submit(self._compile, source))
                self._sources[grammar_id], self._compiled[source] = source, started[-1]
                self._unreported.add(grammar_id)
        if started:
            wait(started, _COMPILE_WAIT_SECONDS)

    def take_compiled(self) -> dict[int, float]:
        """The grammars compiled since the last call, with the seconds that a mask may take."""
        futures = {id_: self._compiled[self._sources[id_]] for id_ in self._unreported}
        ready = {id_: future.result()[1] for id_, future in futures.items() if future.done()}
        self._unreported -= ready.keys()
        return ready

    def start(self, source: str, generated: Sequence[int]) -> Grammar:
        """Blocks only on a rank that compiles more slowly than the one that reports."""
        matcher, _ = self._compiled[source].result()
        grammar = Grammar(matcher.deep_copy())
        for token in generated:
            grammar.advance(token)
        grammar.take_seconds()
        return grammar

    def _compile(self, source: str) -> tuple[LLMatcher, float]:
        matcher = compile_matcher(self._tokenizer(), source)
        return matcher, time_masks(matcher.deep_copy())

    def _tokenizer(self) -> LLTokenizer:
        """Built on first use: it takes tens of megabytes, and most servers never need it."""
        with self._building:
            if self._built is None:
                source, eos = self._vocabulary.tokenizer, list(self._vocabulary.eos)
                assert source
                # Building holds the GIL. In two parts, it lets the steps go on in between.
                plain = LLTokenizer(source, self._width, eos, slices=[])
                time.sleep(_GIL_PAUSE_SECONDS)
                self._built = plain.with_slices(LLTokenizer.general_slices())
            return self._built


class TokenFilter:
    """allowed_token_ids and bad_words. Single tokens are a mask, so any number cost the same."""

    def __init__(self, sampling: Sampling, device: Device, vocabulary: int) -> None:
        endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in sampling.bad_words:
            endings[word[:-1]].append(word[-1])
        self.allowed = np.full(vocabulary, not sampling.allowed_tokens)
        self.allowed[list(sampling.allowed_tokens)] = True
        self.allowed[endings.pop((), [])] = False
        self.mask = device.upload(self.allowed)
        self._endings = dict(endings)  # by the tokens before them
        self._sizes = set(map(len, endings))

    def word_endings(self, output: NDArray[np.int32]) -> list[int]:
        """The tokens that would complete a bad word of several tokens."""
        if not self._sizes:
            return []
        latest = tuple(output[-max(self._sizes) :].tolist())
        return list({last for n in self._sizes for last in self._endings.get(latest[-n:], ())})


@dataclass(slots=True)
class _CpuTimer:
    seconds: float = 0.0


class _ReasoningState(NamedTuple):
    opening: bytes  # the part of the opening tag that is still to come
    spent: int = 0  # tokens of reasoning
    tail: bytes = b""  # the latest text, if it may be the start of an end tag
    partial_char: bytes = b""  # the start of an unfinished UTF-8 character
    closed: int = 0  # tokens of the closing tag that have been forced


class ReasoningTracker:
    """Forces the closing tag once a reply's reasoning has used its budget.

    It depends only on the output so far, so drafts and preemption do not change where that is.
    """

    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        self._starts = {end[:size] for end in budget.ends for size in range(len(end))}
        self._read = 0
        self._state: _ReasoningState | None = _ReasoningState(
            budget.opening
        )  # None: there is nothing to close

    def forced(self, output: NDArray[np.int32], known: int) -> int | None:
        """The token that must follow, if any. Those after the first `known` are only drafts."""
        if self._state is None:
            return None
        self._state, self._read = self._walk(self._state, output[self._read : known]), known
        state = self._walk(self._state, output[known:])
        return self._budget.closing[state.closed] if state and self._is_due(state) else None

    def _walk(
        self, state: _ReasoningState | None, tokens: NDArray[np.int32]
    ) -> _ReasoningState | None:
        for token in tokens.tolist():
            if state is None:
                break
            state = self._after(state, token)
        return state

    def _is_due(self, state: _ReasoningState) -> bool:
        midway = not state.closed and (state.tail or state.partial_char)
        return not state.opening and state.spent >= self._budget.tokens + (
            MAX_OVERRUN if midway else 0
        )

    def _after(self, state: _ReasoningState, token: int) -> _ReasoningState | None:
        budget = self._budget
        closed = (state.closed + 1) * (
            token == budget.closing[state.closed] and self._is_due(state)
        )
        data = budget.texts.get(token, _PLAIN)
        text = state.tail + b"".join(data.split())
        if state.opening:
            if state.opening.startswith(text):
                return _ReasoningState(state.opening[len(text) :])
            if not text.startswith(state.opening):
                return None
        if closed == len(budget.closing) or any(end in text for end in budget.ends):
            return None
        tail = next(text[at:] for at in range(len(text) + 1) if text[at:] in self._starts)
        data = state.partial_char + data
        _, whole = codecs.utf_8_decode(data, "ignore", False)
        return _ReasoningState(b"", state.spent + 1, tail, data[whole:], closed)
