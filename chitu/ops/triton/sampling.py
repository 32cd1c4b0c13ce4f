"""Sampling on a GPU: top-k and top-p mask the logits, and a Gumbel-max kernel picks among the rest.

It takes argmax(weight / exponential noise), with the same noise as the reference op.
"""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.gpu.device import Gpu

FILTER_ROWS = 64  # rows that are filtered at once, which bounds the memory
BLOCK = 2048  # logits for a program

# Takes logits, their weights (the greatest is 1), and each row's top-k and top-p. Says which
# tokens stay: like the reference's, a filter keeps those that tie with the last one it needs.
TopKTopP = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def sample(
    gpu: Gpu, top_k_top_p: TopKTopP, logits: Tensor, draws: NDArray[np.void], keys: Tensor | None
) -> Tensor:
    tops = logits.amax(1)
    if not draws["temperature"].any():
        return torch.where(tops.isfinite(), logits.argmax(1), -1).int()
    temperatures, min_ps = (gpu.upload(draws[name].copy()) for name in ("temperature", "min_p"))
    filtered = (draws["temperature"] > 0) & ((draws["top_k"] > 0) | (draws["top_p"] < 1))
    if filtered.any():
        logits, everything = logits.clone(), logits.shape[1]
        for part in np.array_split(np.flatnonzero(filtered), -(-filtered.sum() // FILTER_ROWS)):
            rows, top_k = gpu.upload(part), draws["top_k"][part]
            top_k = np.where(top_k > 0, top_k.clip(max=everything), everything).astype(np.int32)
            own, temperature = logits[rows], temperatures[rows, None].clamp(min=1e-30)
            weights = ((own - tops[rows, None]) / temperature).exp().nan_to_num_(1.0)
            kept = top_k_top_p(own, weights, gpu.upload(top_k), gpu.upload(draws["top_p"][part]))
            logits[rows] = own.where(kept, -torch.inf)
    keys = gpu.upload(draws["key"].astype(np.int64)) if keys is None else keys
    return torch.where(
        tops.isfinite(), _gumbel_sample(gpu, logits, tops, keys, temperatures, min_ps), -1
    )


def top_k_top_p_by_sorting(logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ordered, order = logits.sort(1, descending=True)
    least = ordered.gather(1, top_k[:, None].long() - 1)
    # In integers: a GPU adds floats up in no fixed order, and a stage's ranks must all agree.
    mass = (weights.gather(1, order) * (ordered >= least) * 2.0**40).long().cumsum(1)
    total = mass[:, -1:]  # as a double it may round up, and the search would pass the row's end
    enough = (total * top_p[:, None].double()).long().minimum(total)
    return logits >= ordered.gather(1, torch.searchsorted(mass, enough)).maximum(least)


def top_k_top_p_by_flashinfer(
    library: ModuleType, logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    """It sorts nothing. The draw stays ours, so a seed gives the same tokens either way."""
    after_k = library.top_k_renorm_probs(weights, top_k, is_deterministic=True)
    after_p = library.top_p_renorm_probs(after_k, top_p, is_deterministic=True)
    return torch.where(top_p[:, None] < 1, after_p, after_k) > 0  # it defines no top-p of 1


def _gumbel_sample(
    gpu: Gpu, logits: Tensor, tops: Tensor, keys: Tensor, temperatures: Tensor, min_ps: Tensor
) -> Tensor:
    """`tops` has each row's greatest logit. A token that is ruled out has -inf."""
    rows, vocabulary = logits.shape
    block = min(triton.next_power_of_2(vocabulary), BLOCK)
    blocks = (rows, triton.cdiv(vocabulary, block))
    best_scores, best_tokens = gpu.empty(blocks, torch.float32), gpu.empty(blocks, torch.int32)
    draws = (tops, keys.contiguous(), temperatures, min_ps)
    arguments = (logits, logits.stride(0), *draws, best_scores, best_tokens, rows)
    grid, sizes = (triton.cdiv(rows, BLOCK // block), blocks[1]), {"ROWS": BLOCK // block}
    gpu.launch(_gumbel_max, grid, *arguments, VOCABULARY=vocabulary, BLOCK=block, **sizes)
    return best_tokens.gather(1, best_scores.argmax(1, keepdim=True))[:, 0]


@triton.jit
def _exponential(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An exponential variate, from output number `token` of the SplitMix64 generator."""
    z = key + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    u = tl.minimum((((z ^ (z >> 31)) >> 12).to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    return tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))


@triton.jit(do_not_specialize=["rows"])
def _gumbel_max(
    logits: tl.tensor,
    logits_row: tl.tensor,
    tops: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    rows: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program finds the best token in one block of a few rows. Spare rows repeat the last."""
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    token = (first + tl.arange(0, BLOCK))[None, :]
    at = logits + row[:, None] * logits_row + token
    gaps = tl.load(at, mask=token < VOCABULARY, other=float("-inf")) - tl.load(tops + row)[:, None]
    temperature = tl.load(temperatures + row)[:, None]
    weights = tl.where(gaps == 0, 1.0, tl.exp(gaps / tl.maximum(temperature, 1e-30)))
    weights = tl.where(weights >= tl.load(min_ps + row)[:, None], weights, 0.0)
    key = tl.load(keys + row).to(tl.uint64, bitcast=True)[:, None]
    scores = tl.where(temperature == 0, gaps, weights / _exponential(key, token))
    block = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + block, tl.max(scores, 1))
    tl.store(best_tokens + block, first + tl.argmax(scores, 1))
