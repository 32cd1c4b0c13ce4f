"""The throughput of users on several LoRA adapters, as a share of that on the model alone.

For example: SmolLM2-360M-Instruct
"""

import argparse
import json
import random
import sys
import time
from dataclasses import replace
from itertools import count, cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from chitu.checkpoint import architecture_at_hand
from chitu.checkpoint.adapter import CONFIG, WEIGHTS, open_adapter
from chitu.compat.command_line import parse_command_line
from chitu.config.layout import Layout, RankInfo
from chitu.engine.core import Engine
from chitu.engine.memory import imagine_stages
from chitu.engine.startup import start_engine
from chitu.errors import ChituError
from chitu.protocol.messages import Adapter, Request, Sampling, Vocabulary
from chitu.utils.processes import run_command
from chitu.weights.lora import adaptable
from chitu.weights.parameters import MatrixParameter

PROMPT, OUTPUT = 64, 64  # tokens of each request


def random_adapter(folder: Path, matrices: list[MatrixParameter], rank: int) -> Adapter:
    """It adapts every projection."""
    tensors = {}
    for shard in (shard for matrix in matrices for shard in matrix.shards):
        module, (outputs, inputs) = shard.name.removesuffix(".weight"), shard.shape
        tensors[f"{module}.lora_A.weight"] = 0.01 * torch.randn(rank, inputs)
        tensors[f"{module}.lora_B.weight"] = 0.01 * torch.randn(outputs, rank)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return open_adapter(str(folder)).adapter


def seconds(engine: Engine, ids: list[int], adapters: list[Adapter | None], tokens: int) -> float:
    began = time.perf_counter()
    for number, adapter in zip(ids, cycle(adapters)):
        request = Request(
            id=number,
            prompt=random.Random(number).choices(range(256), k=PROMPT),
            max_tokens=tokens,
            sampling=Sampling(temperature=0),
            adapter=adapter,
        )
        engine.scheduler.add(request, 0)
    while not engine.scheduler.idle:
        if errors := [output.error for output in engine.step() if output.error]:
            raise ChituError(errors[0])
    return time.perf_counter() - began


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    for name, default in {"users": 16, "adapters": 4, "rank": 16, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, rest = parser.parse_known_args(argv)
    config = parse_command_line(rest, "benchmark_lora.py", __doc__)
    if min(vars(options).values()) < 1 or Layout.of(config.infer).world > 1:
        raise ChituError("this takes one rank, and options of at least 1")
    infer = replace(
        config.infer,
        max_reqs=options.users,
        max_seq_len=PROMPT + OUTPUT,
        mtp_size=1,
        prefix_cache=False,
        max_loras=options.adapters,
        max_lora_rank=options.rank,
    )
    config, numbers = replace(config, infer=infer), count()
    [unloaded] = imagine_stages(config, architecture_at_hand(config))
    matrices = adaptable(unloaded.model.parameters, None)
    engine, _ = start_engine(config, lambda: None, lambda: Vocabulary(1 << 30), RankInfo(0, 1))

    def run(adapters: list[Adapter | None], tokens: int) -> float:
        return seconds(engine, [next(numbers) for _ in range(options.users)], adapters, tokens)

    with TemporaryDirectory() as root:
        folders = (Path(root, str(number)) for number in range(options.adapters))
        adapters: list[Adapter | None] = [
            random_adapter(f, matrices, options.rank) for f in folders
        ]
        run(adapters, 1)  # loads them
        rounds = [(run([None], OUTPUT), run(adapters, OUTPUT)) for _ in range(options.rounds)]
    plain, adapted = (options.users * OUTPUT / median(each) for each in zip(*rounds, strict=True))
    share = median(without / with_adapters for without, with_adapters in rounds)
    print(f"{plain:.1f} output tokens/s, and {adapted:.1f} with adapters: {share:.0%}")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
