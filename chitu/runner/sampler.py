"""Chooses tokens on the device. It keeps no state, so a resumed request samples as before."""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.device import Device
from chitu.ops.interface import DRAW, Ops
from chitu.protocol.messages import Logprob
from chitu.runner.constraints import Grammar
from chitu.runner.state import RequestState, Span

# MERGED chitu.runner.sampler
# Chooses tokens on the device. It keeps no state, so a resumed request samples as before.

LARGEST = float(np.finfo(np.float32).max)

# For a row: some tokens, all different, and a number for each or for all.
Edit = tuple[int, NDArray[Any] | list[int], NDArray[Any] | list[float] | float]


class Choice(NamedTuple):
    """A token to be chosen, supposing that the drafts before it are right."""

    slot: RequestState
    length: int  # tokens before it
    grammar: Grammar | None  # after those

    def barred(self) -> list[int]:
        """The tokens that would end a bad word here, or end the output before min_tokens."""
        slot, length, grammar = self
        barred = slot.bans.endings(slot.output(length)) if slot.bans else []
        too_short = length - len(slot.request.prompt) < slot.request.min_tokens
        if too_short and not (grammar and grammar.complete):
            return list(slot.request.stop_tokens.union(barred))
        return barred

    def is_dead_end(self) -> bool:
        """Whether the request's bans leave no token, with its other demands."""
        if not self.slot.bans:
            return False
        left = np.flatnonzero(self.slot.bans.allowed)
        if self.grammar:
            left = left[self.grammar.allowed()[left] > 0]
        return bool(np.isin(left, self.barred()).all())


def choices_of(span: Span) -> list[Choice]:
    slot = span.slot
    choices = [Choice(slot, slot.length, slot.grammar)]
    for length in range(slot.length, span.end):
        grammar = choices[-1].grammar
        choices.append(
            Choice(slot, length + 1, grammar and grammar.after(int(slot.buffer[length])))
        )
    return choices


def sample(ops: Ops, logits: Tensor, choices: Sequence[Choice], vocabulary: int) -> Tensor:
    """A token below `vocabulary` for each row, or -1 if there is none. Overwrites the logits."""
    _steer(ops.device, logits, choices)
    _restrict(ops.device, logits, choices)
    draws = np.array([_draw(slot, length) for slot, length, _ in choices], DRAW)
    return ops.sample(logits[:, :vocabulary], draws)


def guess(
    ops: Ops, logits: Tensor, slots: Sequence[RequestState], accepted: Tensor, ahead: int
) -> Tensor:
    """Drafts, `ahead` places after the token that follows each slot's accepted drafts.

    They have the noise of the samples to come, so like logits give the same tokens.
    """
    cases = range(1 + max((slot.drafts for slot in slots), default=0))
    draws = np.array([_draw(s, s.length + 1 + n + ahead) for s in slots for n in cases], DRAW)
    draws = draws.reshape(len(slots), len(cases))
    keys = ops.device.upload(draws["key"].astype(np.int64)).gather(1, accepted[:, None].long())
    return ops.sample(logits, draws[:, 0].copy(), keys[:, 0]).clamp(min=0)


def _steer(device: Device, logits: Tensor, choices: Sequence[Choice]) -> None:
    biases: list[Edit] = []
    repeats: list[Edit] = []
    penalties: list[Edit] = []
    for row, (slot, length, _) in enumerate(choices):
        sampling, prompt = slot.request.sampling, len(slot.request.prompt)
        if sampling.logit_bias:
            biases.append((row, list(sampling.logit_bias), list(sampling.logit_bias.values())))
        if sampling.repetition_penalty != 1:
            repeats.append((row, np.unique(slot.buffer[:length]), sampling.repetition_penalty))
        if sampling.presence_penalty or sampling.frequency_penalty:
            said, counts = np.unique(slot.buffer[prompt:length], return_counts=True)
            amounts = sampling.presence_penalty + sampling.frequency_penalty * counts
            penalties.append((row, said, amounts))
    _edit(device, logits, biases, lambda old, bias: old + bias.float())
    _edit(device, logits, repeats, _repeated)
    _edit(device, logits, penalties, torch.sub)


def _restrict(device: Device, logits: Tensor, choices: Sequence[Choice]) -> None:
    fixed: list[Edit] = []
    for row, choice in enumerate(choices):
        slot, length, grammar = choice
        allowed = grammar.allowed()[: logits.shape[1]] if grammar else None
        if slot.reasoning:
            known = slot.length - len(slot.request.prompt)
            closing = slot.reasoning.forced(slot.output(length), known)
            # It overrules all but a grammar, which could not go on from a token that it forbids.
            if closing is not None and (allowed is None or allowed[closing]):
                logits[row].fill_(-torch.inf)
                fixed.append((row, [closing], 0.0))
                continue
        if allowed is not None:
            _keep(logits[row], device.upload(allowed))
        if slot.bans:
            _keep(logits[row, : len(slot.bans.mask)], slot.bans.mask)
        if (slot.bans or slot.request.min_tokens) and (barred := choice.barred()):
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


def _draw(slot: RequestState, length: int) -> tuple[int, float, float, float, int]:
    sampling = slot.request.sampling
    place = struct.pack("<3Q", sampling.seed, sampling.choice, length)
    key = int.from_bytes(blake2b(place, digest_size=8).digest(), "little")
    return key, min(sampling.temperature, LARGEST), sampling.top_p, sampling.min_p, sampling.top_k


# MERGED chitu.runner.logprobs
# Reports the model's own log-probabilities.

SLICE = 64  # rows of a prompt whose logits exist at once


class Scores:
    """Of a token in each row, and of the row's best alternatives, on their way to the host."""

    def __init__(
        self,
        device: Device,
        logprobs: Tensor,
        tokens: Tensor,
        alternatives: Sequence[int],
        vocabulary: int,
        *,
        ranked: bool = False,
    ) -> None:
        """Only tokens below `vocabulary` are listed as alternatives, or count in a rank.

        Ranking overwrites the logprobs.
        """
        chosen = logprobs.gather(1, tokens[:, None].long().clamp(min=0))
        self._values = device.download(chosen)
        # Each row is asked for just its own number, as that decides the order of ties.
        rows_by_count = defaultdict(list)
        for row, count in enumerate(alternatives):
            rows_by_count[min(count, vocabulary)].append(row)
        self._tops = []
        for count, rows in rows_by_count.items():
            values, best = device.select(logprobs, rows)[:, :vocabulary].topk(count)
            self._tops.append((rows, device.download(best), device.download(values)))
        self._ranks = None
        if ranked:  # in place, which is several times quicker than summing a mask
            self._ranks = device.download(logprobs[:, :vocabulary].gt_(chosen).sum(1).int() + 1)

    def read(self) -> list[Logprob]:
        tops = {
            row: list(zip(*top, strict=True))
            for rows, tokens, values in self._tops
            for row, *top in zip(rows, tokens.tolist(), values.tolist(), strict=True)
        }
        values = self._values.tolist()
        ranks = [None] * len(values) if self._ranks is None else self._ranks.tolist()
        return [Logprob(value, tops[row], ranks[row]) for row, [value] in enumerate(values)]


def score_prompts(
    model: Decoder, spans: Sequence[Span], hidden: Tensor, vocabulary: int
) -> list[tuple[list[RequestState], Scores]]:
    """How likely each row made the prompt's next token, for the slots that ask."""
    asked = [
        (span.slot, span.row_of(position), token)
        for span in spans
        if span.slot.prompt_logprobs is not None
        for position, token in enumerate(
            span.slot.request.prompt[span.start + 1 : span.end + 1], span.start
        )
    ]
    most = max(model.ranks.group("dp").tell(len(asked)))  # peers may share the head
    device, scored = model.ops.device, []
    for first in range(0, most, SLICE):
        part = asked[first : first + SLICE]
        logprobs = model.logits(device.select(hidden, [row for _, row, _ in part])).log_softmax(1)
        tokens = device.upload(np.array([token for _, _, token in part], np.int32))
        slots = [slot for slot, _, _ in part]
        alternatives = [slot.request.prompt_logprobs or 0 for slot in slots]
        scores = Scores(device, logprobs, tokens, alternatives, vocabulary, ranked=True)
        scored.append((slots, scores))
    return scored
