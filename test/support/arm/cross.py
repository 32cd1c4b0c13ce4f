"""Cross-compiles for Arm, into build/. `.ci/tools` runs this file, so that no test waits for it."""

import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

EVERYTHING = bool(os.environ.get("TEST_EVERYTHING"))
COMPILER, SYSROOT = "aarch64-linux-gnu-g++", "/usr/aarch64-linux-gnu"
ROOT = Path(sys.prefix, "share/arm64")  # where .ci/tools unpacks Debian's Python
LIBRARIES = [ROOT / "usr/lib/aarch64-linux-gnu", ROOT / "lib/aarch64-linux-gnu"]

_PYTHON = LIBRARIES[0] / f"libpython{sysconfig.get_python_version()}.so.1.0"
_PROJECT = Path(__file__).parents[3]
_LEVEL = "-O3" if EVERYTHING else "-O1"
_FOLDER = _PROJECT / f"build/arm{_LEVEL}"
_PATH = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


def missing():
    """Why the Arm builds can't be run here, or None."""
    for program in (COMPILER, "qemu-aarch64", "cmake", "ninja"):
        if not shutil.which(program, path=_PATH):
            return f"{program} is not on PATH"
    if not _PYTHON.exists():
        return f"there is no Arm Python at {_PYTHON}"
    if os.environ.get("CHITU_CPU_KERNELS"):
        return "CHITU_CPU_KERNELS names other kernels"
    return None


@cache
def compiled(build):
    """The Arm Python and the build's module, both up to date."""
    _FOLDER.mkdir(parents=True, exist_ok=True)
    python, source = _FOLDER / "python", Path(__file__).with_name("python.cpp")
    with (_FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (_FOLDER / "build.ninja").exists():
            _configure()
        _run("ninja", "-C", _FOLDER, f"-j{os.cpu_count()}", f"_native_{build}")
        if not python.exists() or python.stat().st_mtime < source.stat().st_mtime:
            options = ["-std=c++20", "-O2", "-I", sysconfig.get_path("include"), "-o", python]
            _run(COMPILER, *options, source, _PYTHON, "-Wl,--allow-shlib-undefined")
    [module] = _FOLDER.glob(f"_native_{build}.*so")
    return python, module


def _configure():
    """The host's Python lends its headers, which are the same for every 64-bit Linux."""
    import nanobind

    (launcher := _FOLDER / "launcher").write_text(f'#!/bin/sh\nexec "$@" {_LEVEL}\n')
    launcher.chmod(0o755)
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": COMPILER,
        "CMAKE_CXX_COMPILER_LAUNCHER": launcher,
        "Python_EXECUTABLE": sys.executable,
        "Python_INCLUDE_DIR": sysconfig.get_path("include"),
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    _run(
        "cmake",
        "-GNinja",
        "-S",
        _PROJECT,
        "-B",
        _FOLDER,
        *(f"-D{k}={v}" for k, v in settings.items()),
    )


def _run(*command):
    subprocess.run(command, check=True, env=os.environ | {"PATH": _PATH})


if __name__ == "__main__" and not missing():
    compiled("generic"), compiled("neon_bf16")
