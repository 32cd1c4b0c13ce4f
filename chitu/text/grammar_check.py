"""Has each new grammar tried in a child process, before the engine is trusted with it.

llguidance recurses without limit on a long chain of rules or references, and some short regexes
take it very long. Either would fail everyone's requests. Here it ends only a fork of the child."""

import json
import os
import resource
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from chitu.errors import ChituError
from chitu.protocol.matcher import STEP_SECONDS, TOO_COMPLEX, compile_matcher, fault_of, try_out
from chitu.text.tokenizer import Tokenizer
from chitu.utils.processes import start_module

# MERGED chitu.text.grammar_check
# Has each new grammar tried in a child process, before the engine is trusted with it.
#
# llguidance recurses without limit on a long chain of rules or references, and some short regexes
# take it very long. Either would fail everyone's requests. Here it ends only a fork of the child.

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
            process = start_module("chitu.text.grammar_check", stdin=theirs, process_group=0)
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


# MERGED chitu.text.grammar_child
# The process that tries grammars for a GrammarChecker. It exits when its standard input closes.
#
# That input is a socket, on which each question arrives as a socket of its own. The first has the
# tokenizer. A fork answers each later one, so a grammar that ends it costs the others no new start.

STACK_BYTES = 2**20  # well below what the engine has
MEMORY_BYTES = 128 * 2**20  # for one grammar


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so forks need no reaping
    threading.stack_size(STACK_BYTES)
    askers = _askers(socket.socket(fileno=0))
    with next(askers) as asker:
        source, eos = _read(asker)
        try:
            tokenizer = LLTokenizer(source, eos_token=eos)
        except ValueError as error:
            return _write(asker, str(error))
        _write(asker, "")
    jobs: dict[str, Callable[[Any], object]] = {
        "special": lambda tokens: list(filter(tokenizer.is_special_token, tokens)),
        "fault": partial(_fault, tokenizer),
        "lark": _as_lark,
    }
    for asker in askers:
        with asker:
            if not os.fork():
                _answer_and_exit(asker, jobs)
    return None


def _askers(parent: socket.socket) -> Iterator[socket.socket]:
    while descriptors := socket.recv_fds(parent, 1, 1)[1]:
        yield socket.socket(fileno=descriptors[0])


def _answer_and_exit(asker: socket.socket, jobs: dict[str, Callable[[Any], object]]) -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash here is a user's mistake
        job, argument, seconds = _read(asker)
        _limit_memory()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal kills
        thread = threading.Thread(target=lambda: _write(asker, jobs[job](argument)))
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _limit_memory() -> None:
    with suppress(OSError, ValueError):  # there is no /proc, or the limit is lower already
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY_BYTES,) * 2)


def _fault(tokenizer: LLTokenizer, grammar: str) -> str:
    matcher = compile_matcher(tokenizer, grammar)
    return TOO_COMPLEX if try_out(matcher) > STEP_SECONDS else fault_of(matcher)


def _as_lark(grammar: str) -> tuple[str, str] | None:
    """The grammar and a fault, one of them empty."""
    try:
        return any_to_lark(grammar), ""
    except (MemoryError, RecursionError):
        return None
    except Exception as error:  # the converter has no narrower type
        return "", f"it is neither Lark nor GBNF: {str(error)[:500]}"


def _read(asker: socket.socket) -> Any:
    with asker.makefile("rb") as stream:
        return json.loads(stream.readline())


def _write(asker: socket.socket, answer: object) -> None:
    asker.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main()
