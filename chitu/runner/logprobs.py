"""Reports the model's own log-probabilities."""

from collections.abc import Sequence

from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.protocol.messages import Logprob
from chitu.runner.seats import Span

SLICE = 64  # rows of a prompt whose logits exist at once


def describe(logprobs: Tensor, token: int, alternatives: int, vocabulary: int) -> Logprob:
    """`logprobs` is one row. Only tokens below `vocabulary` are listed as alternatives."""
    values, tokens = logprobs[:vocabulary].topk(min(alternatives, vocabulary))
    return Logprob(float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def score(model: Decoder, spans: Sequence[Span], hidden: Tensor, vocabulary: int) -> None:
    """Adds how likely each row made the prompt's next token, for the seats that ask."""
    rows = [
        (span.seat, span.row_of(position), token)
        for span in spans
        if span.seat.prompt_logprobs is not None
        for position, token in enumerate(
            span.seat.request.prompt[span.start + 1 : span.end + 1], span.start
        )
    ]
    most = max(model.ranks.group("dp").tell(len(rows)))  # peers may share the head
    for first in range(0, most, SLICE):
        part = rows[first : first + SLICE]
        logprobs = model.logits(hidden[[row for _, row, _ in part]]).log_softmax(1)
        for (seat, _, token), each in zip(part, logprobs, strict=True):
            assert seat.prompt_logprobs is not None
            alternatives = seat.request.prompt_logprobs or 0
            seat.prompt_logprobs.append(describe(each, token, alternatives, vocabulary))
