"""What only the whole suite has time for. `.ci/tools` installs its programs and large models."""

import os
import shutil

import pytest
from huggingface_hub import try_to_load_from_cache

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EVERYTHING = bool(os.environ.get("TEST_EVERYTHING"))
REPEAT = "other cases cover the same code: TEST_EVERYTHING=1 runs this one too"


def slow(*values):
    """Parameters that only `script/test.sh --all` takes."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def repeats(*cases):
    """Parameters that only TEST_EVERYTHING=1 takes. A tuple has a value for each argument."""
    marks = [pytest.mark.slow, pytest.mark.skipif(not EVERYTHING, reason=REPEAT)]
    return [pytest.param(*c if isinstance(c, tuple) else [c], marks=marks) for c in cases]


def find_or_skip(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


def downloaded_or_skip(model):
    if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
        pytest.skip(f"{model} is large, and has not been downloaded")
