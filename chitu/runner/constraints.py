"""Holds a request's output to its grammar, with llguidance."""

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
from chitu.protocol.matcher import compile_matcher, fault_of, try_out
from chitu.protocol.messages import ReasoningBudget, Sampling, Vocabulary

# MERGED chitu.runner.grammar
# Holds a request's output to its grammar, with llguidance.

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


# MERGED chitu.runner.compiler
# Compiles grammars beside the steps, as llguidance lets go of the GIL for that.

SHORT_CHARACTERS = 2**14  # such a grammar has a thread apart from the long ones
GRACE_SECONDS = 0.005  # most are done by then, and their requests lose only one step
PAUSE_SECONDS = 0.1


class GrammarCompiler:
    """Keeps the grammars that the scheduler says to, by its numbers for them."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._vocabulary, self._width = vocabulary, max(width, vocabulary.size)
        self._short, self._long = (ThreadPoolExecutor(1, "grammar") for _ in range(2))
        self._sources: dict[int, str] = {}
        self._compiled: dict[str, Future[tuple[LLMatcher, float]]] = {}
        self._unreported: set[int] = set()
        self._built: LLTokenizer | None = None
        self._building = threading.Lock()

    def prepare(self, orders: Mapping[int, str | None]) -> None:
        begun = []
        for number, source in orders.items():
            if source is None:
                self._compiled.pop(self._sources.pop(number)).cancel()
                self._unreported.discard(number)
            else:
                lane = self._short if len(source) <= SHORT_CHARACTERS else self._long
                begun.append(lane.submit(self._compile, source))
                self._sources[number], self._compiled[source] = source, begun[-1]
                self._unreported.add(number)
        if begun:
            wait(begun, GRACE_SECONDS)

    def news(self) -> dict[int, float]:
        """Those that have become ready, with what a step of each may cost."""
        futures = {number: self._compiled[self._sources[number]] for number in self._unreported}
        ready = {number: each.result()[1] for number, each in futures.items() if each.done()}
        self._unreported -= ready.keys()
        return ready

    def start(self, source: str, generated: Sequence[int]) -> Grammar:
        """It waits only on a rank that is behind the one that reports."""
        matcher, _ = self._compiled[source].result()
        grammar = Grammar(matcher.deep_copy())
        for token in generated:
            grammar.advance(token)
        grammar.take_seconds()
        return grammar

    def _compile(self, source: str) -> tuple[LLMatcher, float]:
        matcher = compile_matcher(self._tokenizer(), source)
        return matcher, try_out(matcher.deep_copy())

    def _tokenizer(self) -> LLTokenizer:
        """Built at the first need: it takes tens of megabytes, and most servers never have one."""
        with self._building:
            if self._built is None:
                source, eos = self._vocabulary.tokenizer, list(self._vocabulary.eos)
                assert source
                # Building holds the GIL. In two parts, it lets the steps go on in between.
                plain = LLTokenizer(source, self._width, eos, slices=[])
                time.sleep(PAUSE_SECONDS)
                self._built = plain.with_slices(LLTokenizer.general_slices())
            return self._built


# MERGED chitu.runner.bans
# The tokens that a request rules out: bad words, and all but those that it allows.


class Bans:
    """Those that always hold are one mask on the device, so a step costs the same for any."""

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

    def endings(self, output: NDArray[np.int32]) -> list[int]:
        """The tokens that would complete a bad word of several."""
        if not self._sizes:
            return []
        latest = tuple(output[-max(self._sizes) :].tolist())
        return list({last for n in self._sizes for last in self._endings.get(latest[-n:], ())})


# MERGED chitu.runner.reasoning
# Follows a reply's reasoning, and says when its budget closes it.

GRACE = 32  # tokens beyond the budget, at most, in which to finish a tag or a character
_PLAIN = b"."  # stands for a token that is no part of either


class _Place(NamedTuple):
    opening: bytes  # what is still to come of that tag
    spent: int = 0  # tokens of reasoning
    tail: bytes = b""  # the latest text, if it may be the start of an end
    broken: bytes = b""  # the start of a character
    closed: int = 0  # tokens of the closing tag that have been forced


class ReasoningWatch:
    """Its answers depend only on the output so far, however that came to be known."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        self._starts = {end[:size] for end in budget.ends for size in range(len(end))}
        self._read = 0
        self._place: _Place | None = _Place(budget.opening)  # None: there is nothing to close

    def forced(self, output: NDArray[np.int32], known: int) -> int | None:
        """The token that must follow, if any. Those after the first `known` are only drafts."""
        if self._place is None:
            return None
        self._place, self._read = self._walk(self._place, output[self._read : known]), known
        place = self._walk(self._place, output[known:])
        return self._budget.closing[place.closed] if place and self._is_due(place) else None

    def _walk(self, place: _Place | None, tokens: NDArray[np.int32]) -> _Place | None:
        for token in tokens.tolist():
            if place is None:
                break
            place = self._after(place, token)
        return place

    def _is_due(self, place: _Place) -> bool:
        midway = not place.closed and (place.tail or place.broken)
        return not place.opening and place.spent >= self._budget.tokens + (GRACE if midway else 0)

    def _after(self, place: _Place, token: int) -> _Place | None:
        budget = self._budget
        closed = (place.closed + 1) * (
            token == budget.closing[place.closed] and self._is_due(place)
        )
        data = budget.texts.get(token, _PLAIN)
        text = place.tail + b"".join(data.split())
        if place.opening:
            if place.opening.startswith(text):
                return _Place(place.opening[len(text) :])
            if not text.startswith(place.opening):
                return None
        if closed == len(budget.closing) or any(end in text for end in budget.ends):
            return None
        tail = next(text[at:] for at in range(len(text) + 1) if text[at:] in self._starts)
        data = place.broken + data
        _, whole = codecs.utf_8_decode(data, "ignore", False)
        return _Place(b"", place.spent + 1, tail, data[whole:], closed)
