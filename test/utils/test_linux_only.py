"""A port to another system should have only one module and one header to change."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
IN_PYTHON = (
    r"""["']/(proc|sys|dev/shm)\b|\bsched_[gs]et|\b(memfd_create|eventfd|pidfd_|timerfd_|epoll)"""
    r"|\b(prctl|madvise|mallopt|malloc_trim|posix_f|sendfile|O_DIRECT\b|O_TMPFILE|MAP_POPULATE|CDLL)"
    r"|\bTCP_(INFO|CORK|QUICKACK|USER_TIMEOUT)|SO_PEERCRED|GLIBC_"
)
IN_CPP = (
    r'"/(proc|sys)/|__linux__|__APPLE__|\b(syscall|futex|getauxval|madvise|prctl|sched_\w+)\('
    r"|#include <(sys/|linux/|asm/|unistd|sched|pthread|malloc|fcntl)"
)


@pytest.mark.parametrize(
    ("home", "suffixes", "calls"),
    [("chitu/utils/machine.py", [".py"], IN_PYTHON), ("csrc/runtime/os.h", [".h", ".cpp"], IN_CPP)],
    ids=["Python", "C++"],
)
def test_linux_only_calls_are_in_one_file(home, suffixes, calls):
    files = (path for path in (ROOT / Path(home).parts[0]).rglob("*") if path.suffix in suffixes)
    found = [str(path.relative_to(ROOT)) for path in files if re.search(calls, path.read_text())]
    assert found == [home]
