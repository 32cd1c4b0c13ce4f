"""Has each new grammar tried in a child process, before the engine is trusted with it.

llguidance recurses without limit on a long chain of rules or references, and some short regexes
take it very long. Either would fail everyone's requests. Here it ends only a fork of the child.
"""

import json
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import blake2b
from typing import Any

from chitu.children import start_module
from chitu.errors import ChituError
from chitu.protocol.matcher import TOO_COMPLEX
from chitu.text.tokenizer import Tokenizer

# CPU time. Only a try tells what a grammar costs, so each short one first has a quick try.
QUICK_SECONDS, SLOW_SECONDS = 0.1, 2.0
SHORT_CHARACTERS = 2**16
MOST_SLOW = 12  # that wait for the slow lane. More would take the threads of quick ones
REMEMBERED = 1024  # verdicts: agents repeat their schemas


class CheckerBusyError(Exception):
    """It says nothing of the grammar, so it is no ChituError."""


class GrammarChecker:
    """Starts the child at the first need. A quick grammar never waits for the slow lane."""

    def __init__(self, tokenizer: Tokenizer, eos: Sequence[int]) -> None:
        self._tokenizer, self._eos = tokenizer, eos
        self._quick_lane, self._slow_lane = threading.Semaphore(2), threading.Semaphore(1)
        self._slow_queue = threading.Semaphore(MOST_SLOW)
        self._verdicts: dict[bytes, str] = {}  # the most recently used comes last
        self._verdicts_lock, self._child_lock = threading.Lock(), threading.RLock()
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def special_tokens(self) -> dict[str, int]:
        """The added tokens that no text in a grammar can match."""
        special = set(self._ask("special", list(self._tokenizer.added.values()), SLOW_SECONDS))
        return {name: token for name, token in self._tokenizer.added.items() if token in special}

    def as_lark(self, grammar: str) -> tuple[str, str]:
        """Lark for Lark or GBNF, and any fault. The converter's time can be quadratic."""
        for lane, seconds in self._lanes(grammar):
            with self._turn(lane):
                if answer := self._ask("lark", grammar, seconds):
                    return answer[0], answer[1]
        return "", TOO_COMPLEX

    def fault(self, grammar: str) -> str:
        """What is wrong with it, if anything."""
        key = blake2b(grammar.encode()).digest()
        if (verdict := self._recall(key)) is not None:
            return verdict
        for lane, seconds in self._lanes(grammar):
            with self._turn(lane):
                if (verdict := self._recall(key)) is None:  # or one ahead of it was the same
                    verdict = self._ask("fault", grammar, seconds)
                if verdict is None and lane is self._slow_lane:
                    verdict = TOO_COMPLEX
                if verdict is not None:
                    self._remember(key, verdict)
                    break
        assert verdict is not None
        return verdict

    def close(self) -> None:
        with self._child_lock:
            if self._child:
                (process, line), self._child = self._child, None
                line.close()
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # its forks too
                process.wait()

    def _lanes(self, grammar: str) -> list[tuple[threading.Semaphore, float]]:
        quick, slow = (self._quick_lane, QUICK_SECONDS), (self._slow_lane, SLOW_SECONDS)
        return [quick, slow] if len(grammar) <= SHORT_CHARACTERS else [slow]

    @contextmanager
    def _turn(self, lane: threading.Semaphore) -> Iterator[None]:
        with ExitStack() as stack:
            if lane is self._slow_lane:
                if not self._slow_queue.acquire(blocking=False):
                    raise CheckerBusyError
                stack.callback(self._slow_queue.release)
            with lane:
                yield

    def _recall(self, key: bytes) -> str | None:
        with self._verdicts_lock:
            if (verdict := self._verdicts.pop(key, None)) is not None:
                self._verdicts[key] = verdict
            return verdict

    def _remember(self, key: bytes, verdict: str) -> None:
        with self._verdicts_lock:
            self._verdicts[key] = verdict
            if len(self._verdicts) > REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]

    def _ask(self, job: str, argument: object, seconds: float) -> Any:
        """None if it took more than it may."""
        with self._child_lock:
            if self._child is None or self._child[0].poll() is not None:
                self._start()
            line = self._call()
        return _exchange(line, [job, argument, seconds])

    def _start(self) -> None:
        self.close()
        source = self._tokenizer.to_json()
        if source is None or not self._eos:
            raise ChituError("Grammars need a model with a tokenizer.json and an EOS token.")
        ours, theirs = socket.socketpair()
        with theirs:  # in a group of its own, as a terminal's Ctrl-C is for the parent
            process = start_module("chitu.text.grammar_child", stdin=theirs, process_group=0)
        self._child = process, ours
        if (fault := _exchange(self._call(), [source, self._eos])) != "":
            self.close()
            raise ChituError(f"Grammars don't work with this model's tokenizer: {fault}")

    def _call(self) -> socket.socket:
        """A line to the child for one question."""
        assert self._child
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._child[1], [b"?"], [theirs.fileno()])
        return ours


def _exchange(line: socket.socket, question: object) -> Any:
    """None if the other end died."""
    with line, line.makefile("rb") as stream, suppress(ConnectionError):
        line.sendall(json.dumps(question).encode() + b"\n")
        if (answer := stream.readline()).endswith(b"\n"):
            return json.loads(answer)
    return None
