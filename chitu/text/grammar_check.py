"""Compiles each new grammar in a child process, before the engine is trusted with it.

llguidance recurses without limit on a long chain of rules or references, and some short regexes
take it very long. Either would fail everyone's requests. Here it ends only the child.

The two talk in lines of JSON. The child exits when its standard input closes.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from chitu.children import start_module
from chitu.errors import ChituError
from chitu.text.tokenizer import Tokenizer

_CPU_SECONDS = 2.0  # the engine compiles it again, and every stream waits for that
_STACK_BYTES = 2**20  # well below what the engine has


class GrammarChecker:
    """Starts the child at the first need, and again after a grammar has ended it."""

    def __init__(self, tokenizer: Tokenizer, eos: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._eos = eos
        self._lock = threading.RLock()
        self._child: subprocess.Popen[bytes] | None = None

    def special_tokens(self) -> dict[str, int]:
        """The added tokens that no text in a grammar can match."""
        special = self._ask(list(self._tokenizer.added.values())) or []
        return {name: token for name, token in self._tokenizer.added.items() if token in special}

    def fault(self, grammar: str) -> str:
        """What is wrong with it, if anything."""
        answer = self._ask(grammar)
        return "it is too deep or too slow to compile." if answer is None else str(answer)

    def close(self) -> None:
        with self._lock:
            if child := self._child:
                self._child = None
                child.communicate()

    def _ask(self, question: object) -> Any:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._start()
            return self._exchange(question)

    def _start(self) -> None:
        source = self._tokenizer.to_json()
        if source is None or not self._eos:
            raise ChituError("Grammars need a model with a tokenizer.json and an EOS token.")
        self._child = start_module(
            __name__,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # a terminal's Ctrl-C is for the parent
        )
        if (fault := self._exchange([source, self._eos])) != "":
            self.close()
            raise ChituError(f"Grammars don't work with this model's tokenizer: {fault}")

    def _exchange(self, question: object) -> Any:
        """None if the child died."""
        child = self._child
        assert child and child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(question).encode() + b"\n")
            child.stdin.flush()
            if line := child.stdout.readline():
                return json.loads(line)
        self.close()
        return None


def _serve() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    def answer(value: object) -> None:
        print(json.dumps(value), flush=True)

    source, eos = json.loads(input())
    try:
        tokenizer = LLTokenizer(source, eos_token=eos)
    except ValueError as error:
        return answer(str(error))
    answer("")
    limits = LLParserLimits(verbose_errors=False)
    for question in map(json.loads, sys.stdin):
        if isinstance(question, list):
            answer(list(filter(tokenizer.is_special_token, question)))
            continue
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # its signal kills
        matcher = LLMatcher(tokenizer, question, log_level=0, limits=limits)
        matcher.compute_bitmask()  # a grammar that matches nothing fails only here
        answer(matcher.get_error()[:500].strip())
    return None


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor().submit(_serve).result()
