"""The periodic log line."""

import logging

from chitu.protocol.messages import Load

log = logging.getLogger(__name__)


class ProgressLog:
    """Sums up each `interval` seconds of work. An idle engine logs nothing."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._busy = 0.0
        self._last = Load()

    def note(self, load: Load, seconds: float) -> None:
        self._busy += seconds
        if self._busy < self._interval:
            return
        prompt = load.prompt_tokens - self._last.prompt_tokens
        cached = load.cached_tokens - self._last.cached_tokens
        read = load.prefilled_tokens - self._last.prefilled_tokens
        generated = load.generated_tokens - self._last.generated_tokens
        log.info(
            f"{read / self._busy:.1f} prompt and {generated / self._busy:.1f} output tokens/s; "
            f"{load.running} running, {load.waiting} waiting; cache {load.cache_usage:.1%} held; "
            f"prefix hit rate {cached / max(prompt, 1):.1%}"
        )
        self._busy, self._last = 0.0, load
