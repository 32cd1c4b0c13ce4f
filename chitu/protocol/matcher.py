"""Compiles and tests a grammar. The front end and the engine share this, so that they agree."""

import random
import re
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the front end imports the messages here, and may never need llguidance
    from llguidance import LLMatcher, LLTokenizer

STEP_SECONDS = 0.25  # of CPU time, for one request's masks in one step
_TRIAL_TOKENS = 8

TOO_COMPLEX = (
    "the grammar is too complex. Simplify it: use fewer optional properties and alternatives, "
    "smaller counts such as {1,100} or maxItems, less nesting, and no repeat inside another."
)
_DEAD_END = "the grammar allows no token here, and no end."
_LIMIT = re.compile(
    r"lexer error: too many|Too many items|Current row has \d+ items|fuel exhausted"
    r"|too big \(limit|lexer precomputation failed|schema too large"
)


def compile_matcher(tokenizer: "LLTokenizer", source: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # llguidance's own limits on a step run out at masks that take under 10 ms.
    limits = LLParserLimits(
        max_items_in_row=20_000,  # an optional property has four
        step_lexer_fuel=500_000,
        step_max_items=200_000,
        verbose_errors=False,  # or an error holds the whole grammar
    )
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)


def matcher_error(matcher: "LLMatcher") -> str:
    """The matcher's error in words for the grammar's author, or an empty string."""
    error = matcher.get_error()
    if _LIMIT.search(error):
        return TOO_COMPLEX
    if "NoExtension" in error:
        return _DEAD_END
    return re.split("<non-verbose/>|<backtrace>", error)[0][:500].strip()


def time_masks(matcher: "LLMatcher") -> float:
    """Advances it by a few random tokens, and returns the CPU time of the slowest."""
    rng, slowest = random.Random(0), 0.0
    for _ in range(_TRIAL_TOKENS):
        began = time.thread_time()
        forbidden = matcher.compute_logit_bias().translate(b"\1" + bytes(255))
        if not matcher.is_stopped():
            token = forbidden.find(0, rng.randrange(len(forbidden)))
            matcher.consume_token(forbidden.find(0) if token < 0 else token)
        slowest = max(slowest, time.thread_time() - began)
        if matcher.is_stopped():
            break
    return slowest
