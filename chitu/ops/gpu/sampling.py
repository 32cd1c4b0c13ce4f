"""Sampling on a GPU: top-k and top-p rule tokens out, and the rest run the race."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.race import race

SLICE = 64  # rows that are filtered at once, which bounds the memory

# Takes logits, their weights (the greatest is 1), and each row's top-k and top-p. Says which
# tokens stay: like the reference's, a filter keeps those that tie with the last one it needs.
Filter = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def sample(
    card: Gpu, keep: Filter, logits: Tensor, draws: NDArray[np.void], keys: Tensor | None
) -> Tensor:
    tops = logits.amax(1)
    if not draws["temperature"].any():
        return torch.where(tops.isfinite(), logits.argmax(1), -1).int()
    temperatures, min_ps = (card.upload(draws[name].copy()) for name in ("temperature", "min_p"))
    filtered = (draws["temperature"] > 0) & ((draws["top_k"] > 0) | (draws["top_p"] < 1))
    if filtered.any():
        logits, everything = logits.clone(), logits.shape[1]
        for part in np.array_split(np.flatnonzero(filtered), -(-filtered.sum() // SLICE)):
            rows, top_k = card.upload(part), draws["top_k"][part]
            top_k = np.where(top_k > 0, top_k.clip(max=everything), everything).astype(np.int32)
            own, heat = logits[rows], temperatures[rows, None].clamp(min=1e-30)
            weights = ((own - tops[rows, None]) / heat).exp().nan_to_num_(1.0)
            kept = keep(own, weights, card.upload(top_k), card.upload(draws["top_p"][part]))
            logits[rows] = own.where(kept, -torch.inf)
    keys = card.upload(draws["key"].astype(np.int64)) if keys is None else keys
    return torch.where(tops.isfinite(), race(card, logits, tops, keys, temperatures, min_ps), -1)


def keep_by_sorting(logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ordered, order = logits.sort(1, descending=True)
    least = ordered.gather(1, top_k[:, None].long() - 1)
    # In integers: a GPU adds floats up in no fixed order, and a stage's ranks must all agree.
    mass = (weights.gather(1, order) * (ordered >= least) * 2.0**40).long().cumsum(1)
    total = mass[:, -1:]  # as a double it may round up, and the search would pass the row's end
    enough = (total * top_p[:, None].double()).long().minimum(total)
    return logits >= ordered.gather(1, torch.searchsorted(mass, enough)).maximum(least)
