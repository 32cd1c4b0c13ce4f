"""What the runner knows of each running request."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chitu.protocol.messages import Logprob, Request
from chitu.protocol.step import Seating


@dataclass(slots=True)
class Seat:
    number: int
    request: Request
    buffer: NDArray[np.int32]  # room for the prompt and the whole output
    length: int
    prompt_logprobs: list[Logprob] | None  # so far; None if there are none to compute

    @classmethod
    def take(cls, seating: Seating) -> "Seat":
        request = seating.request
        known = request.prompt + seating.generated
        buffer = np.empty(len(request.prompt) + request.max_tokens + 1, np.int32)
        buffer[: len(known)] = known
        return cls(seating.seat, request, buffer, len(known), [] if seating.score_prompt else None)

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self.buffer[: self.length]

    @property
    def generated(self) -> NDArray[np.int32]:
        return self.buffer[len(self.request.prompt) : self.length]

    def append(self, token: int) -> None:
        self.buffer[self.length] = token
        self.length += 1
