"""What only the whole suite has time for. `.ci/tools` installs its programs and large models."""

import shutil

import pytest
from huggingface_hub import try_to_load_from_cache

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def slow(*values):
    """Parameters that only `script/test.sh --all` takes."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def find_or_skip(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


def downloaded_or_skip(model):
    if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
        pytest.skip(f"{model} is large, and has not been downloaded")
