#!/usr/bin/env bash
# Measures the engine with no HTTP server: benchmarks/benchmark_offline.sh models=SmolLM2-360M-Instruct
# It uses the active Python if that has chitu, and otherwise sets up .venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

python=$(command -v python || command -v python3 || true)
if ! "$python" -P -c 'import chitu.protocol.step' 2>/dev/null; then  # -P: not from the working folder
  "$root/script/setup.sh"
  python=$root/.venv/bin/python
fi
exec "$python" "$root/benchmarks/benchmark_offline.py" "$@"
