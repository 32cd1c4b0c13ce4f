"""Draws tokens by the reference's exponential race, with the same noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu

BLOCK = 2048


def race(
    card: Gpu, logits: Tensor, tops: Tensor, keys: Tensor, temperatures: Tensor, min_ps: Tensor
) -> Tensor:
    """`tops` has each row's greatest logit. A token that is ruled out has -inf."""
    rows, vocabulary = logits.shape
    block = min(triton.next_power_of_2(vocabulary), BLOCK)
    heats = (rows, triton.cdiv(vocabulary, block))
    leads, winners = card.empty(heats, torch.float32), card.empty(heats, torch.int32)
    draws = (tops, keys.contiguous(), temperatures, min_ps)
    arguments = (logits, logits.stride(0), *draws, leads, winners, rows)
    grid, sizes = (triton.cdiv(rows, BLOCK // block), heats[1]), {"ROWS": BLOCK // block}
    card.launch(_race, grid, *arguments, VOCABULARY=vocabulary, BLOCK=block, **sizes)
    return winners.gather(1, leads.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _arrival(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An exponential variate, from output number `token` of the SplitMix64 generator."""
    z = key + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    u = tl.minimum((((z ^ (z >> 31)) >> 12).to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    return tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))


@triton.jit(do_not_specialize=["rows"])
def _race(
    logits: tl.tensor,
    logits_row: tl.tensor,
    tops: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    leads: tl.tensor,
    winners: tl.tensor,
    rows: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program runs one heat of a few rows. Spare rows repeat the last."""
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    token = (first + tl.arange(0, BLOCK))[None, :]
    at = logits + row[:, None] * logits_row + token
    gaps = tl.load(at, mask=token < VOCABULARY, other=float("-inf")) - tl.load(tops + row)[:, None]
    temperature = tl.load(temperatures + row)[:, None]
    weights = tl.where(gaps == 0, 1.0, tl.exp(gaps / tl.maximum(temperature, 1e-30)))
    weights = tl.where(weights >= tl.load(min_ps + row)[:, None], weights, 0.0)
    key = tl.load(keys + row).to(tl.uint64, bitcast=True)[:, None]
    speeds = tl.where(temperature == 0, gaps, weights / _arrival(key, token))
    heat = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(leads + heat, tl.max(speeds, 1))
    tl.store(winners + heat, first + tl.argmax(speeds, 1))
