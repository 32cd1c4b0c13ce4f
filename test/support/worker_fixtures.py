"""Fixtures for the packages whose tests connect workers. Their conftest files import them."""

import pytest

from chitu.utils.sockets import KEY_VARIABLE
from support.checkpoints import save_checkpoint


@pytest.fixture(autouse=True, scope="package")
def key():
    """Or the first test would leave a key file in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEY_VARIABLE, "a key for the tests")
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=8192)
