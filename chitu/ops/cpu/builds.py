"""Loads the extension that is built from csrc/. Neither it nor this module needs torch."""

import filecmp
import os
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

from chitu.errors import ChituError

Native = Any  # one instruction set's module, or anything that csrc/runtime/bindings.cpp binds

PANEL = 32  # outputs that lie side by side
CHUNK = 32  # inputs are padded to a multiple of this


def supported_builds() -> list[str]:
    """Those that this processor runs, best first. Raises ImportError if nothing was compiled."""
    return list(load_build("generic").supported_builds())


def choose_build(wanted: str | None) -> str:
    """`wanted` may name a build, or a family of them: avx512 is the best of avx512*."""
    builds = supported_builds()
    for build in builds:
        if not wanted or wanted in (build, build.partition("_")[0]):
            return build
    families = dict.fromkeys(build.partition("_")[0] for build in builds)
    raise ChituError(f"CHITU_CPU_ISA={wanted}: this processor runs {', '.join(families)}")


def chosen_build() -> str:
    """The best, unless CHITU_CPU_ISA asks for another."""
    return choose_build(os.environ.get("CHITU_CPU_ISA"))


@cache
def load_build(build: str) -> Native:
    """The installed one, unless CHITU_CPU_KERNELS names a folder of others."""
    name = f"chitu.ops.cpu._native_{build}"
    if folder := os.environ.get("CHITU_CPU_KERNELS"):
        if not (spec := PathFinder.find_spec(name, [folder])):
            raise ChituError(f"CHITU_CPU_KERNELS={folder} has no module _native_{build}")
    elif find_spec(name) or not (spec := PathFinder.find_spec(name, _installed_copies())):
        return import_module(name)
    assert spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def _installed_copies() -> list[str]:
    """Inside a clone, its sources hide what `pip install .` made of them, which has the kernels.
    Those take bare addresses, so they suit only the code that was installed with them."""
    here = Path(__file__).parent
    sources = [file.name for file in here.glob("*.py")]
    copies = [str(Path(entry, "chitu/ops/cpu")) for entry in sys.path]
    return [copy for copy in copies if filecmp.cmpfiles(here, copy, sources)[0] == sources]
