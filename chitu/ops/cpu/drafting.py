"""A round of drafting on the native kernels: passes and sampling, with no Python between."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.cpu.builds import Native
from chitu.ops.cpu.native import Recording, native_rows
from chitu.ops.encoding import INTEGERS, Encoding
from chitu.ops.types import SAMPLING_ROW

GRADES = 8  # of confidence, by how far a draft's score is ahead of the runner-up's
COPY_ENCODING = Encoding("nibble", 64, torch.float16, levels=INTEGERS, has_offsets=True)


class DraftEdits(NamedTuple):
    """What changes each row's logits before a draft is sampled. All are float32."""

    bias: Tensor  # [rows, vocabulary], with -inf for a token that is ruled out
    counts: (
        Tensor  # the same shape: a token's count in the output, or -1 if the prompt lacks it too
    )
    penalties: Tensor  # [rows, 3]: for repetition, presence and frequency


@dataclass
class DraftRound:
    """A row for each request. Drafting goes on while the tokens to expect exceed the costs."""

    slots: list[int]
    positions: list[int]  # of each one's last known token
    limits: NDArray[np.int32]  # of drafts. They descend, so the rows that go on are the first ones
    params: NDArray[np.void]  # [rows, most drafts] of SAMPLING_ROW
    chances: NDArray[np.float32]  # [rows, GRADES + 1] of acceptance: by grade, and then on average
    row_cost: float
    forward_cost: float
    vocab_size: int
    logit_scale: float
    soft_cap: float
    edits: DraftEdits | None
    # The results, shaped as `params`. A draft of -1 was not made, or had no token to choose from.
    drafts: NDArray[np.int32] = field(init=False)
    grades: NDArray[np.int32] = field(init=False)
    reach: NDArray[np.float32] = field(init=False)  # [rows]: the chance that all so far are right

    def __post_init__(self) -> None:
        rows = len(self.slots)
        assert self.params.dtype == SAMPLING_ROW and self.params.shape == (rows, self.limits[0])
        assert self.chances.dtype == np.float32 and self.chances.shape == (rows, GRADES + 1)
        assert self.limits.dtype == np.int32 and self.limits[-1] > 0
        self.drafts = np.full(self.params.shape, -1, np.int32)
        self.grades = np.zeros(self.params.shape, np.int32)
        self.reach = np.ones(rows, np.float32)


class DraftLoop:
    """A recorded forward pass from tokens to logits, which is fed its own samples."""

    def __init__(
        self, native: Native, pool: Native, recording: Recording, inputs: Tensor, logits: Tensor
    ) -> None:
        assert not recording.is_interrupted
        self._native, self._pool, self._recording = native, pool, recording
        self._inputs, self._logits = inputs.numpy(), logits  # [rows, the model's vocabulary]

    def start(self, round: DraftRound, logits: Tensor) -> None:
        """`logits` are those after each row's last known token."""
        rows = len(round.slots)
        self._inputs[1:, :rows] = round.positions, round.slots
        self._logits[:rows] = logits

    def run(self, round: DraftRound, rows: int, depths: range) -> int:
        """Makes these drafts of the first `rows`. Returns how many have logits for another."""
        arrays = ("params", "drafts", "grades", "limits", "chances", "reach")
        edits = round.edits._asdict() if round.edits else dict.fromkeys(DraftEdits._fields)
        handle = self._native.DraftRound(
            **{name: getattr(round, name).ctypes.data for name in arrays},
            **{name: native_rows(self._native, tensor) for name, tensor in edits.items()},
            tokens=self._inputs[0].ctypes.data,
            positions=self._inputs[1].ctypes.data,
            logits=native_rows(self._native, self._logits[:, : round.vocab_size]),
            logit_scale=round.logit_scale,
            soft_cap=round.soft_cap,
            width=round.params.shape[1],
            row_cost=round.row_cost,
            forward_cost=round.forward_cost,
        )
        return int(self._pool.draft(self._recording.tape, handle, rows, depths.start, depths.stop))
