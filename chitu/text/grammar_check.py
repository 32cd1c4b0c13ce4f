"""The front's side of the process that tries grammars."""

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

from chitu.errors import ChituError
from chitu.protocol.matcher import TOO_COMPLEX
from chitu.text.tokenizer import Tokenizer
from chitu.utils.processes import start_module

# CPU time. A grammar's cost is known only by trying it, so a short one gets a quick try first.
QUICK_SECONDS, SLOW_SECONDS = 0.1, 2.0
_SHORT_CHARACTERS = 2**16
MOST_SLOW = 12  # grammars waiting for a slow try: more would use up the threads of quick ones
_CACHED_RESULTS = 1024  # agents repeat their schemas


class CheckerBusyError(Exception):
    """Too many slow grammars are waiting. Not a ChituError, as this one may well be valid."""


class GrammarChecker:
    """Has each new grammar tried in a `grammar_worker` process, which starts at first use.

    llguidance recurses without limit on a long chain of rules or references, and some short regexes
    take it very long. In the engine, either would fail every request. A quick grammar never waits
    for a slow one.
    """

    def __init__(self, tokenizer: Tokenizer, eos: Sequence[int]) -> None:
        self._tokenizer, self._eos = tokenizer, eos
        self._quick_slots, self._slow_slots = threading.Semaphore(2), threading.Semaphore(1)
        self._slow_queue = threading.Semaphore(MOST_SLOW)
        self._results: dict[bytes, str] = {}  # the most recently used comes last
        self._results_lock, self._child_lock = threading.Lock(), threading.RLock()
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def special_tokens(self) -> dict[str, int]:
        """The added tokens that no text in a grammar can match."""
        special = set(self._query("special", list(self._tokenizer.added.values()), SLOW_SECONDS))
        return {name: token for name, token in self._tokenizer.added.items() if token in special}

    def as_lark(self, grammar: str) -> tuple[str, str]:
        """Converts Lark or GBNF to Lark, which can take quadratic time. Also returns any error."""
        for slots, seconds in self._attempts(grammar):
            with self._acquire(slots):
                if answer := self._query("lark", grammar, seconds):
                    return answer[0], answer[1]
        return "", TOO_COMPLEX

    def error(self, grammar: str) -> str:
        """What is wrong with the grammar, or an empty string."""
        key = blake2b(grammar.encode()).digest()
        if (result := self._cached(key)) is not None:
            return result
        for slots, seconds in self._attempts(grammar):
            with self._acquire(slots):
                if (result := self._cached(key)) is None:  # or one ahead of it was the same
                    result = self._query("error", grammar, seconds)
                if result is None and slots is self._slow_slots:
                    result = TOO_COMPLEX
                if result is not None:
                    self._cache(key, result)
                    break
        assert result is not None
        return result

    def close(self) -> None:
        with self._child_lock:
            if self._child:
                (process, connection), self._child = self._child, None
                connection.close()
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # its forks too
                process.wait()

    def _attempts(self, grammar: str) -> list[tuple[threading.Semaphore, float]]:
        quick, slow = (self._quick_slots, QUICK_SECONDS), (self._slow_slots, SLOW_SECONDS)
        return [quick, slow] if len(grammar) <= _SHORT_CHARACTERS else [slow]

    @contextmanager
    def _acquire(self, slots: threading.Semaphore) -> Iterator[None]:
        with ExitStack() as stack:
            if slots is self._slow_slots:
                if not self._slow_queue.acquire(blocking=False):
                    raise CheckerBusyError
                stack.callback(self._slow_queue.release)
            with slots:
                yield

    def _cached(self, key: bytes) -> str | None:
        with self._results_lock:
            if (result := self._results.pop(key, None)) is not None:
                self._results[key] = result
            return result

    def _cache(self, key: bytes, result: str) -> None:
        with self._results_lock:
            self._results[key] = result
            if len(self._results) > _CACHED_RESULTS:
                del self._results[next(iter(self._results))]

    def _query(self, job: str, argument: object, seconds: float) -> Any:
        """The worker's answer, or None if the job ran out of time or memory."""
        with self._child_lock:
            if self._child is None or self._child[0].poll() is not None:
                self._start()
            connection = self._connect()
        return _exchange(connection, [job, argument, seconds])

    def _start(self) -> None:
        self.close()
        source = self._tokenizer.to_json()
        if source is None or not self._eos:
            raise ChituError("Grammars need a model with a tokenizer.json and an EOS token.")
        ours, theirs = socket.socketpair()
        with theirs:  # in a group of its own, as a terminal's Ctrl-C is for the parent
            process = start_module("chitu.text.grammar_worker", stdin=theirs, process_group=0)
        self._child = process, ours
        if (error := _exchange(self._connect(), [source, self._eos])) != "":
            self.close()
            raise ChituError(f"Grammars don't work with this model's tokenizer: {error}")

    def _connect(self) -> socket.socket:
        """A connection to the worker for one query."""
        assert self._child
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._child[1], [b"?"], [theirs.fileno()])
        return ours


def _exchange(connection: socket.socket, query: object) -> Any:
    """None if the other end died."""
    with connection, connection.makefile("rb") as stream, suppress(ConnectionError):
        connection.sendall(json.dumps(query).encode() + b"\n")
        if (answer := stream.readline()).endswith(b"\n"):
            return json.loads(answer)
    return None
