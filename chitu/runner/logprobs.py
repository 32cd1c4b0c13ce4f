"""Reports the model's own log-probabilities."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.ops.device import Device
from chitu.protocol.messages import Logprob
from chitu.runner.seats import Seat, Span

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
) -> list[tuple[list[Seat], Scores]]:
    """How likely each row made the prompt's next token, for the seats that ask."""
    asked = [
        (span.seat, span.row_of(position), token)
        for span in spans
        if span.seat.prompt_logprobs is not None
        for position, token in enumerate(
            span.seat.request.prompt[span.start + 1 : span.end + 1], span.start
        )
    ]
    most = max(model.ranks.group("dp").tell(len(asked)))  # peers may share the head
    device, scored = model.ops.device, []
    for first in range(0, most, SLICE):
        part = asked[first : first + SLICE]
        logprobs = model.logits(device.select(hidden, [row for _, row, _ in part])).log_softmax(1)
        tokens = device.upload(np.array([token for _, _, token in part], np.int32))
        seats = [seat for seat, _, _ in part]
        alternatives = [seat.request.prompt_logprobs or 0 for seat in seats]
        scores = Scores(device, logprobs, tokens, alternatives, vocabulary, ranked=True)
        scored.append((seats, scores))
    return scored
