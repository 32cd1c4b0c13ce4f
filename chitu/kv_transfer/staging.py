"""GPU memory that a network card reads and writes, so that KV need not pass through the host."""

import logging
from bisect import insort
from collections.abc import Callable

import torch
from torch import Tensor

from chitu.kv_transfer.transports import DeviceBytes, MooncakeTransport, TransferError
from chitu.ops.device import Device, DeviceEvent

log = logging.getLogger(__name__)

SETTING = "dp_config.router.pd_disaggregation.mooncake_gpu_fraction"
_ALIGNMENT = 256
_PROBE_BYTES = 4096


class StagingBuffer:
    """One tensor, registered once and lent out in blocks. Only the runner's thread may call it.

    The card knows nothing of streams. So it never sees memory that torch's allocator may reuse,
    and a block is lent again only after the work that was queued on it has completed.
    """

    def __init__(self, device: Device, size: int) -> None:
        self._device, self._data = device, device.zeros((size,), torch.uint8)
        device.record_event().synchronize()  # or the zeros could land on fetched bytes
        self.whole = DeviceBytes(self._data.data_ptr(), size)
        self._lent: list[DeviceBytes] = []  # by address
        self._freed: dict[DeviceBytes, tuple[DeviceEvent, Callable[[], bool]]] = {}
        self._has_overflowed = False

    def allocate(self, size: int) -> DeviceBytes | None:
        """The first gap that fits, or None if the bytes must go through host memory."""
        if not size:
            return None
        for block, (event, is_idle) in list(self._freed.items()):
            if event.query() and is_idle():
                del self._freed[block]
                self._lent.remove(block)
        start = self.whole.address
        for block in [*self._lent, self.whole[len(self.whole) :]]:
            if start + size <= block.address:
                insort(self._lent, found := DeviceBytes(start, size), key=lambda each: each.address)
                return found
            start = block.address + block.size + -block.size % _ALIGNMENT
        log.log(
            logging.DEBUG if self._has_overflowed else logging.WARNING,
            "%d bytes of KV go through host memory, as the GPU's staging buffer of %d bytes has no "
            "room for them: see %s",
            *(size, len(self.whole), SETTING),
        )
        self._has_overflowed = True
        return None

    def free(self, block: DeviceBytes, is_idle: Callable[[], bool] = lambda: True) -> None:
        """`is_idle` tells whether the card has stopped writing to it."""
        self._freed[block] = self._device.record_event(), is_idle

    def tensor(self, block: DeviceBytes) -> Tensor:
        return self._data[block.address - self.whole.address :][: block.size]


def open_staging(device: Device, transport: MooncakeTransport, size: int) -> StagingBuffer | None:
    """None, with the reason in the log, unless Mooncake proves that it can read and write it."""
    try:
        if size < 2 * _PROBE_BYTES:
            raise TransferError(f"{SETTING} leaves no room")
        transport.require_gpu_direct()
        staging = StagingBuffer(device, size)
        transport.register_device_memory(staging.whole)
        _probe(device, transport, staging)
    except (TransferError, torch.OutOfMemoryError) as error:
        log.warning("KV transfers go through host memory: %s", error)
        return None
    log.info("KV transfers go through a staging buffer of %d MiB on the GPU", size >> 20)
    return staging


def _probe(device: Device, transport: MooncakeTransport, staging: StagingBuffer) -> None:
    """Has Mooncake copy the buffer's first bytes to its end. A failure unregisters the buffer."""
    first, last = staging.whole[:_PROBE_BYTES], staging.whole[-_PROBE_BYTES:]
    pattern = (torch.arange(_PROBE_BYTES) % 251 + 1).byte()
    staging.tensor(first).copy_(device.upload(pattern.numpy()))
    device.record_event().synchronize()
    try:
        transport.copy(first, last)
        arrived = device.download(staging.tensor(last))
        device.record_event().synchronize()
        if not arrived.equal(pattern):
            raise TransferError("Mooncake's trial copy within GPU memory arrived damaged")
    except TransferError:
        transport.unregister_device_memory(staging.whole)
        raise
