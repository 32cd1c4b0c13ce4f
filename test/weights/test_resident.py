"""What a model costs in memory, measured in a process of its own."""

import subprocess
import sys

import pytest

from chitu.ops.encoding import COMPRESSED_BITS
from chitu.ops.select import can_compress
from support.tools import repeats

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

MEASURE = """
import sys
from pathlib import Path
from chitu.config.compose import compose_config
from chitu.engine.startup import start_engine
from chitu.protocol.messages import Vocabulary

def start(*overrides):
    return start_engine(compose_config(overrides), lambda: None, lambda: Vocabulary(1 << 30))

def size(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(name + ":")[1].split()[0])

start(*sys.argv[1:], "debug.miniature=true")  # pages in the code that loading runs
before = size("VmRSS")
engine = start(*sys.argv[1:])
print(size("VmHWM") - before, size("VmRSS") - before)
"""
WEIGHTS, TABLE = 134_515_008, 49_152 * 576


def measure(*overrides):
    command = [sys.executable, "-c", MEASURE, *overrides]
    return map(int, subprocess.check_output(command).split())


@pytest.mark.parametrize("compress", [False, True])
def test_loading_peaks_near_the_size_of_the_weights(compress):
    peak, _ = measure("models=SmolLM2-135M-Instruct", f"infer.compress_weights={compress}")
    size = WEIGHTS * (COMPRESSED_BITS if compress and can_compress("auto") else 16) / 8
    print(f"peak / weights: {peak / size:.3f}")
    assert 0.95 <= peak / size <= 1.2


@pytest.mark.parametrize(
    ("quant", "bits"), [("int8", 8.5), ("int4", 4.9), *repeats(("fp8", 8.25), ("mxfp4", 4.25))]
)
def test_weights_stay_low_bit(quant, bits):
    _, resident = measure(
        "models=SmolLM2-135M-Instruct", "debug.skip_model_load=true", f"quant={quant}"
    )
    stored = ((WEIGHTS - TABLE) * bits + TABLE * (6 if quant == "int4" else 8.5)) / 8
    print(f"{quant}: resident / stored: {resident / stored:.3f}")
    assert 0.9 <= resident / stored <= 1.15
