import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "benchmarks/benchmark_kernels.py"
ROW = r"(.{38}) +\d+ +(\S+) / *(\S+) +(\d+) / *(\d+) +(\d+)% of (memory|arithmetic)"


def test_a_share_is_that_of_the_nearer_ceiling():
    command = [sys.executable, SCRIPT, "(12|int8), rows 16|16 × 1", "--rounds=1", "--mib=1"]
    _, *lines = subprocess.check_output(command, text=True).splitlines()
    rows = [re.fullmatch(ROW, line).groups() for line in lines]
    assert [row[0].split()[0] for row in rows] == ["linear", "linear", "experts", "attend"]
    for _, *numbers, bound in rows:
        read, most_read, rate, most_rate, share = map(float, numbers)
        shares = {"memory": 100 * read / most_read, "arithmetic": 100 * rate / most_rate}
        assert share == pytest.approx(shares[bound], rel=0.1, abs=5)
        assert share == pytest.approx(max(shares.values()), rel=0.1, abs=5)


def test_a_models_shares_count_its_weights():
    script = SCRIPT.with_name("benchmark_ceilings.py")
    options = ["debug.miniature=true", "dtype=float32", "--rounds=1", "--mib=1", "--prompt=64"]
    output = subprocess.check_output([sys.executable, script, "gemma-3-1b-it", *options], text=True)
    user, prompt = re.findall(r": (\S+) tokens/s, (\S+) of \S+ G", output)
    attention, mlp = 256 * (256 + 64 + 64 + 256), 3 * 256 * 256
    counts = [4 * (8 * (attention + mlp) + 320 * 256), 2 * (8 * attention + 7 * mlp)]
    for (speed, rate), count in zip((user, prompt), counts, strict=True):
        assert float(rate) == pytest.approx(float(speed) * count / 1e9, rel=0.01, abs=0.06)
