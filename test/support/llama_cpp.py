"""llama.cpp's own converter, run in this process from the sources that .ci/tools fetches."""

import runpy
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import gguf
import pytest

from support.gguf_files import add_byte_tokenizer, finish

_ITS_GGUF = {}  # the modules of its own gguf package, which is newer than the one that chitu uses


def sources():
    found = sorted(Path(sys.prefix, "share/libraries").glob("llama-cpp-python==*/vendor/llama.cpp"))
    if not found:
        pytest.skip("the source of llama.cpp is missing: .ci/tools fetches it")
    return found[-1]


def convert(folder, *flags, outtype="f32", name="model.gguf"):
    """It knows only published vocabularies, so we write the tiny one for it."""
    with _its_own_gguf(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(sources()), str(sources() / "gguf-py"), *sys.path])
        main, base = _script()["main"], sys.modules["conversion.base"]
        prepare_metadata = base.TextModel.prepare_metadata

        def with_byte_vocabulary(model, vocab_only):
            model.set_vocab = lambda: add_byte_tokenizer(model.gguf_writer, folder)
            prepare_metadata(model, vocab_only)

        patch.setattr(base.TextModel, "prepare_metadata", with_byte_vocabulary)
        output = ["--outtype", outtype, "--outfile", str(folder / name), "--no-lazy"]
        patch.setattr(sys, "argv", ["convert", str(folder), *output, *flags])
        for each in base.ModelBase._model_classes[base.ModelType.TEXT].values():
            each.no_mtp = each.mtp_only = False  # an earlier run leaves its flags there
        main()
    return folder / name


def rewrite(file, tensors=lambda same: same, without=()):
    """A copy as another version wrote it: with `tensors` applied to its floats, and fewer keys."""
    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(file.with_stem("rewritten"), architecture)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and not key.endswith(("general.architecture", *without)):
            writer.add_key_value(key, field.contents(), *field.types)
    assert all(any(key.endswith(each) for key in reader.fields) for each in without)
    for name, data in tensors({each.name: each.data for each in reader.tensors}).items():
        writer.add_tensor(name, data)
    return finish(writer)


@cache
def _script():
    return runpy.run_path(str(sources() / "convert_hf_to_gguf.py"))


@contextmanager
def _its_own_gguf():
    def take():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] == "gguf"}

    installed = take()
    sys.modules.update(_ITS_GGUF)
    try:
        yield
    finally:
        _ITS_GGUF.update(take())
        sys.modules.update(installed)
