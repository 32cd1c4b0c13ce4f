"""script/setup.sh with the real pip, on a stand-in project and local indexes."""

import io
import os
import shutil
import subprocess
import sys
import threading
import venv
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zipfile import ZipFile

import pip
import pytest

from support.server import free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        Path("/dev/nvidiactl").exists() or shutil.which("sinfo") or sys.version_info >= (3, 15),
        reason="setup.sh takes another path with a GPU, under Slurm, and with Python 3.15",
    ),
]

TOOLS = ["scikit_build_core", "nanobind", "cmake", "ninja", "setuptools", "wheel"]
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import pathlib, shutil
def build_editable(folder, settings, metadata=None):
    pathlib.Path("settings").write_text(settings["cmake.define.CHITU_EVERY_PROCESSOR"])
    return pathlib.Path(shutil.copy("chitu-1-py3-none-any.whl", folder)).name
"""


def write_wheel(folder, name, version, needs="", size=0):
    info, content = f"{name}-{version}.dist-info", io.BytesIO()
    fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with ZipFile(content, "w") as archive:
        archive.writestr(f"{info}/METADATA", fields + (needs and f"Requires-Dist: {needs}\n"))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
        archive.writestr(f"{name}.data.bin", bytes(size))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}-{version}-py3-none-any.whl").write_bytes(content.getvalue())


class Index(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.paths.append(self.path)


class Clone:
    """On a machine where `usual` stands for PyPI, and `cpu` for PyTorch's index."""

    def __init__(self, folder, server):
        self.root, self.indexes, self.paths = folder / "clone", folder / "indexes", server.paths
        self.url = f"http://127.0.0.1:{server.server_port}"
        for name in [*TOOLS, "nvidia_cublas"]:
            write_wheel(self.indexes / "usual" / name.replace("_", "-"), name, "99")
        for version in ("2.0", "3.0"):
            write_wheel(self.indexes / "usual/torch", "torch", version, "nvidia-cublas")
            write_wheel(self.indexes / "cpu/torch", "torch", f"{version}+cpu", size=12_000_000)
        write_wheel(self.root, "chitu", "1", "torch")
        for name in ("script", "csrc", "programs"):
            (self.root / name).mkdir()
        shutil.copy(Path(__file__).parents[1] / "script/setup.sh", self.root / "script")
        files = {"pyproject.toml": PROJECT, "backend.py": BACKEND, "CMakeLists.txt": ""}
        for name, text in (files | {"constraints.txt": "torch==2.0\n"}).items():
            (self.root / name).write_text(text)
        venv.create(self.root / ".venv", symlinks=True)  # installing pip would take seconds
        [packages] = self.root.glob(".venv/lib/*/site-packages")
        (packages / "pip").symlink_to(Path(pip.__file__).parent)
        (self.root / ".venv/bin/pip").touch()
        self.set_gpu(False)

    def set_gpu(self, present):
        program = self.root / "programs/nvidia-smi"
        program.write_text(f"#!/bin/sh\nexit {0 if present else 9}")
        program.chmod(0o755)

    def setup(self, *arguments, **variables):
        self.paths.clear()
        usual = {
            "PATH": f"{self.root}/programs:{os.defpath}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": f"{self.url}/usual",
            "TORCH_CPU_INDEX": f"{self.url}/cpu",
        }
        command = [self.root / "script/setup.sh", *arguments]
        ran = subprocess.run(command, env=usual | variables, capture_output=True, text=True)
        assert not ran.stdout
        return ran.returncode, ran.stderr

    def downloads(self, word=""):
        return [Path(path).name for path in self.paths if path.endswith(".whl") and word in path]

    def torch(self):
        return [info.stem for info in self.root.glob(".venv/lib/*/*/torch-*.dist-info")]


@pytest.fixture
def clone(tmp_path):
    handler = partial(Index, directory=tmp_path / "indexes")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield Clone(tmp_path, server)
        server.shutdown()


def test_cuda_is_downloaded_only_once_there_is_a_gpu(clone):
    status, shown = clone.setup()
    assert status == 0 and clone.torch() == ["torch-2.0+cpu"] and not clone.downloads("nvidia")
    assert "downloading torch (12.0 MB)" in shown and len(shown.splitlines()) < 9
    log = clone.root / "build/setup.log"
    assert str(log) in shown and "Successfully installed chitu" in log.read_text()
    assert (clone.root / "settings").read_text() == "OFF"
    assert clone.setup() == (0, "") and not clone.paths

    clone.set_gpu(True)
    assert clone.setup("--torch=cpu") == clone.setup() == (0, "")  # the option is remembered
    (clone.root / ".venv/options/torch").unlink()
    status, shown = clone.setup("--all-kernels")
    assert status == 0 and clone.torch() == ["torch-2.0"] and clone.downloads("nvidia")
    assert "about 3 GB" in shown and (clone.root / "settings").read_text() == "ON"
    assert clone.setup() == (0, "")


def test_without_a_build_for_cpus_nothing_is_downloaded(clone):
    status, shown = clone.setup(TORCH_CPU_INDEX=f"http://127.0.0.1:{free_port()}/cpu")
    assert status == 1 and "--torch=cuda" in shown and not clone.downloads()


def test_pips_own_build_for_cpus_comes_first_and_a_failure_shows_the_log(clone):
    shutil.rmtree(clone.indexes / "usual/ninja")
    status, shown = clone.setup(PIP_FIND_LINKS=str(clone.indexes / "cpu/torch"))
    assert clone.torch() == ["torch-2.0+cpu"]
    assert not [path for path in clone.paths if path.startswith("/cpu")]
    assert status == 1 and "No matching distribution found for ninja" in shown
    assert shown.endswith("build/setup.log\n") and not (clone.root / ".venv/installed").exists()
