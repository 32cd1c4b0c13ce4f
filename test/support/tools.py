"""Outside programs and large models that some tests need. `.ci/tools` installs them."""

import shutil

import pytest
from huggingface_hub import try_to_load_from_cache

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def find_or_skip(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


def downloaded_or_skip(model):
    if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
        pytest.skip(f"{model} is large, and has not been downloaded")
