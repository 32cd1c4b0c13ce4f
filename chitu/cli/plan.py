"""Plan a model's memory without its weights: `chitu plan MODEL`, or `python -m chitu.plan`.

--memory SIZE  of one device, as in 80GiB; by default, a rank's share of this machine
--json         print JSON instead of tables
"""

import argparse
import re
from dataclasses import replace

import msgspec

from chitu.compat.command_line import parse_command_line
from chitu.config.layout import Layout
from chitu.errors import ChituError
from chitu.utils.machine import memory_budget
from chitu.utils.processes import setup_logging


def plan(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("chitu plan", add_help=False, allow_abbrev=False)
    parser.add_argument("--memory")
    parser.add_argument("--json", action="store_true")
    options, rest = parser.parse_known_args(argv)
    config = parse_command_line(rest, "chitu plan", __doc__)
    if config.infer.cpu_experts and config.infer.device == "auto":
        config = replace(config, infer=replace(config.infer, device="cuda"))
    if config.infer.device == "cuda" and not options.memory:
        raise ChituError("a plan for GPUs needs the memory of one, as in --memory 80GiB")
    if not options.memory:  # it is for this machine's CPU, which compresses weights
        config = replace(config, infer=replace(config.infer, device="cpu"))
    local_ranks = Layout.of(config.infer).world // config.infer.num_nodes
    memory = (
        _parse_size(options.memory) if options.memory else memory_budget().amount // local_ranks
    )
    setup_logging("plan", config.serve.log_level)
    from chitu.engine.plan import estimate_memory, show
    from chitu.utils.machine import no_collections

    with no_collections():
        result = estimate_memory(config, memory)
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        show(result)


def _parse_size(size: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", size, re.IGNORECASE)):
        raise ChituError(f"--memory {size} is not a size such as 80GiB or 141GB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (2 + "MGT".index(prefix.upper())))
