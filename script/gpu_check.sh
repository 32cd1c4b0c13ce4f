#!/usr/bin/env bash
# Checks the GPU path on this machine's first GPU, and then measures it. It downloads nothing.
# It takes .venv if there is one, or else the active Python; PYTHON=/path/to/python names another.
# Arguments go to the benchmark: script/gpu_check.sh quant=fp8
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

"$python" - <<'PYTHON'
import sys
from importlib.util import find_spec

needed = "hydra jinja2 llguidance msgspec pytest safetensors torch transformers triton zmq"
if missing := [name for name in needed.split() if not find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}: run script/setup.sh test")

import torch
import triton

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU. Without one: script/test.sh --all test/ops/gpu")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
PYTHON

# Nearly all of the time goes in compiling kernels, which several processes can share out.
workers=()
if "$python" -c 'import xdist' 2>/dev/null; then
  workers=(--numprocesses auto --maxprocesses 8)
fi
status=0
TEST_ON_GPU=1 "$python" -m pytest -q -ra "${workers[@]}" test/ops/gpu || status=$?
"$python" benchmarks/benchmark_gpu.py models=Qwen3-8B debug.skip_model_load=true \
  "infer.load_threads=$(nproc)" "$@" || status=$?
exit $status
