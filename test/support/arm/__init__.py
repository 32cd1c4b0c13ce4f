"""Runs the Arm builds under qemu-user, for tests whose Python and torch stay on the host.

The modules are cross-compiled by the project's own CMakeLists.txt, and loaded by an Arm Python
(`guest.py`). It is sent every call, and reaches the tensors by their addresses (`python.cpp`).
"""

import os
import pickle
import subprocess
import weakref
from contextlib import contextmanager
from io import BytesIO
from itertools import count
from pathlib import Path
from threading import Lock

from support.arm.cross import EVERYTHING, LIBRARIES, ROOT, SYSROOT, compiled, missing

__all__ = ["CHECKED", "emulated", "missing"]

CHECKED = ["generic@cortex-a53", "neon_bf16@max", *["neon_dot@neoverse-n1"] * EVERYTHING]
_GAP = 32 << 30  # of addresses, for either process to grow into


@contextmanager
def emulated(build, core):
    """What stands in for the build's module."""
    python, module = compiled(build)
    variables = {"LD_LIBRARY_PATH": ":".join(map(str, LIBRARIES)), "PYTHONHOME": ROOT / "usr"}
    command = ["qemu-aarch64", "-cpu", core, "-L", SYSROOT]
    command += [word for name, value in variables.items() for word in ("-E", f"{name}={value}")]
    command += [python, "-S", Path(__file__).with_name("guest.py"), module]
    with open("/proc/self/mem", "r+b", 0) as memory:  # noqa: PTH123
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [memory.fileno()]}
        for _ in range(20):
            with subprocess.Popen([*command, str(memory.fileno())], **pipes) as process:
                pickle.load(process.stdout)  # it is ready
                if _lies_apart(process.pid):
                    yield _Remote(_Guest(process), 0)
                    return
    raise RuntimeError("qemu's addresses keep meeting ours: is their randomization turned off?")


def _lies_apart(pid):
    """At an address that qemu uses itself, the kernels would find its memory in place of ours."""

    def spans(process):
        lines = Path(f"/proc/{process}/maps").read_text().splitlines()
        wanted = [line for line in lines if not line.endswith(("[stack]", "[vsyscall]"))]
        wanted = [line for line in wanted if "[vdso" not in line and "[vvar" not in line]
        return [[int(edge, 16) for edge in line.split()[0].split("-")] for line in wanted]

    ours = spans(os.getpid())
    return not any(a - _GAP < d and c < b + _GAP for a, b in spans(pid) for c, d in ours)


class _Guest:
    def __init__(self, process):
        self._process, self._lock, self._numbers, self._dropped = process, Lock(), count(1), []

    def call(self, function, args, kwargs):
        with self._lock:
            number, dropped = next(self._numbers), [self._dropped.pop() for _ in self._dropped[:]]
            pickler = pickle.Pickler(message := BytesIO())
            pickler.persistent_id = lambda x: x._address if isinstance(x, _Remote) else None
            pickler.dump((number, dropped, function, args, kwargs))
            self._process.stdin.write(message.getvalue())
            self._process.stdin.flush()
            kind, value = pickle.load(self._process.stdout)
        if kind == "error":
            raise value
        if kind == "kept":
            weakref.finalize(value := _Remote(self, number), self._dropped.append, number)
        return value


class _Remote:
    """An object of the guest's, by its number, or something that is reached from one by names."""

    def __init__(self, guest, number, names=(), owner=None):
        self._guest, self._address, self._owner = guest, (number, names), owner

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        number, names = self._address
        return _Remote(self._guest, number, (*names, name), self)

    __getitem__ = __getattr__  # of an enum

    def __call__(self, *args, **kwargs):
        return self._guest.call(self, args, kwargs)

    def __bool__(self):
        return self._guest.call(bool, [self], {})
