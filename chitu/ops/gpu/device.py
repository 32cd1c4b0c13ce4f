"""A GPU, and a stand-in for one on Triton's interpreter."""

from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.device import Device, DeviceEvent
from chitu.utils.machine import ResourceLimit

COUNTERS = 4096  # tiles of a product that can be split


class Gpu(Device):
    is_async = True
    arch: str  # as in sm_90 or gfx942
    processors: int  # SMs, or compute units
    batch_invariant = False  # kernels sum in one order, whatever the size of a step
    on_launch: Callable[[Any], object] = id  # a check replaces it, to see each kernel

    @property
    def capability(self) -> int:
        """90 for sm_90, and 0 for AMD's."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def has_fp8(self) -> bool:
        """The kind that checkpoints have, in its matrix units. That of gfx942 is another."""
        return self.capability >= 89

    @cached_property
    def options(self) -> dict[str, bool]:
        """Of every launch. From sm_90 on, a kernel starts while the one before it is finishing."""
        fusion = {"enable_fp_fusion": True}  # Triton means to change its default
        return fusion | ({"launch_pdl": True} if self.capability >= 90 else {})

    @cached_property
    def counters(self) -> Tensor:
        """For a kernel's programs to find which of them finishes last. It leaves them at zero."""
        return self.zeros((COUNTERS,), torch.int32)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def stage(self, array: NDArray[Any]) -> Tensor:
        """Still on the host, but where the GPU can fetch it without the host's help."""
        return torch.from_numpy(array)

    def copy_in(self, target: Tensor, source: Tensor) -> None:
        """From the host. Threads may call it at once."""
        target.copy_(source)

    def host_buffer(self, size: int) -> Tensor:
        """Of int32, which a graph can copy to and from."""
        return torch.empty(size, dtype=torch.int32)

    def call_on_host(self, work: Callable[[], None]) -> None:
        """Calls `work` once the device has done all before it. So does every replay of a graph."""
        work()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if all(grid):
            self.on_launch(kernel)
            kernel[grid](*arguments, **constants, **self.options)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures a graph, and gives the function that replays it."""
        raise NotImplementedError

    def memory(self) -> ResourceLimit:
        """The memory that is free now."""
        raise NotImplementedError

    def release(self) -> None:
        """Gives back the memory of tensors and graphs that are gone."""


class Interpreter(Gpu):
    """It takes an H100's tiles and pads as for a graph, but it only ever computes directly."""

    arch, processors = "sm_90", 4

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return forward


class CudaGpu(Gpu):
    """torch calls ROCm's devices cuda too."""

    def __init__(self, number: int) -> None:
        if number >= (count := torch.cuda.device_count()):
            raise ChituError(
                f"a rank needs GPU {number}, and this node shows {count}: use fewer ranks, or see "
                "infer.device_ids and CUDA_VISIBLE_DEVICES"
            )
        self.torch_device = torch.device("cuda", number)
        torch.cuda.set_device(self.torch_device)
        matmul = torch.backends.cuda.matmul  # or cuBLAS may add partial sums in 16 bits
        matmul.allow_bf16_reduced_precision_reduction = False
        matmul.allow_fp16_reduced_precision_reduction = False
        about: Any = torch.cuda.get_device_properties(self.torch_device)
        self.name, self.processors = about.name, about.multi_processor_count
        self.arch = f"sm_{about.major}{about.minor}"
        if torch.version.hip:
            self.arch = about.gcnArchName.partition(":")[0]
        elif self.capability < 80:
            raise ChituError(
                f"{self.name} is {self.arch}, and chitu needs sm_80 or later: use infer.device=cpu"
            )
        self.bus_id = (
            f"{about.pci_domain_id:04x}:{about.pci_bus_id:02x}:{about.pci_device_id:02x}.0"
        )
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._capturing = torch.cuda.Stream()
        # Of the capture under way: graphs, with the host's work between them.
        self._pieces: list[Callable[[], None]] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None  # begun, and not ended

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)

    def stage(self, array: NDArray[Any]) -> Tensor:
        # torch's pool of pinned buffers reuses one only when its copy is over.
        return torch.from_numpy(array).pin_memory()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self.stage(array).to(self.torch_device, non_blocking=True)

    def copy_in(self, target: Tensor, source: Tensor) -> None:
        pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        target.copy_(pinned.copy_(source), non_blocking=True)

    def host_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.int32, pin_memory=True)

    def call_on_host(self, work: Callable[[], None]) -> None:
        def wait_and_work() -> None:
            torch.cuda.current_stream().synchronize()
            work()

        if self._pieces is None:
            wait_and_work()
            return
        self._end_graph()
        self._pieces.append(wait_and_work)
        self._begin_graph(self._pieces)

    def download(self, x: Tensor) -> Tensor:
        pinned = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
        return pinned.copy_(x, non_blocking=True)

    def record_event(self) -> DeviceEvent:
        event = torch.cuda.Event()
        event.record()
        return event

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # A graph can hold no compiling, stacking or NCCL set-up, so a warm-up pass comes first.
        # It takes another stream, as a graph frees the cuBLAS workspace of its own when it goes.
        if self._graph:
            raise ChituError(
                "torch can't go on after a failed capture: turn off the library that the log names"
            )
        forward()
        self.release()  # while it captures, torch can't free what it has cached
        pieces: list[Callable[[], None]] = []
        self._pieces = pieces
        with torch.cuda.stream(self._capturing):
            self._begin_graph(pieces)
            try:
                output = forward()
            finally:
                self._pieces = None
                self._end_graph()

        def replay(_keep_alive: object = forward) -> Tensor:
            for piece in pieces:
                piece()
            return output

        return replay

    def _begin_graph(self, pieces: list[Callable[[], None]]) -> None:
        pool = next((each.pool() for each in self._graphs), None)
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog queries its events from a thread of its own.
        self._graph.capture_begin(pool, capture_error_mode="thread_local")
        pieces.append(self._graph.replay)

    def _end_graph(self) -> None:
        assert self._graph
        self._graph.capture_end()
        self._graphs.add(self._graph)
        self._graph = None

    def memory(self) -> ResourceLimit:
        return ResourceLimit(torch.cuda.mem_get_info()[0], f"the free memory of {self.name}")

    def release(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
