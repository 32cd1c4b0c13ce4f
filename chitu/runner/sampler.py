"""Chooses tokens on the device. It keeps no state, so a resumed request samples as before."""

import struct
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.device import Device
from chitu.ops.interface import DRAW, Ops
from chitu.runner.grammar import Grammar
from chitu.runner.seats import Seat, Span

LARGEST = float(np.finfo(np.float32).max)

# For a row: some tokens, all different, and a number for each or for all.
Edit = tuple[int, NDArray[Any] | list[int], NDArray[Any] | list[float] | float]


class Choice(NamedTuple):
    """A token to be chosen, supposing that the drafts before it are right."""

    seat: Seat
    length: int  # tokens before it
    grammar: Grammar | None  # after those

    def barred(self) -> list[int]:
        """The tokens that would end a bad word here, or end the output before min_tokens."""
        seat, length, grammar = self
        barred = seat.bans.endings(seat.output(length)) if seat.bans else []
        too_short = length - len(seat.request.prompt) < seat.request.min_tokens
        if too_short and not (grammar and grammar.complete):
            return list(seat.request.stop_tokens.union(barred))
        return barred

    def is_dead_end(self) -> bool:
        """Whether the request's bans leave no token, with its other demands."""
        if not self.seat.bans:
            return False
        left = np.flatnonzero(self.seat.bans.allowed)
        if self.grammar:
            left = left[self.grammar.allowed()[left] > 0]
        return bool(np.isin(left, self.barred()).all())


def choices_of(span: Span) -> list[Choice]:
    seat = span.seat
    choices = [Choice(seat, seat.length, seat.grammar)]
    for length in range(seat.length, span.end):
        grammar = choices[-1].grammar
        choices.append(
            Choice(seat, length + 1, grammar and grammar.after(int(seat.buffer[length])))
        )
    return choices


def sample(ops: Ops, logits: Tensor, choices: Sequence[Choice], vocabulary: int) -> Tensor:
    """A token below `vocabulary` for each row, or -1 if there is none. Overwrites the logits."""
    _steer(ops.device, logits, choices)
    _restrict(ops.device, logits, choices)
    draws = np.array([_draw(seat, length) for seat, length, _ in choices], DRAW)
    return ops.sample(logits[:, :vocabulary], draws)


def guess(ops: Ops, logits: Tensor, seats: Sequence[Seat], accepted: Tensor, ahead: int) -> Tensor:
    """Drafts, `ahead` places after the token that follows each seat's accepted drafts.

    They have the noise of the samples to come, so like logits give the same tokens.
    """
    cases = range(1 + max((seat.drafts for seat in seats), default=0))
    draws = np.array([_draw(s, s.length + 1 + n + ahead) for s in seats for n in cases], DRAW)
    draws = draws.reshape(len(seats), len(cases))
    keys = ops.device.upload(draws["key"].astype(np.int64)).gather(1, accepted[:, None].long())
    return ops.sample(logits, draws[:, 0].copy(), keys[:, 0]).clamp(min=0)


def _steer(device: Device, logits: Tensor, choices: Sequence[Choice]) -> None:
    biases: list[Edit] = []
    repeats: list[Edit] = []
    penalties: list[Edit] = []
    for row, (seat, length, _) in enumerate(choices):
        sampling, prompt = seat.request.sampling, len(seat.request.prompt)
        if sampling.logit_bias:
            biases.append((row, list(sampling.logit_bias), list(sampling.logit_bias.values())))
        if sampling.repetition_penalty != 1:
            repeats.append((row, np.unique(seat.buffer[:length]), sampling.repetition_penalty))
        if sampling.presence_penalty or sampling.frequency_penalty:
            said, counts = np.unique(seat.buffer[prompt:length], return_counts=True)
            amounts = sampling.presence_penalty + sampling.frequency_penalty * counts
            penalties.append((row, said, amounts))
    _edit(device, logits, biases, lambda old, bias: old + bias.float())
    _edit(device, logits, repeats, _repeated)
    _edit(device, logits, penalties, torch.sub)


def _restrict(device: Device, logits: Tensor, choices: Sequence[Choice]) -> None:
    fixed: list[Edit] = []
    for row, choice in enumerate(choices):
        seat, length, grammar = choice
        allowed = grammar.allowed()[: logits.shape[1]] if grammar else None
        if seat.reasoning:
            known = seat.length - len(seat.request.prompt)
            closing = seat.reasoning.forced(seat.output(length), known)
            # It overrules all but a grammar, which could not go on from a token that it forbids.
            if closing is not None and (allowed is None or allowed[closing]):
                logits[row].fill_(-torch.inf)
                fixed.append((row, [closing], 0.0))
                continue
        if allowed is not None:
            _keep(logits[row], device.upload(allowed))
        if seat.bans:
            _keep(logits[row, : len(seat.bans.mask)], seat.bans.mask)
        if (seat.bans or seat.request.min_tokens) and (barred := choice.barred()):
            fixed.append((row, barred, -np.inf))
    _edit(device, logits, fixed, lambda _, value: value)


def _keep(logits: Tensor, mask: Tensor) -> None:
    """A ceiling of ±inf is several times quicker than assigning through the mask."""
    logits.clamp_(max=mask.float().sub_(0.5).mul_(torch.inf))


def _edit(
    device: Device, logits: Tensor, edits: list[Edit], change: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Every row's at once, as a GPU should have few calls."""
    if edits:
        places = [row * logits.shape[1] + np.asarray(tokens, np.int64) for row, tokens, _ in edits]
        numbers = [np.full(len(tokens), each, np.float64) for _, tokens, each in edits]
        flat, index = logits.view(-1), device.upload(np.concatenate(places))
        flat[index] = change(flat[index], device.upload(np.concatenate(numbers))).float()


def _repeated(logits: Tensor, penalties: Tensor) -> Tensor:
    changed = torch.where(logits > 0, logits / penalties, logits * penalties)
    return changed.clamp(-LARGEST / 2, LARGEST / 2)


def _draw(seat: Seat, length: int) -> tuple[int, float, float, float, int]:
    sampling = seat.request.sampling
    place = struct.pack("<3Q", sampling.seed, sampling.choice, length)
    key = int.from_bytes(blake2b(place, digest_size=8).digest(), "little")
    return key, min(sampling.temperature, LARGEST), sampling.top_p, sampling.min_p, sampling.top_k
