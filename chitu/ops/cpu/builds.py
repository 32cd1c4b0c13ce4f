"""Chooses among the builds of csrc/, one for each instruction set."""

import os
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any

from chitu.errors import ChituError

Native = Any  # a build's module; csrc/module.cpp has what is in it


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


@cache
def load_build(build: str) -> Native:
    """The installed one, unless CHITU_CPU_KERNELS names a folder of others."""
    name = f"chitu.ops.cpu._native_{build}"
    if not (folder := os.environ.get("CHITU_CPU_KERNELS")):
        return import_module(name)
    if not (spec := PathFinder.find_spec(name, [folder])) or not spec.loader:
        raise ChituError(f"CHITU_CPU_KERNELS={folder} has no module _native_{build}")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def native_dtype(native: Native, dtype: object) -> Native:
    """For a torch dtype, or the name of a code."""
    return native.DType[str(dtype).removeprefix("torch.")]
