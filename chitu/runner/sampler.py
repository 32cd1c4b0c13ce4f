"""Samples tokens and computes logprobs on the device.

The noise of a sample is a hash of the seed and the position. The sampler keeps no other state, so
a request samples the same tokens after preemption, and with or without drafts.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import Span
from chitu.ops.device import Device
from chitu.ops.reference import Ops
from chitu.ops.types import SAMPLING_ROW
from chitu.protocol.messages import TokenLogprob
from chitu.runner.profiler import Profiler
from chitu.runner.state import RequestState, SamplePoint, Samples, StepBatch

PROMPT_LOGITS_ROWS = 64  # for prompt logprobs, the rows whose logits exist at once
_FLOAT32_MAX = float(np.finfo(np.float32).max)

# A row of logits, some distinct tokens, and a value for each of them or for all.
_Edit = tuple[int, NDArray[Any] | list[int], NDArray[Any] | list[float] | float]


class Sampler:
    def __init__(self, model: Decoder, vocab_size: int, profiler: Profiler) -> None:
        """Tokens from `vocab_size` up are padding. They are never sampled, listed or ranked."""
        self._model, self._device = model, model.ops.device
        self._vocab_size, self._profiler = vocab_size, profiler

    def __call__(self, batch: StepBatch, hidden: Tensor) -> Samples:
        prompt_logprobs = self._prompt_logprobs(batch, hidden)
        points = [_sample_points(s, span) for s, span, _ in batch if s.num_samples(span)]
        logits = self._logits(hidden, batch.sampled_rows())
        with self._profiler.span("sampling", rows=len(logits)):
            tokens, logprobs = self._sample(logits, list(chain.from_iterable(points)))
        return Samples(points, tokens, logprobs, prompt_logprobs)

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        selected = self._device.select(hidden, rows)
        with self._profiler.span("head", rows=len(rows)):
            return self._model.logits(selected)

    def _sample(
        self, logits: Tensor, points: list[SamplePoint]
    ) -> tuple[Tensor, Iterator[TokenLogprob]]:
        """Overwrites the logits. Logprobs are the model's own, so they are taken first."""
        device = self._device
        top_ns = [point.state.request.logprobs for point in points]
        asking = {row: top_n for row, top_n in enumerate(top_ns) if top_n is not None}
        logprobs = device.select(logits, list(asking)).log_softmax(1) if asking else None
        _apply_bias(device, logits, points)
        _apply_penalties(device, logits, points)
        _apply_constraints(device, logits, points)
        params = np.array(
            [sampling_params(state, length) for state, length, _ in points], SAMPLING_ROW
        )
        tokens = self._model.ops.sample(logits[:, : self._vocab_size], params)
        if logprobs is None:
            return tokens, iter(())
        chosen = device.select(tokens, list(asking))
        return tokens, self._download_logprobs(logprobs, chosen, list(asking.values()))

    def _prompt_logprobs(
        self, batch: StepBatch, hidden: Tensor
    ) -> Iterator[tuple[RequestState, TokenLogprob]]:
        """The logprob that each row gives to the prompt's next token, for the requests that ask."""
        targets = [
            (state, row, token)
            for state, span, first_row in batch
            if state.prompt_logprobs is not None
            for row, token in enumerate(
                state.request.prompt[span.start + 1 : span.start + span.rows + 1], first_row
            )
        ]
        # Data-parallel ranks may share the head, so all make as many calls as the busiest.
        most = max(self._model.ranks.group("dp").all_gather_int(len(targets)))
        downloads = []
        for first in range(0, most, PROMPT_LOGITS_ROWS):
            chunk = targets[first : first + PROMPT_LOGITS_ROWS]
            logprobs = self._logits(hidden, [row for _, row, _ in chunk]).log_softmax(1)
            tokens = self._device.upload(np.array([token for _, _, token in chunk], np.int32))
            top_ns = [state.request.prompt_logprobs or 0 for state, _, _ in chunk]
            downloads.append(self._download_logprobs(logprobs, tokens, top_ns, with_ranks=True))
        return zip([state for state, _, _ in targets], chain(*downloads), strict=True)

    def _download_logprobs(
        self, logprobs: Tensor, tokens: Tensor, top_ns: Sequence[int], *, with_ranks: bool = False
    ) -> Iterator[TokenLogprob]:
        """Queues the copy of each row's token and best alternatives. Ranks overwrite `logprobs`."""
        device, vocab_size = self._device, self._vocab_size
        chosen = logprobs.gather(1, tokens[:, None].long().clamp(min=0))
        values = device.download(chosen)
        # The order of ties depends on k, so each row gets a top-k with its own.
        rows_by_k = defaultdict(list)
        for row, top_n in enumerate(top_ns):
            rows_by_k[min(top_n, vocab_size)].append(row)
        tops = []
        for k, rows in rows_by_k.items():
            top_values, top_tokens = device.select(logprobs, rows)[:, :vocab_size].topk(k)
            tops.append((rows, device.download(top_tokens), device.download(top_values)))
        ranks = None
        if with_ranks:  # in place, which is several times quicker than summing a mask
            ranks = device.download(logprobs[:, :vocab_size].gt_(chosen).sum(1).int() + 1)
        return _read_logprobs(values, tops, ranks)


def _read_logprobs(
    values: Tensor, tops: list[tuple[list[int], Tensor, Tensor]], ranks: Tensor | None
) -> Iterator[TokenLogprob]:
    """A generator, so the tensors are not read before the first item is asked for."""
    top_by_row = {
        row: list(zip(*top, strict=True))
        for rows, top_tokens, top_values in tops
        for row, *top in zip(rows, top_tokens.tolist(), top_values.tolist(), strict=True)
    }
    rank_by_row = [None] * len(values) if ranks is None else ranks.tolist()
    for row, [value] in enumerate(values.tolist()):
        yield TokenLogprob(value, top_by_row[row], rank_by_row[row])


def sample_drafts(
    ops: Ops, logits: Tensor, states: Sequence[RequestState], accepted: Tensor, depth: int
) -> Tensor:
    """Samples a draft for each request, `depth` places after its first draft.

    A draft gets the noise of the sample that will verify it, so similar logits give the same token
    at any temperature. Its position depends on `accepted`, which only the device knows, so the host
    hashes every possible position.
    """
    cases = range(1 + max((state.num_drafts for state in states), default=0))
    rows = [sampling_params(s, s.length + 1 + n + depth) for s in states for n in cases]
    params = np.array(rows, SAMPLING_ROW).reshape(len(states), len(cases))
    keys = ops.device.upload(params["key"].astype(np.int64)).gather(1, accepted[:, None].long())
    return ops.sample(logits, params[:, 0].copy(), keys[:, 0]).clamp(min=0)


def _sample_points(state: RequestState, span: Span) -> list[SamplePoint]:
    """One after the request's last token, and one after each draft in the span."""
    points = [SamplePoint(state, state.length, state.grammar)]
    for length in range(state.length, span.start + span.rows):
        grammar, draft = points[-1].grammar, int(state.buffer[length])
        points.append(SamplePoint(state, length + 1, grammar and grammar.after(draft)))
    return points


def sampling_params(state: RequestState, length: int) -> tuple[int, float, float, float, int]:
    sampling = state.request.sampling
    counter = struct.pack("<3Q", sampling.seed, sampling.choice, length)
    key = int.from_bytes(blake2b(counter, digest_size=8).digest(), "little")
    temperature = min(sampling.temperature, _FLOAT32_MAX)
    return key, temperature, sampling.top_p, sampling.min_p, sampling.top_k


def has_edits(state: RequestState) -> bool:
    """Whether a bias, a penalty or a constraint may change this request's logits."""
    request, sampling = state.request, state.request.sampling
    penalized = sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias
    too_short = state.length - len(request.prompt) < request.min_tokens
    constrained = state.grammar or state.token_filter or state.reasoning or too_short
    return bool(penalized or sampling.repetition_penalty != 1 or constrained)


def fixed_edits(device: Device, points: Sequence[SamplePoint], width: int) -> Tensor:
    """[points, width]: what the bias and the constraints add to the logits, whatever those are."""
    edits = device.zeros((len(points), width), torch.float32)
    _apply_bias(device, edits, points)
    _apply_constraints(device, edits, points)
    return edits


def _apply_bias(device: Device, logits: Tensor, points: Sequence[SamplePoint]) -> None:
    biases: list[_Edit] = [
        (row, list(bias), list(bias.values()))
        for row, point in enumerate(points)
        if (bias := point.state.request.sampling.logit_bias)
    ]
    _scatter(device, logits, biases, lambda old, bias: old + bias.float())


def _apply_penalties(device: Device, logits: Tensor, points: Sequence[SamplePoint]) -> None:
    """The repetition penalty, and then the presence and frequency penalties."""
    repeats: list[_Edit] = []
    penalties: list[_Edit] = []
    for row, (state, length, _) in enumerate(points):
        sampling = state.request.sampling
        if sampling.repetition_penalty != 1:
            repeats.append((row, np.unique(state.buffer[:length]), sampling.repetition_penalty))
        if sampling.presence_penalty or sampling.frequency_penalty:
            seen, counts = np.unique(state.output(length), return_counts=True)
            amounts = sampling.presence_penalty + sampling.frequency_penalty * counts
            penalties.append((row, seen, amounts))
    _scatter(device, logits, repeats, _penalize_repeats)
    _scatter(device, logits, penalties, torch.sub)


def _penalize_repeats(logits: Tensor, penalties: Tensor) -> Tensor:
    penalized = torch.where(logits > 0, logits / penalties, logits * penalties)
    return penalized.clamp(-_FLOAT32_MAX / 2, _FLOAT32_MAX / 2)


def _apply_constraints(device: Device, logits: Tensor, points: Sequence[SamplePoint]) -> None:
    """Reasoning budgets, grammars, token filters and min_tokens."""
    assignments: list[_Edit] = []
    for row, point in enumerate(points):
        state, length, grammar = point
        allowed = grammar.allowed()[: logits.shape[1]] if grammar else None
        if state.reasoning:
            known = state.length - len(state.request.prompt)
            forced = state.reasoning.forced(state.output(length), known)
            # It overrules all but a grammar, which could not go on from a token that it forbids.
            if forced is not None and (allowed is None or allowed[forced]):
                logits[row].fill_(-torch.inf)
                assignments.append((row, [forced], 0.0))
                continue
        if allowed is not None:
            _apply_mask(logits[row], device.upload(allowed))
        if token_filter := state.token_filter:
            _apply_mask(logits[row, : len(token_filter.mask)], token_filter.mask)
        if (token_filter or state.request.min_tokens) and (banned := point.banned_tokens()):
            assignments.append((row, banned, -np.inf))
    _scatter(device, logits, assignments, lambda _, value: value)


def _apply_mask(logits: Tensor, allowed: Tensor) -> None:
    """Clamping to ±inf is several times quicker than assigning through the mask."""
    logits.clamp_(max=allowed.float().sub_(0.5).mul_(torch.inf))


def _scatter(
    device: Device, logits: Tensor, edits: list[_Edit], apply: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Edits all rows together, to keep kernel launches few."""
    if edits:
        indices = [row * logits.shape[1] + np.asarray(tokens, np.int64) for row, tokens, _ in edits]
        values = [np.full(len(tokens), each, np.float64) for _, tokens, each in edits]
        flat, index = logits.view(-1), device.upload(np.concatenate(indices))
        flat[index] = apply(flat[index], device.upload(np.concatenate(values))).float()
