"""How many tokens a step may compute: a chunk of prompts, and each running request's next ones."""

from chitu.config.schema import JUMP, InferConfig
from chitu.protocol.messages import Request

AUTO_LEAST = 32  # fewer cost as much, as the weights must be read anyway
AUTO_SECONDS = 0.3  # for a step that other users are waiting on


class Budget:
    def __init__(self, config: InferConfig, max_seq_len: int) -> None:
        setting = config.prefill_chunk_size
        self._drafts = config.mtp_size - 1
        self.most_drafts = max(self._drafts, JUMP if config.jump_forward else 0)
        self.splits = setting is not None  # whether a prompt may take several steps
        self.most = config.chunk or max_seq_len
        self._adapts = setting == "auto" and config.device != "cuda"  # there, any chunk is quick
        self._shared = 2 * AUTO_LEAST if self._adapts else self.most

    def drafts(self, request: Request) -> int:
        return self.most_drafts if request.grammar else self._drafts

    def tokens(self, *, decoding: bool) -> int:
        return self._shared if decoding else self.most

    def observe(self, tokens: int, seconds: float) -> None:
        """Follows the measured speed, which depends on model, machine and context length."""
        if self._adapts and tokens and seconds > 0:
            fitting = int(tokens * AUTO_SECONDS / seconds)
            # A quick step on a few tokens understates the speed, so it never lowers the budget.
            if seconds > AUTO_SECONDS or fitting > self._shared:
                self._shared = min(max(fitting, AUTO_LEAST), self.most)
