"""Drafts that the host makes from a seat's tokens. A wrong one costs time, and changes nothing."""

from dataclasses import dataclass

import numpy as np

from chitu.runner.seats import Seat

SHORTEST_MATCH, LONGEST_MATCH = 2, 8


@dataclass(frozen=True)
class HostDrafter:
    jump_forward: bool  # the tokens that a grammar forces are drafts
    ngrams: int  # drafts to copy from earlier in the text, at most

    def serves(self, seat: Seat) -> bool:
        return bool(self.ngrams or (self.jump_forward and seat.grammar))

    def draft(self, seat: Seat) -> None:
        """If it has any, they replace those that the seat has."""
        room = seat.room(seat.length)
        if seat.grammar and self.jump_forward and (forced := seat.grammar.forced()):
            seat.drafts, seat.guessed = min(len(forced), room), False
            seat.buffer[seat.length :][: seat.drafts] = forced[: seat.drafts]
        elif room := min(room, self.ngrams):
            seat.drafts, seat.guessed = _copy_repeat(seat, room), True


def _copy_repeat(seat: Seat, room: int) -> int:
    """Finds where the latest tokens came before, and drafts what followed them there."""
    tokens, matched = seat.tokens, 1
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
    seat.buffer[seat.length :][:count] = np.resize(tokens[ends[-1] + 1 :][:count], count)
    return count
