"""The process that tries grammars for a `GrammarChecker`. It imports little, to start quickly.

Its standard input is a socket, on which each query arrives as a socket of its own. The first query
brings the tokenizer. A fork answers each later one, so a grammar that crashes it costs no restart.
It exits when its standard input closes.
"""

import json
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from chitu.protocol.matcher import (
    STEP_SECONDS,
    TOO_COMPLEX,
    compile_matcher,
    matcher_error,
    time_masks,
)
from chitu.utils.machine import data_bytes

_STACK_BYTES = 2**20  # well below what the engine has
_MEMORY_BYTES = 128 * 2**20  # for one grammar


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so forks need no reaping
    threading.stack_size(_STACK_BYTES)
    clients = _clients(socket.socket(fileno=0))
    with next(clients) as client:
        source, eos = _read(client)
        try:
            tokenizer = LLTokenizer(source, eos_token=eos)
        except ValueError as error:
            return _write(client, str(error))
        _write(client, "")
    jobs: dict[str, Callable[[Any], object]] = {
        "special": lambda tokens: list(filter(tokenizer.is_special_token, tokens)),
        "error": partial(_error, tokenizer),
        "lark": _as_lark,
    }
    for client in clients:
        with client:
            if not os.fork():
                _answer_and_exit(client, jobs)
    return None


def _clients(parent: socket.socket) -> Iterator[socket.socket]:
    while descriptors := socket.recv_fds(parent, 1, 1)[1]:
        yield socket.socket(fileno=descriptors[0])


def _answer_and_exit(client: socket.socket, jobs: dict[str, Callable[[Any], object]]) -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash here is a user's mistake
        job, argument, seconds = _read(client)
        _limit_memory()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal kills
        thread = threading.Thread(target=lambda: _write(client, jobs[job](argument)))
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _limit_memory() -> None:
    with suppress(OSError, ValueError):  # there is no /proc, or the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes() + _MEMORY_BYTES,) * 2)


def _error(tokenizer: LLTokenizer, grammar: str) -> str:
    matcher = compile_matcher(tokenizer, grammar)
    return TOO_COMPLEX if time_masks(matcher) > STEP_SECONDS else matcher_error(matcher)


def _as_lark(grammar: str) -> tuple[str, str] | None:
    """The grammar and an error, one of them empty."""
    try:
        return any_to_lark(grammar), ""
    except (MemoryError, RecursionError):
        return None
    except Exception as error:  # the converter has no narrower type
        return "", f"it is neither Lark nor GBNF: {str(error)[:500]}"


def _read(client: socket.socket) -> Any:
    with client.makefile("rb") as stream:
        return json.loads(stream.readline())


def _write(client: socket.socket, answer: object) -> None:
    client.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main()
