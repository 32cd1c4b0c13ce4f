"""The periodic log line."""

import logging

from chitu.config.schema import MetricsConfig
from chitu.protocol.messages import Load

log = logging.getLogger(__name__)


class ProgressLog:
    """Sums up each stretch of work. An idle engine logs nothing."""

    def __init__(self, config: MetricsConfig) -> None:
        self._config = config
        self._steps, self._last = 0, Load()
        self._last_phases: dict[str, float] = {}

    def note(self, load: Load, phases: dict[str, float]) -> None:
        """After each step. `phases` has the seconds that each has taken so far."""
        self._steps += 1
        config, busy = self._config, sum(phases.values()) - sum(self._last_phases.values())
        if self._steps < config.log_steps if config.log_steps else busy < config.log_interval:
            return
        prompt = load.prompt_tokens - self._last.prompt_tokens
        cached = load.cached_tokens - self._last.cached_tokens
        read = load.prefilled_tokens - self._last.prefilled_tokens
        generated = load.generated_tokens - self._last.generated_tokens
        line = (
            f"{read / busy:.1f} prompt and {generated / busy:.1f} output tokens/s; "
            f"{load.running} running, {load.waiting} waiting; cache {load.cache_usage:.1%} held; "
            f"prefix hit rate {cached / max(prompt, 1):.1%}"
        )
        if config.log_phases:
            spent = {name: total - self._last_phases.get(name, 0) for name, total in phases.items()}
            each = [f"{name} {1000 * seconds / self._steps:.2f}" for name, seconds in spent.items()]
            line += f"; ms a step: {', '.join(each)}"
        log.info(line)
        self._steps, self._last, self._last_phases = 0, load, phases.copy()
