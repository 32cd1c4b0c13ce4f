"""The serving benchmark's command line."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

import msgspec

from chitu.errors import ChituError
from chitu.utils.paths import expand_home
from harness.workload import Workload

KEY_VARIABLE = "BENCHMARK_API_KEY"
FOR_RESULTS = ("json", "plot", "load")
SENT_OR_SAVED = ("url", "name", "model", "api_key", "dataset")


def parse_options(argv: list[str], description: str) -> Namespace:
    """Each option of the servers' then has a value for every URL."""
    parser = _parser(description)
    options = parser.parse_args(argv)
    if not (options.url or options.load):
        parser.error("name a server with --url, or saved results with --load")
    for name, value in vars(options).items():
        if not options.url and name not in FOR_RESULTS and value != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} needs a --url: saved results don't change")
    for name in SENT_OR_SAVED:
        try:
            msgspec.json.encode(getattr(options, name))
        except UnicodeEncodeError:
            parser.error(f"--{name.replace('_', '-')} is not UTF-8")
    if options.dataset == "":
        parser.error("--dataset needs a file")
    if options.dataset and options.shortest != 1:
        parser.error("--shortest is for random lengths, and a --dataset has its own")
    if options.shortest > 1:
        parser.error("--shortest is a share, as in 0.8")
    if options.requests and not options.rate and options.requests < max(options.concurrency):
        parser.error(f"{options.requests} --requests can't run {max(options.concurrency)} at once")
    for name in ("name", "model", "devices", "api_key"):
        given = getattr(options, name)
        if len(given) not in (1, len(options.url)):
            parser.error(f"--{name.replace('_', '-')} takes one value, or one for each --url")
        setattr(options, name, given * len(options.url) if len(given) == 1 else given)
    return options


def workload_of(options: Namespace) -> Workload:
    usual = 1024 if options.dataset else 128
    lengths = {"input_len": options.input_len or usual, "output_len": options.output_len or usual}
    return msgspec.convert(vars(options) | lengths, Workload)


def _parser(description: str) -> ArgumentParser:
    parser = ArgumentParser(prog="benchmark_serving.py", description=description)

    add = parser.add_argument_group("servers", "One value for all, or one each.").add_argument
    add("--url", nargs="+", default=[], help="as in http://127.0.0.1:21002")
    add("--name", nargs="+", default=[None], help="in the results (default: the URL)")
    add("--model", nargs="+", default=[None], help="(default: the first in /v1/models)")
    add("--devices", nargs="+", type=count, default=[1], help="that it runs on (default: 1)")
    key = [os.environ.get(KEY_VARIABLE)]
    add("--api-key", nargs="+", default=key, metavar="KEY", help=f"(default: ${KEY_VARIABLE})")

    group = parser.add_argument_group("load")
    add = group.add_mutually_exclusive_group().add_argument
    add("--concurrency", nargs="+", type=count, default=[1], metavar="N", help="(default: 1)")
    add("--rate", nargs="+", type=positive, metavar="R", help="Poisson arrivals a second")
    add = group.add_argument
    add("--requests", type=count, help="at each load (default: 10 a user, or 30 s of arrivals)")
    add("--warmups", type=whole, help="untimed, before each load (default: 1 a user, or 1)")
    add("--timeout", type=positive, default=600, help="seconds for a request (default: 600)")

    add = parser.add_argument_group("requests").add_argument
    add("--api", choices=["completions", "chat"], default="completions")
    add("--dataset", metavar="FILE", help="in ShareGPT's format (default: random words)")
    add("--input-len", type=count, help="tokens at most (default: 128, or 1024 with a file)")
    add("--output-len", type=count, help="the same for a reply")
    add("--shortest", type=positive, default=1.0, help="random lengths start at this share")
    add("--stop-with-eos", action="store_true", help="do not send ignore_eos")
    add("--extra-body", type=fields, default={}, metavar="JSON", help="fields for each request")
    add("--seed", type=int, default=0, help="of prompts, lengths and arrivals")

    add = parser.add_argument_group("results").add_argument
    add("--json", type=path, metavar="FILE", help="save them")
    add("--plot", type=path, metavar="FILE", help="draw them, as .png or .svg")
    add("--load", nargs="+", type=path, default=[], metavar="FILE", help="add saved ones")
    return parser


def whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"{text} is not a whole number from {least} up")
    return int(text)


def count(text: str) -> int:
    return whole(text, 1)


def positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) < inf:
            return value
    raise ArgumentTypeError(f"{text} is not a finite number above 0")


def fields(text: str) -> dict[str, Any]:
    with suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(text, type=dict[str, Any])
    raise ArgumentTypeError("it takes a JSON object, as in '{\"temperature\": 0.7}'")


def path(text: str) -> Path:
    try:
        return expand_home(text)
    except ChituError as error:
        raise ArgumentTypeError(str(error)) from None
