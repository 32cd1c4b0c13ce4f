"""Sampling on a GPU, with no sort: a token is argmax(weight / exponential noise).

The noise is the reference op's. Top-k sets a least logit. Top-p is met by rejection: while too much
of the mass lies above the best token, the best of those above it takes its place. That finds the
very token that filtering first would, in about 1 + ln(1 / top-p) passes over the row.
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
from chitu.ops.triton.common import await_inputs, next_power_of_2

BLOCK = 2048  # logits for a program
PASS_BLOCK = 8192  # logits that a pass over a whole row takes at a time

# Takes weights (a row's greatest is 1), and each row's top-k and top-p. Says which tokens stay.
TopKTopP = Callable[[Tensor, Tensor, Tensor], Tensor]


def sample(
    gpu: Gpu,
    library_filter: TopKTopP | None,
    logits: Tensor,
    draws: NDArray[np.void],
    keys: Tensor | None,
) -> Tensor:
    tops, (rows, vocabulary), warm = logits.amax(1), logits.shape, draws["temperature"] > 0
    if not warm.any():
        return torch.where(tops.isfinite(), logits.argmax(1), -1).int()
    top_k = np.where(warm & (draws["top_k"] < vocabulary), draws["top_k"], 0)
    top_p = np.where(warm, draws["top_p"], 1)
    settings = gpu.upload(np.stack([draws["temperature"], draws["min_p"], top_p], 1))
    floors = torch.full_like(tops, -torch.inf)  # the least logit of each row that top-k keeps
    if library_filter and (top_k.any() or top_p.min() < 1):
        weights = ((logits - tops[:, None]) / settings[:, :1].clamp(min=1e-30)).exp()
        counts = gpu.upload(np.where(top_k, top_k, vocabulary).astype(np.int32))
        kept = library_filter(weights.nan_to_num_(1.0), counts, settings[:, 2].contiguous())
        logits = logits.where(kept, -torch.inf)
        settings[:, 2].fill_(1.0)
    elif top_k.any():
        counts = gpu.upload(top_k.astype(np.int64))
        best = logits.topk(int(top_k.max())).values.gather(1, (counts[:, None] - 1).clamp(min=0))
        floors = best[:, 0].where(counts > 0, floors)

    keys = gpu.upload(draws["key"].astype(np.int64)) if keys is None else keys.contiguous()
    block = min(triton.next_power_of_2(vocabulary), BLOCK)
    blocks, sizes = triton.cdiv(vocabulary, block), {"VOCABULARY": vocabulary}
    scores, tokens = gpu.empty((rows, vocabulary), torch.float32), gpu.empty((rows,), torch.int32)
    summaries = gpu.empty((rows, 3, blocks), torch.float32)
    common = (logits, logits.stride(0), tops, settings, scores, summaries)
    gpu.launch(_gumbel_scores, (rows, blocks), *common, floors, keys, **sizes, BLOCK=block)
    sizes |= {"BLOCKS": blocks, "BLOCK": min(triton.next_power_of_2(vocabulary), PASS_BLOCK)}
    gpu.launch(_best_in_top_p, (rows,), *common, tokens, **sizes, num_warps=16)
    return tokens


def top_k_top_p_by_flashinfer(
    library: ModuleType, weights: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    """The draw stays ours, so a seed gives the same tokens either way."""
    after_k = library.top_k_renorm_probs(weights, top_k, is_deterministic=True)
    after_p = library.top_p_renorm_probs(after_k, top_p, is_deterministic=True)
    return torch.where(top_p[:, None] < 1, after_p, after_k) > 0  # it defines no top-p of 1


@triton.jit
def _exponential(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An exponential variate, from output number `token` of the SplitMix64 generator."""
    z = key + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    u = tl.minimum((((z ^ (z >> 31)) >> 12).to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    return tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))


@triton.jit
def _weights(gaps: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(gaps == 0, 1.0, tl.exp(gaps / tl.maximum(temperature, 1e-30)))


@triton.jit(do_not_specialize_on_alignment=["keys"])
def _gumbel_scores(
    logits: tl.tensor,
    logits_row: tl.tensor,
    tops: tl.tensor,
    settings: tl.tensor,
    scores: tl.tensor,
    summaries: tl.tensor,
    floors: tl.tensor,
    keys: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scores a block of a row, and sums it up as its best score, that token, and its mass."""
    await_inputs()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token, blocks = first + tl.arange(0, BLOCK), tl.num_programs(1)
    own = tl.load(logits + row * logits_row + token, mask=token < VOCABULARY, other=float("-inf"))
    gaps, temperature = own - tl.load(tops + row), tl.load(settings + 3 * row)
    weights = tl.where(own >= tl.load(floors + row), _weights(gaps, temperature), 0.0)
    noise = _exponential(tl.load(keys + row).to(tl.uint64, bitcast=True), token)
    score = tl.where(weights >= tl.load(settings + 3 * row + 1), weights / noise, 0.0)
    score = tl.where(temperature == 0, gaps, score)
    if tl.load(settings + 3 * row + 2) < 1:
        tl.store(scores + row * VOCABULARY + token, score, mask=token < VOCABULARY)
    summary = summaries + 3 * row * blocks + tl.program_id(1)
    tl.store(summary, tl.max(score, 0))
    tl.store(summary + blocks, (first + tl.argmax(score, 0)).to(tl.float32))
    tl.store(summary + 2 * blocks, tl.sum(weights, 0))


@triton.jit
def _best_in_top_p(
    logits: tl.tensor,
    logits_row: tl.tensor,
    tops: tl.tensor,
    settings: tl.tensor,
    scores: tl.tensor,
    summaries: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, next_power_of_2(BLOCKS))
    top = tl.load(tops + row)
    if not tl.abs(top) < float("inf"):
        tl.store(tokens + row, -1)
        return
    summaries += 3 * row * BLOCKS
    bests = tl.load(summaries + block, mask=block < BLOCKS, other=float("-inf"))
    token = tl.load(summaries + BLOCKS + tl.argmax(bests, 0)).to(tl.int32)
    total = tl.sum(tl.load(summaries + 2 * BLOCKS + block, mask=block < BLOCKS, other=0.0), 0)
    temperature, top_p = tl.load(settings + 3 * row), tl.load(settings + 3 * row + 2)
    logits, scores, lane = logits + row * logits_row, scores + row * VOCABULARY, tl.arange(0, BLOCK)
    in_doubt = top_p < 1
    while in_doubt:
        pivot, mass = tl.load(logits + token), tl.zeros((BLOCK,), tl.float32)
        best, best_token = tl.full((BLOCK,), -1.0, tl.float32), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, VOCABULARY, BLOCK):
            real = first + lane < VOCABULARY
            own = tl.load(logits + first + lane, mask=real, other=float("-inf"))
            score = tl.load(scores + first + lane, mask=real, other=0.0)
            # Whatever the scores hold, a token above the pivot wins, so that the loop ends.
            score = tl.where(own > pivot, tl.where(score > 0, score, 0.0), -1.0)
            mass += tl.where(own > pivot, _weights(own - top, temperature), 0.0)
            best_token = tl.where(score > best, first + lane, best_token)
            best = tl.maximum(score, best)
        in_doubt = (tl.sum(mass, 0) >= top_p * total) & (pivot < top)
        above = tl.min(tl.where(best == tl.max(best, 0), best_token, VOCABULARY), 0)
        token = tl.where(in_doubt, above, token)
    tl.store(tokens + row, token)
