"""Outside programs that some tests need. `.ci/tools` installs them."""

import shutil

import pytest


def find_or_skip(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")
