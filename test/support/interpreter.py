"""Spares Triton's interpreter the chores that change no result, which are most of its time."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import triton.language as tl
from triton.runtime import interpreter


@contextmanager
def without_chores():
    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, quicker in [
            (interpreter.InterpretedFunction, "__call__", _patching_once),
            (interpreter, "_get_np_dtype", _remembering_dtypes),
            (interpreter, "_convert_float", _shifting_bfloat16),
            (tl.block_type, "__init__", _remembering_block_types),
            (tl.tensor, "__init__", _remembering_shapes),
        ]:
            patch.setattr(owner, name, quicker(getattr(owner, name)))
        # It works out overflow checks, which it then drops unless it is debugging.
        options = replace(builder.options, sanitize_overflow=builder.options.debug)
        patch.setattr(builder, "options", options)
        yield


def _patching_once(call):
    """It patches the language anew at every call of a helper, though a launch has done so."""
    patched_modules = set()

    def quicker(helper, *args, **kwargs):
        if helper.fn.__module__ in patched_modules:
            return helper.rewrite()(*args, **kwargs)
        patched_modules.add(helper.fn.__module__)
        return call(helper, *args, **kwargs)

    return quicker


def _remembering_dtypes(look_up):
    known = {}

    def quicker(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    return quicker


def _shifting_bfloat16(convert):
    """A bfloat16 is the upper half of a float32. Triton takes both apart, field by field."""

    def quicker(x, source, target, rounding):
        if source.is_bf16() and target.is_fp32():
            return x.view(np.uint16).astype(np.uint32) << 16
        if source.is_fp32() and target.is_bf16() and rounding is None:
            return (x.view(np.uint32) >> 16).astype(np.uint16)
        return convert(x, source, target, rounding)

    return quicker


def _remembering_block_types(build):
    """Every operation builds and checks the type of its result, and a kernel has only a few."""
    known = {}

    def quicker(self, element_ty, shape):
        sides = [getattr(side, "value", side) for side in getattr(shape, "values", shape)]
        if (key := (element_ty.name, *sides, *map(type, sides))) in known:
            vars(self).update(known[key], element_ty=element_ty)
        else:
            build(self, element_ty, shape)
            known[key] = dict(vars(self))

    return quicker


def _remembering_shapes(build):
    known = {}

    def quicker(self, handle, type):
        if type.name in known:  # a block's name has its shape in it
            vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)
        else:
            build(self, handle, type)
            known[type.name] = vars(self) | {"handle": None}

    return quicker
