import subprocess
import sys


def test_a_rank_can_watch_its_launcher_before_it_imports_torch():
    code = "import sys, chitu.engine.__main__; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy"}.intersection(imported)
