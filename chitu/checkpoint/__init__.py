"""What a model is stored as. Only this package opens a checkpoint's files, and it needs no torch.

A new kind of checkpoint is a subclass of `Checkpoint` in a file of its own, and a line here.
"""

from chitu.checkpoint.base import Checkpoint
from chitu.checkpoint.hf import HFCheckpoint


def open_checkpoint(location: str, load_format: str = "auto") -> Checkpoint:
    """`location` is a folder or a Hub id. No weights are downloaded until they are asked for."""
    return HFCheckpoint(location, load_format)
