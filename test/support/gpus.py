"""Stand-ins for a GPU. Each is strict about one of the ways in which a GPU is not a CPU."""

import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from chitu.engine import executor, hardware
from chitu.ops.device import Device
from chitu.ops.gpu.device import Gpu, Interpreter
from chitu.utils.machine import ResourceLimit

aten = torch.ops.aten


class Late(Device):
    """A download holds garbage until somebody has waited for a later event."""

    is_async = True

    def __init__(self):
        self._coming, self.waits = [], 0

    def download(self, x):
        self._coming.append((torch.full_like(x, -7), x.clone()))
        return self._coming[-1][0]

    def record_event(self):
        coming, self._coming, device = self._coming, [], self

        class Event:
            def query(self):
                return True

            def synchronize(self):
                device.waits += 1
                for target, source in coming:
                    target.copy_(source)

        return Event()


class Taping(Late, Interpreter):
    """A replay repeats the very calls on the very tensors and runs no Python, as a graph does."""

    interpreting = threading.Lock()  # the interpreter serves one thread at a time

    def __init__(self):
        super().__init__()
        self.tape, self.replays = None, 0

    def do(self, call):
        if self.tape is None:
            call()
        else:
            self.tape.append(call)

    def launch(self, *arguments, **constants):
        def call():
            with self.interpreting:
                Interpreter.launch(self, *arguments, **constants)

        self.do(call)

    def call_on_host(self, work):
        self.do(work)

    def capture(self, forward):
        forward()
        self.tape = tape = []
        with _Recorder(tape):
            output = forward()
        self.tape = None

        def replay():
            self.replays += 1
            for call in tape:
                call()
            return output

        return replay


class _Recorder(TorchDispatchMode):
    def __init__(self, tape):
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = partial(func, *args, **kwargs or {})
        result = call()
        if func._schema.is_mutable:
            self._tape.append(call)
        elif not func.is_view and func.overloadpacket not in (aten.empty, aten.new_empty):
            self._tape.append(lambda: result.copy_(call()))
        return result


class TapedProcessGroup:
    """A process group whose collectives go on a GPU's tape."""

    def __init__(self, group, gpu):
        self._group, self._gpu = group, gpu

    def __getattr__(self, name):
        def start(*arguments):
            self._gpu.do(lambda: getattr(self._group, name)(*arguments).wait())
            return self

        return start

    def wait(self):
        pass


class Dataless(Gpu):
    """Its tensors have shapes and no values, so whatever would read one fails."""

    torch_device, bus_id = torch.device("meta"), "none"

    def __init__(self, arch="sm_90", processors=132):
        self.arch, self.processors = arch, processors
        self.events, self.free = [], 1 << 42  # what the host asked of it, in order

    def zeros(self, shape, dtype):
        return self.empty(shape, dtype)

    def upload(self, array):
        self.events.append("upload")
        with _disable_current_modes():
            return torch.from_numpy(array).to(self.torch_device)

    def download(self, x):
        self.events.append("download")
        return torch.zeros(x.shape, dtype=x.dtype)

    def record_event(self):
        events, number = self.events, self.events.count("event")
        events.append("event")

        class Event:
            def query(self):
                return False

            def synchronize(self):
                events.append(f"wait {number}")

        return Event()

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(x.is_meta for x in arguments if isinstance(x, torch.Tensor)), kernel
        self.events.append("launch")

    def capture(self, forward):
        forward()
        before = len(self.events)
        with no_waiting(captured=True):
            output = forward()
        assert set(self.events[before:]) <= {"launch", "collective"}
        self.events.append("capture")
        return lambda: self.events.append("replay") or output

    def memory(self):
        return ResourceLimit(self.free, "the test")


@contextmanager
def no_waiting(*, captured=False):
    """Rejects what makes the host wait for a GPU: reading a value, a shape that depends on one,
    and a copy that is not staged. A captured region may not touch the host's tensors at all."""
    with _NoPythonData(), _NoWaiting(captured):
        yield


class _NoPythonData(TorchFunctionMode):
    """Lists and arrays become tensors of the device before any op is dispatched."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            assert not result.is_meta, f"{func} has a stray CPU tensor"
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            listed = any(isinstance(each, list | range | np.ndarray) for each in index)
            assert not listed, "an index is a stray CPU tensor"
        return result


class _NoWaiting(TorchDispatchMode):
    def __init__(self, captured):
        super().__init__()
        self._captured = captured

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in given):
            reads = torch.Tag.data_dependent_output in func.tags
            reads |= (kwargs or {}).get("device") == torch.device("cpu")
            masks = func.overloadpacket in (aten.index, aten.index_put_, aten.index_put)
            if masks:
                shapes = any(x is not None and x.dtype == torch.bool for x in args[1])
            else:
                shapes = torch.Tag.dynamic_output_shape in func.tags
            assert not reads, f"{func} reads a value on the host"
            assert not shapes, f"{func} has a shape that depends on data"
        result = func(*args, **kwargs or {})
        tensors = given + [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        on_host = [x for x in tensors if not x.is_meta]
        allowed = not self._captured and len(on_host) == len(tensors)
        assert allowed or not on_host, f"{func} has a stray CPU tensor"
        return result


@contextmanager
def engines_on(make_gpu, device):
    """Engines that start meanwhile get such a GPU. Gives the list of those made."""
    gpus, real = [], (hardware._open_gpu, hardware._device_type)
    hardware._open_gpu = lambda *_: gpus.append(gpu := make_gpu()) or gpu
    hardware._device_type = lambda _: device
    dataless = device == "cuda"  # so no result can be checked
    try:
        with patch.object(executor, "check_collectives") if dataless else nullcontext():
            yield gpus
    finally:
        hardware._open_gpu, hardware._device_type = real
