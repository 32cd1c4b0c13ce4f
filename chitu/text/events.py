"""The one form of output. Every API dialect converts from it."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from chitu.protocol.messages import Logprob


class Event(Struct, kw_only=True):
    """What one choice gained in a step. A whole choice is an event too: see `join`."""

    index: int  # of the choice, counting through all the prompts of a call
    text: str
    token_ids: list[int]
    offsets: list[int]  # where each token begins in the choice's text
    logprobs: list[Logprob]  # one per token, if asked for
    first: bool
    prompt_logprobs: list[Logprob]  # for prompt[1:], in the first event, if asked for
    cached_tokens: int  # in the first event
    finish_reason: Literal["stop", "length"] | None
    stop_reason: str | int | None  # the stop string or stop token that ended the choice


def join(events: Sequence[Event]) -> Event:
    """Successive events of one choice, as one."""
    head, last = events[0], events[-1]
    return Event(
        index=head.index,
        text="".join(event.text for event in events),
        token_ids=[token for event in events for token in event.token_ids],
        offsets=[offset for event in events for offset in event.offsets],
        logprobs=[logprob for event in events for logprob in event.logprobs],
        first=head.first,
        prompt_logprobs=head.prompt_logprobs,
        cached_tokens=head.cached_tokens,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )
