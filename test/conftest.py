import gc
import os
from copy import deepcopy
from pathlib import Path

import pytest

from chitu.config import compose as config_compose

# These are read as the libraries are imported. Threads that spin while they wait would fight the
# other test process for the cores.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}

# Imports and models make many objects that live on, which each collection would walk again.
gc.set_threshold(200_000)

# TEST_ON_GPU=1 runs test/ops/gpu on a GPU. Most other tests are of promises that only a CPU keeps.
if not os.environ.get("TEST_ON_GPU"):
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    """All that needs Triton is slow, and so is all that needs a server with trained weights."""
    for item in items:
        folders = item.path.relative_to(item.config.rootpath).parts
        if "gpu" in folders or ("server" in folders and "smollm" in item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Keeps what quant=int4 caches out of the user's folder. Downloads stay where they are."""
    real = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    os.environ.setdefault("HF_HOME", str(real / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_finish():
    """Spares every later collection of garbage the objects of torch and transformers."""
    gc.freeze()


def pytest_runtest_logfinish():
    """Frees the test's engines, whose few objects hold much memory, without a full collection."""
    gc.collect(1)


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def composed_configs():
    """Hydra takes a tenth of a second, and a thousand tests start from the same few trees."""
    compose, trees = config_compose._compose, {}

    def remembering(file, folder, choices):
        if file != config_compose.BUILT_IN or folder:
            return compose(file, folder, choices)
        if (key := tuple(choices.items())) not in trees:
            trees[key] = compose(file, folder, choices)
        return deepcopy(trees[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config_compose, "_compose", remembering)
        yield trees
