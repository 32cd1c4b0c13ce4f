#!/usr/bin/env bash
# Checks and measures this machine's GPU path, and writes gpu_report.json. It downloads nothing.
# It takes .venv if there is one, or else the active Python; PYTHON=/path/to/python names another.
# Arguments go to the benchmark: script/gpu_check.sh quant=fp8
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
exec "$python" script/gpu_check.py "$@"
