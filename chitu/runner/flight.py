"""A step whose tokens the device may still be working on, and what the host does with them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, repeat

import numpy as np
from torch import Tensor

from chitu.ops.device import Device
from chitu.protocol.matcher import STEP_SECONDS, TOO_COMPLEX
from chitu.protocol.messages import Logprob
from chitu.protocol.step import StepResult
from chitu.runner.drafters import HostDrafter
from chitu.runner.graph import Patch
from chitu.runner.sampler import Choice, Scores
from chitu.runner.state import RequestState, Span

NO_TOKEN = (
    "no token could be sampled: every one is ruled out, or the model's logits are not finite "
    "(float16 can overflow where bfloat16 does not)"
)
CUT_SHORT = "The output can't go on: {}"
BANNED = (
    "allowed_token_ids and bad_words leave no token here that the request's other fields allow."
)


@dataclass(frozen=True)
class Ahead:
    """The inputs of the next step, on the device, for the slots that sampled."""

    slots: list[RequestState]
    tokens: Tensor  # [slots, the newest token and then drafts]
    drafts: list[int]  # how many
    accepted: Tensor | None = None  # drafts before the newest token; None if there were none


class Flight:
    """Until it lands, a slot that sampled stands as if none of its drafts were accepted."""

    def __init__(
        self,
        device: Device,
        drafter: HostDrafter,
        choices: list[list[Choice]],
        samples: Tensor,
        ahead: Ahead,
        scores: Scores | None,
        prompt_scores: list[tuple[list[RequestState], Scores]],
        began: float,
    ) -> None:
        """`choices` are by slot. `scores` has those whose requests ask for logprobs."""
        self._device, self._drafter, self._choices, self._ahead = device, drafter, choices, ahead
        self._scores, self._prompt_scores, self._began = scores, prompt_scores, began
        self._samples, self._next = device.download(samples), device.download(ahead.tokens)
        self._mark = device.mark()
        self._result: StepResult | None = None
        self.compiled: dict[int, float] = {}  # news of grammars, to go with its result
        self.carried = {slot: row for row, slot in enumerate(ahead.slots)}  # while it flies
        for slot, drafts in zip(ahead.slots, ahead.drafts, strict=True):
            slot.computed, slot.drafts = slot.length, drafts

    @property
    def needs_host(self) -> bool:
        """Whether the next step has to wait for it to land, as the host will draft."""
        return any(map(self._drafter.serves, self.carried))

    def patch(self, spans: Sequence[Span]) -> Patch | None:
        """For the next step's rows whose tokens are still on the device."""
        places = [
            (span.row + column, self.carried[span.slot], column)
            for span in spans
            if span.slot in self.carried
            for column in range(span.end - span.start)
        ]
        if not places:
            return None
        rows, slots, columns = self._device.upload(np.array(places).T.copy())
        tokens, accepted = self._ahead.tokens[slots, columns], self._ahead.accepted
        return Patch(rows, tokens.clamp(min=0), None if accepted is None else accepted[slots])

    def done(self) -> bool:
        return self._mark.query()

    def result(self) -> StepResult:
        if self._result is None:
            self._mark.synchronize()
            self._result = self._land()
        return self._result

    def _land(self) -> StepResult:
        result = StepResult(compiled=self.compiled)
        for slots, scores in self._prompt_scores:
            for slot, entry in zip(slots, scores.read(), strict=True):
                assert slot.prompt_logprobs is not None
                slot.prompt_logprobs.append(entry)
        samples, upcoming = iter(self._samples.tolist()), self._next.numpy()
        entries = iter(self._scores.read() if self._scores else ())
        for choices in self._choices:
            slot, count = choices[0].slot, len(choices)
            scored = repeat(None) if slot.request.logprobs is None else entries
            drawn = zip(choices, islice(samples, count), islice(scored, count), strict=True)
            stopped = _extend(slot, list(drawn), result)
            if slot.guessed:
                result.proposed_drafts += count - 1
                result.accepted_drafts += len(result.tokens[slot.number]) - 1
            if slot.prompt_logprobs is not None:
                result.prompt_logprobs[slot.number] = slot.prompt_logprobs
            slot.computed, slot.guessed, slot.prompt_logprobs = slot.length - 1, not stopped, None
            drafts = slot.buffer[slot.length :]
            drafts[: slot.drafts] = upcoming[self.carried[slot], 1 : 1 + slot.drafts]
            if not stopped:
                self._drafter.draft(slot)
            if slot.drafts:
                result.drafts[slot.number] = drafts[: slot.drafts].tolist()
            if slot.grammar:
                _charge(slot.number, slot.grammar.take_seconds(), result)
        self.carried, result.seconds = {}, time.perf_counter() - self._began
        return result


def _charge(slot: int, seconds: float, result: StepResult) -> None:
    """Ranks measure different times, so this only reports. The scheduler ends it for all."""
    result.grammar_seconds[slot] = seconds
    if seconds > STEP_SECONDS:
        result.refusals[slot] = CUT_SHORT.format(TOO_COMPLEX)


def _extend(
    slot: RequestState, drawn: list[tuple[Choice, int, Logprob | None]], result: StepResult
) -> bool:
    """Takes samples for as long as they equal the drafts, and says whether one was a stop.

    A draft never enters the output: it only lets the next position's logits be ready. Tokens after
    a stop go unreported, but the slot keeps them, as the device has gone on from the last.
    """
    stopped = False
    for choice, token, entry in drawn:
        draft, slot.grammar = slot.buffer[slot.length], choice.grammar
        if not stopped:
            if slot.grammar and slot.grammar.error:
                result.refusals[slot.number] = CUT_SHORT.format(slot.grammar.error)
            elif token < 0 and choice.is_dead_end():
                result.refusals[slot.number] = CUT_SHORT.format(BANNED)
            elif token < 0:
                result.errors[slot.number] = NO_TOKEN
            result.tokens.setdefault(slot.number, []).append(token)
            if entry is not None:
                result.logprobs.setdefault(slot.number, []).append(entry)
        slot.append(max(token, 0))  # even after an error, as the next step may be under way
        stopped |= token in slot.request.stop_tokens
        if token != draft:
            break
    return stopped
