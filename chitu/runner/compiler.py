"""Compiles grammars beside the steps, as llguidance lets go of the GIL for that."""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from llguidance import LLMatcher, LLTokenizer

from chitu.protocol.matcher import compile_matcher, try_out
from chitu.protocol.messages import Vocabulary
from chitu.runner.grammar import Grammar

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
