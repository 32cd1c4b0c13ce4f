"""Reports the model's own log-probabilities."""

from collections.abc import Sequence

from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.protocol.messages import Logprob

SLICE = 64  # rows of a prompt whose logits exist at once


def describe(logprobs: Tensor, token: int, alternatives: int, vocabulary: int) -> Logprob:
    """`logprobs` is one row. Only tokens below `vocabulary` are listed as alternatives."""
    values, tokens = logprobs[:vocabulary].topk(min(alternatives, vocabulary))
    return Logprob(float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def score(
    model: Decoder, hidden: Tensor, following: Sequence[int], alternatives: int, vocabulary: int
) -> list[Logprob]:
    """How likely each row of `hidden` made the token that follows it."""
    scores = []
    for first in range(0, len(following), SLICE):
        tokens = following[first : first + SLICE]
        rows = model.logits(hidden[first : first + len(tokens)]).log_softmax(1)
        for row, token in zip(rows, tokens, strict=True):
            scores.append(describe(row, token, alternatives, vocabulary))
    return scores
