"""Chooses among the builds of csrc/, one for each instruction set."""

from importlib import import_module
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


def load_build(build: str) -> Native:
    return import_module(f"chitu.ops.cpu._native_{build}")


def native_dtype(native: Native, dtype: object) -> Native:
    """For a torch dtype, or the name of a code."""
    return native.DType[str(dtype).removeprefix("torch.")]
