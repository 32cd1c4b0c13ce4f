"""Settings that the benchmarks of a whole engine share."""

from dataclasses import replace

from chitu.config.schema import Config


def drafts_only_if_named(config: Config) -> Config:
    """Random or repeated prompts draw answers that a drafter foresees, and so would flatter it."""
    if config.infer.drafter == "auto" and config.infer.mtp_size == "auto":
        return replace(config, infer=replace(config.infer, mtp_size=1))
    return config
