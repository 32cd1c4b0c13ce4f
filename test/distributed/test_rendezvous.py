"""The ranks' store, between real processes."""

import shutil
import subprocess
import sys

import pytest

from chitu.config.layout import RankInfo
from chitu.distributed.rendezvous import rendezvous_with

OTHER_RANK = """
import sys
from chitu.config.layout import RankInfo
from chitu.distributed.rendezvous import rendezvous_with

store = rendezvous_with(RankInfo(1, 2, folder=sys.argv[1]), 2, {}, 30).store
store.set("answer", store.get("question") + b"!")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL, which needs this, runs only on Linux")
def test_the_store_outlives_its_folder(tmp_path):
    (folder := tmp_path / "job").mkdir()
    with subprocess.Popen([sys.executable, "-c", OTHER_RANK, folder]) as other:
        store = rendezvous_with(RankInfo(0, 2, folder=str(folder)), 2, {}, 30).store
        shutil.rmtree(folder)  # as the launcher does once the ranks are ready
        assert not store.check(["answer"])
        store.set("question", "still there")
        assert store.get("answer") == b"still there!"
    assert other.returncode == 0 and not any(tmp_path.iterdir())
