#!/usr/bin/env bash
# Sets up if need be, then serves a model: script/serve.sh models=SmolLM2-360M-Instruct
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

"$root/script/setup.sh"
exec "$root/.venv/bin/python" -m chitu.serve "$@"
