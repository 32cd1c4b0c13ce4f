"""Chooses each seat's next token. It keeps no state, so a resumed request samples as before."""

import struct
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.interface import DRAW, Ops
from chitu.runner.seats import Seat

FLOAT32 = np.finfo(np.float32)


def sample(ops: Ops, logits: Tensor, seats: Sequence[Seat], vocabulary: int) -> list[int]:
    """A token below `vocabulary` for each row, or -1 if there is none. Overwrites the logits."""
    for row, seat in zip(logits.numpy(), seats, strict=True):
        _steer(row, seat)
    return ops.sample(logits[:, :vocabulary], np.array([_draw(seat) for seat in seats], DRAW))


def guess(ops: Ops, logits: Tensor, seats: Sequence[Seat], ahead: int) -> list[int]:
    """Drafts. They have the noise of the samples to come, so like logits give the same tokens."""
    return ops.sample(logits, np.array([_draw(seat, ahead) for seat in seats], DRAW))


def _steer(logits: NDArray[np.float32], seat: Seat) -> None:
    request, sampling = seat.request, seat.request.sampling
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), "f4")
    if (penalty := sampling.repetition_penalty) != 1:
        seen = logits[seat.tokens].astype(np.float64)
        with np.errstate(over="ignore"):
            seen = np.where(seen > 0, seen / penalty, seen * penalty)
        logits[seat.tokens] = seen.clip(FLOAT32.min / 2, FLOAT32.max / 2)
    if sampling.presence_penalty or sampling.frequency_penalty:
        said, counts = np.unique(seat.generated, return_counts=True)
        logits[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if seat.grammar:
        seat.grammar.mask(logits)
    too_short = seat.length - len(request.prompt) < request.min_tokens
    if too_short and not (seat.grammar and seat.grammar.complete):
        logits[list(request.stop_tokens)] = -np.inf


def _draw(seat: Seat, ahead: int = 0) -> tuple[int, float, float, float, int]:
    sampling = seat.request.sampling
    place = struct.pack("<3Q", sampling.seed, sampling.choice, seat.length + ahead)
    key = int.from_bytes(blake2b(place, digest_size=8).digest(), "little")
    temperature = min(sampling.temperature, float(FLOAT32.max))
    return key, temperature, sampling.top_p, sampling.min_p, sampling.top_k
