"""All-reduce by torch's kernels over symmetric memory, where GPUs read one another's buffers."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import _symmetric_memory as symmetric_memory

from chitu.errors import ChituError
from chitu.ops.device import Device

ONE_SHOT_BYTES = 128 << 10  # up to which every rank reads all of every buffer, as Inductor has it
BUFFER_BYTES = 8 << 20  # beyond which bandwidth matters more than latency, so NCCL takes over


class SymmetricAllReduce:
    """For 2, 4 or 8 GPUs of one node, in bfloat16 or float32."""

    def __init__(self, store: dist.Store, name: str, index: int, size: int, device: Device) -> None:
        # torch finds a group by name, and takes only its store. Its versions look in two places.
        self._name, self._group = name, dist.ProcessGroup(store, index, size)
        c10d._register_process_group(dist.distributed_c10d.GroupName(name), self._group)
        c10d._SymmetricMemory.set_group_info(name, index, size, store)
        try:
            place = device.torch_device
            self._buffer = symmetric_memory.empty(BUFFER_BYTES, dtype=torch.uint8, device=place)
            symmetric_memory.rendezvous(self._buffer, dist.distributed_c10d.GroupName(name))
        except RuntimeError as error:
            raise ChituError(
                f"infer.symmetric_memory=true needs GPUs that can map each other's memory: {error}"
            ) from None

    def takes(self, x: Tensor) -> bool:
        """It depends only on the size, so all ranks agree."""
        return 0 < x.nbytes <= BUFFER_BYTES and x.nbytes % 16 == 0

    def __call__(self, x: Tensor) -> None:
        """In place. A kernel ends only when every rank has read, so the buffer is then free."""
        shared, ops = self._buffer[: x.nbytes].view(x.dtype).view(x.shape), torch.ops.symm_mem
        if x.nbytes <= ONE_SHOT_BYTES:
            ops.one_shot_all_reduce_copy_out(shared, x, "sum", self._name, x)
        else:
            ops.two_shot_all_reduce_out(shared.copy_(x), "sum", self._name, x)
