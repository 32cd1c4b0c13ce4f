"""Measures the engine on the batches of the `benchmark` group, with no HTTP server."""

import logging
import random
import sys
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice
from statistics import fmean, median
from typing import NamedTuple

import uvloop
from rich.console import Console
from rich.table import Column, Table

from chitu.compat.command_line import parse_command_line
from chitu.config.schema import BenchmarkConfig, Config, settings
from chitu.errors import ChituError
from chitu.frontend.backend import EngineClient
from chitu.frontend.client import Client
from chitu.frontend.process import EngineProcess
from chitu.frontend.request import SamplingParams, checked_params
from chitu.protocol.messages import ANONYMOUS
from chitu.text.tokenizer import Tokenizer
from chitu.utils.processes import run_command, setup_logging
from harness.settings import drafts_only_if_named
from harness.sharegpt import Dialogue, read_dialogues

log = logging.getLogger("chitu.benchmark")

WARM_UP_TOKENS = 4
RATES = ("prefill\ntokens/s", "decode\ntokens/s", "output\ntokens/s")
HEADINGS = ("requests", "output\ntokens", *RATES, "TTFT\nms", "TPOT\nms")
# What the client reads of the server's settings.
SERVE_KEYS_IN_USE = (
    "log_level",
    "log_requests",
    "served_model_name",
    "stream_interval",
    "tokenizer_workers",
)

Arrivals = list[tuple[float, int]]  # a request's: seconds since the batch was sent, and tokens


class Figures(NamedTuple):
    """None is for what a batch is too short to show."""

    output_tokens: int
    prefill_rate: float
    decode_rate: float | None
    output_rate: float
    ttft_ms: float
    tpot_ms: float | None


def figures(batch: list[Arrivals], prompt_tokens: int) -> Figures:
    """Prefill lasts until every request has a token, and decoding from then on."""
    read, done = (max(each[index][0] for each in batch) for index in (0, -1))
    decoded = sum(count for each in batch for at, count in each if at > read)
    made = sum(count for each in batch for _, count in each)
    paces = [(e[-1][0] - e[0][0]) / sum(count for _, count in e[1:]) for e in batch if e[1:]]
    return Figures(
        output_tokens=made,
        prefill_rate=prompt_tokens / read,
        decode_rate=decoded / (done - read) if decoded else None,
        output_rate=made / done,
        ttft_ms=1000 * fmean(each[0][0] for each in batch),
        tpot_ms=1000 * fmean(paces) if paces else None,
    )


def random_prompts(client: Client, count: int, length: int, seed: int) -> list[list[int]]:
    size, rng = min(client.tokenizer.size, client.ready.vocab_size), random.Random(seed)
    plain = [token for token in range(size) if token not in client.tokenizer.special]
    return [rng.choices(plain, k=length) for _ in range(count)]


def dialogue_prompts(
    dialogues: list[Dialogue], tokenizer: Tokenizer, count: int, length: int
) -> list[list[int]]:
    texts = ("\n\n".join(dialogue.turns) for dialogue in dialogues)
    wholes = (tokenizer.encode(text, add_special_tokens=True) for text in texts)
    prompts = list(islice((whole[:length] for whole in wholes if len(whole) >= length), count))
    if len(prompts) < count:
        raise ChituError(
            f"a batch needs {count} conversations of benchmark.input_len={length} tokens, and "
            f"{len(prompts)} of the file's {len(dialogues)} have that many"
        )
    return prompts


async def run_batch(
    client: Client, prompts: list[list[int]], params: SamplingParams
) -> tuple[Figures, list[str]]:
    client.engine.flush(ANONYMOUS)
    params = checked_params(params)
    generation = await client.admit([(prompt, params) for prompt in prompts])
    batch: list[Arrivals] = [[] for _ in prompts]
    texts, evictions = [""] * len(prompts), client.engine.load.preemptions
    began = time.perf_counter()
    with generation:
        async for events in generation.steps():
            now = time.perf_counter() - began
            for event in events:
                batch[event.index].append((now, len(event.token_ids)))
                texts[event.index] += event.text
    if evictions := client.engine.load.preemptions - evictions:
        log.warning("the cache is too small for this batch: %d preemptions", evictions)
    # Prompts of one batch may begin alike, and what they share is not computed again.
    usage = generation.usage
    return figures(batch, usage.prompt_tokens - usage.cached_tokens), texts


async def measure(client: Client, work: BenchmarkConfig, prompts: list[list[int]]) -> list[str]:
    """A row of the table."""

    def params(tokens: int) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=not work.stop_with_eos)

    await run_batch(client, prompts, params(min(work.output_len, WARM_UP_TOKENS)))
    runs = []
    for number in range(1, work.iters + 1):
        run, texts = await run_batch(client, prompts, params(work.output_len))
        runs.append(run)
        log.info("batch of %d, run %d: %.1f output tokens/s", len(prompts), number, run.output_rate)
        if work.debug_print:
            print(*(f"request {index}: {text!r}" for index, text in enumerate(texts)), sep="\n")
    made, *rest = zip(*runs, strict=True)
    medians = ["-" if None in column else f"{median(column):.1f}" for column in rest]
    return [str(len(prompts)), f"{median(made):.0f}", *medians]


async def benchmark(config: Config, process: EngineProcess, dialogues: list[Dialogue]) -> None:
    work, most = config.benchmark, max(config.benchmark.num_reqs_list)
    engine = EngineClient(process, config.infer)
    rest = replace(config, benchmark=BenchmarkConfig())  # or the client warns that it goes unread
    with closing(engine), closing(await Client.connect(rest, engine)) as client:
        check_length(work, client.ready.max_seq_len, "this model and its cache allow")
        if dialogues:
            prompts = dialogue_prompts(dialogues, client.tokenizer, most, work.input_len)
        else:
            prompts = random_prompts(client, most, work.input_len, config.infer.fixed_seed)
        table = Table(*(Column(heading, justify="right") for heading in HEADINGS), box=None)
        for size in work.num_reqs_list:
            table.add_row(*await measure(client, work, prompts[:size]))
    print(
        f"{client.model} on {client.ready.device} ({client.ready.isa}), {work.dataset} prompts of "
        f"{work.input_len} tokens, medians of {work.iters}"
    )
    Console().print(table)


def check_length(work: BenchmarkConfig, limit: int, whose: str) -> None:
    if (length := work.input_len + work.output_len) > limit:
        raise ChituError(
            f"benchmark.input_len and benchmark.output_len add up to {length}, and {whose} {limit}"
        )


def warn_of_server_settings(config: Config) -> None:
    """By name alone, since some hold secrets."""
    defaults = settings(Config())
    for key, (_, value) in settings(config).items():
        for_servers = key.startswith(("serve.", "metrics.prometheus_"))
        if (
            for_servers
            and key.removeprefix("serve.") not in SERVE_KEYS_IN_USE
            and value != defaults[key].value
        ):
            log.warning("%s has no effect here: this benchmark starts no server", key)


def main(argv: list[str]) -> None:
    config = drafts_only_if_named(parse_command_line(argv, "benchmark_offline.sh", __doc__))
    work = config.benchmark
    if config.infer.max_seq_len != "auto":
        check_length(work, config.infer.max_seq_len, "infer.max_seq_len is")
    if (most := max(work.num_reqs_list)) > config.infer.total_slots:
        raise ChituError(f"a batch of {most} would not run at once: add infer.max_reqs={most}")
    seed = config.infer.fixed_seed
    dialogues = read_dialogues(work.dataset_path, seed) if work.dataset_path else []
    setup_logging("benchmark", config.serve.log_level)
    if config.dp_config.enabled:
        raise ChituError("this measures one engine; for a cluster, use benchmark_serving.py")
    warn_of_server_settings(config)
    with closing(EngineProcess(config)) as process:
        uvloop.run(benchmark(config, process, dialogues))


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
