"""Drafts that the host makes from a slot's tokens. A wrong one costs time, and changes nothing."""

from dataclasses import dataclass

import numpy as np

from chitu.runner.state import RequestState

SHORTEST_MATCH, LONGEST_MATCH = 2, 8


@dataclass(frozen=True)
class HostDrafter:
    jump_forward: bool  # the tokens that a grammar forces are drafts
    ngrams: int  # drafts to copy from earlier in the text, at most

    def serves(self, slot: RequestState) -> bool:
        return bool(self.ngrams or (self.jump_forward and slot.grammar))

    def draft(self, slot: RequestState) -> None:
        """If it has any, they replace those that the slot has."""
        room = slot.room(slot.length)
        if slot.grammar and self.jump_forward and (forced := slot.grammar.forced()):
            slot.drafts, slot.guessed = min(len(forced), room), False
            slot.buffer[slot.length :][: slot.drafts] = forced[: slot.drafts]
        elif room := min(room, self.ngrams):
            slot.drafts, slot.guessed = _copy_repeat(slot, room), True


def _copy_repeat(slot: RequestState, room: int) -> int:
    """Finds where the latest tokens came before, and drafts what followed them there."""
    tokens, matched = slot.tokens, 1
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    while len(ends) and matched < min(LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < SHORTEST_MATCH:
        return 0
    # A short match is often chance, so it gets few drafts.
    count = room if matched == LONGEST_MATCH else min(room, 2 * matched - 3)
    slot.buffer[slot.length :][:count] = np.resize(tokens[ends[-1] + 1 :][:count], count)
    return count
