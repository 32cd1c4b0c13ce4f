"""The figures of a serving benchmark, and their file."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, quantiles
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from chitu.checkpoint.hf import read_json
from chitu.errors import ChituError
from harness.timing import Timing
from harness.workload import Workload

VERSION = 1


class Spread(Struct):
    """In milliseconds."""

    mean: Annotated[float, Meta(ge=0)]
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self | None:
        if not (values := [1000 * each for each in seconds]):
            return None
        cuts = quantiles(values, n=100, method="inclusive") if values[1:] else values * 99
        return cls(fmean(values), cuts[49], cuts[89], cuts[98], max(values))


class Point(Struct, kw_only=True):
    """One load on one server. A failed request adds to the time, and to no other figure."""

    concurrency: int | None
    rate: float | None  # requests a second, as asked
    seconds: float
    completed: int
    failed: int
    errors: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_tokens_per_s: float
    total_tokens_per_s: float
    tokens_per_s_per_user: float | None
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    between_tokens_ms: Spread | None
    latency_ms: Spread | None

    def __post_init__(self) -> None:
        if not (self.concurrency or self.rate):
            raise ValueError("a load needs a concurrency or a rate")

    @property
    def load(self) -> str:
        return f"{self.concurrency} at once" if self.concurrency else f"{self.rate:g}/s"


class Series(Struct, kw_only=True):
    name: str
    url: str
    model: str
    devices: Annotated[int, Meta(ge=1)]
    workload: Workload
    points: list[Point]


def summarise(
    outcomes: Sequence[Timing | str], seconds: float, concurrency: int | None, rate: float | None
) -> Point:
    timings = [each for each in outcomes if isinstance(each, Timing)]
    errors = Counter(each for each in outcomes if isinstance(each, str))
    inputs = sum(each.prompt_tokens for each in timings)
    outputs = sum(each.output_tokens for each in timings)
    tpot = Spread.of([each.tpot for each in timings if each.tpot is not None])
    return Point(
        concurrency=concurrency,
        rate=rate,
        seconds=seconds,
        completed=len(timings),
        failed=errors.total(),
        errors=dict(errors.most_common()),
        prompt_tokens=inputs,
        cached_tokens=sum(each.cached_tokens for each in timings),
        output_tokens=outputs,
        output_tokens_per_s=outputs / seconds,
        total_tokens_per_s=(inputs + outputs) / seconds,
        tokens_per_s_per_user=1000 / tpot.mean if tpot else None,
        ttft_ms=Spread.of([each.arrivals[0] for each in timings]),
        tpot_ms=tpot,
        between_tokens_ms=Spread.of([gap for each in timings for gap in each.gaps]),
        latency_ms=Spread.of([each.latency for each in timings]),
    )


def save(servers: list[Series], path: Path) -> None:
    content = msgspec.json.format(msgspec.json.encode({"version": VERSION, "servers": servers}))
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content + b"\n")
        partial.replace(path)
    except OSError as error:
        raise ChituError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path) -> list[Series]:
    content = read_json(path)
    if (version := content.get("version")) != VERSION:
        raise ChituError(f"{path} has format version {version}, and this chitu reads {VERSION}")
    try:
        return msgspec.convert(content.get("servers"), list[Series])
    except msgspec.ValidationError as error:
        raise ChituError(f"{path} is not a benchmark's results: {error}") from None
