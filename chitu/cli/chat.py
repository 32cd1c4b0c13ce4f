"""Talk to a model in the terminal: `chitu chat MODEL`, or `chitu chat --url URL`."""

import argparse
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPException

from chitu.compat.command_line import compose_arguments, parse_arguments
from chitu.errors import ChituError

Messages = list[dict[str, str]]
Responder = Callable[[Messages], Generator[str, None, None]]

_DESCRIPTION = "Chat with a model. With `--url URL [--api-key KEY]` alone, with a running server."
_HINT = "Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves."


def chat(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="chitu chat", add_help=False, allow_abbrev=False)
    parser.add_argument("--url")
    parser.add_argument("--api-key")
    options, overrides = parser.parse_known_args(argv)
    if options.url:
        if overrides:
            raise ChituError(f"--url takes the server as it is, so {overrides[0]} can't apply.")
        _chat_loop(partial(_stream_from_server, options.url, options.api_key))
        return
    if options.api_key:
        raise ChituError("--api-key is for the server that --url names.")

    args = parse_arguments(overrides, "chitu chat", _DESCRIPTION)
    if args.translation.values.keys() & {"serve.host", "serve.port"}:
        raise ChituError("To chat with a running server, give --url http://HOST:PORT.")
    config = compose_arguments(args, args.overrides)
    from chitu import LLM, SamplingParams

    with LLM(config) as llm:
        params = SamplingParams(max_tokens=None)
        _chat_loop(partial(llm.stream_chat, sampling_params=params, on_reasoning=_print_reasoning))


def _chat_loop(respond: Responder) -> None:
    """Only replies go to a pipe, so `echo question | chitu chat` can be part of a script."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
        print(_HINT)
    messages: Messages = []
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            messages = []
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _print_reply(respond(asked))}]
            except ChituError as error:
                if not interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)


def _print_reply(pieces: Generator[str, None, None]) -> str:
    reply = ""
    with closing(pieces), suppress(KeyboardInterrupt):
        for piece in pieces:
            reply += piece
            print(piece, end="", flush=True)
    print(flush=True)
    return reply


def _print_reasoning(text: str) -> None:
    """Dimmed, and only on a terminal: it is not part of the reply."""
    if sys.stdout.isatty():
        print(f"\x1b[2m{text}\x1b[0m", end="", flush=True)


def _stream_from_server(
    url: str, key: str | None, messages: Messages
) -> Generator[str, None, None]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    body = json.dumps({"messages": messages, "stream": True}).encode()
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    try:
        request = urllib.request.Request(f"{base}/v1/chat/completions", body, headers)
        with urllib.request.urlopen(request) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise ChituError(chunk["error"]["message"])
                    delta = chunk["choices"][0]["delta"]
                    if reasoning := delta.get("reasoning_content"):
                        _print_reasoning(reasoning)
                    yield delta.get("content") or ""
    except urllib.error.HTTPError as error:
        raise ChituError(f"{base} answered {error.code}: {_error_message(error.read())}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise ChituError(f"Can't talk to {base}: {getattr(error, 'reason', error)}") from None


def _error_message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body[:200].decode(errors="replace")
