"""What chitu must know of an attention library, to use it or to say why not."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch

from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.lookup import Attend
from chitu.ops.interface import Heads


@dataclass(frozen=True)
class Job:
    """The attention that a rank needs."""

    card: Gpu
    heads: Heads
    dtype: torch.dtype
    cache_dtype: torch.dtype
    page_size: int
    drafts_on_device: bool  # so the host does not know a decoding request's length

    @property
    def on_latents(self) -> bool:
        return self.heads.values.start == 0

    @property
    def value_like_key(self) -> bool:
        return self.heads.values == range(self.heads.key, 2 * self.heads.key)


@dataclass(frozen=True)
class Library:
    module: str
    install: str  # the command
    needs: Callable[[Job], dict[str, bool]]  # each of its conditions, and whether that is met
    # For decoding, and for reading prompts. Where it has none, Triton's serves.
    kernels: Callable[[ModuleType, Job], tuple[Attend | None, Attend | None]]
