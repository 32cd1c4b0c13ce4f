import pytest

from support.checkpoints import save_checkpoint
from support.server import SMOLLM, Server


def pytest_configure(config):
    # The SDK marks the completions route as deprecated.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:support.server")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """With room for streams that last until a test ends them."""
    return save_checkpoint(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=16384)


@pytest.fixture(scope="session")
def tiny(checkpoint):
    with Server(checkpoint, "infer.max_reqs=4", "infer.max_seq_len=16384") as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def smollm():
    with Server(SMOLLM, "infer.max_reqs=4", "infer.max_seq_len=1024") as server:
        yield server.ready()
        assert "Traceback" not in server.log
