"""The tokens that a request rules out: bad words, and all but those that it allows."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from chitu.ops.device import Device
from chitu.protocol.messages import Sampling


class Bans:
    """Those that always hold are one mask on the device, so a step costs the same for any."""

    def __init__(self, sampling: Sampling, device: Device, vocabulary: int) -> None:
        endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in sampling.bad_words:
            endings[word[:-1]].append(word[-1])
        self.allowed = np.full(vocabulary, not sampling.allowed_tokens)
        self.allowed[list(sampling.allowed_tokens)] = True
        self.allowed[endings.pop((), [])] = False
        self.mask = device.upload(self.allowed)
        self._endings = dict(endings)  # by the tokens before them
        self._sizes = set(map(len, endings))

    def endings(self, output: NDArray[np.int32]) -> list[int]:
        """The tokens that would complete a bad word of several."""
        if not self._sizes:
            return []
        latest = tuple(output[-max(self._sizes) :].tolist())
        return list({last for n in self._sizes for last in self._endings.get(latest[-n:], ())})
