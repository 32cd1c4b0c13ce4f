#!/usr/bin/env bash
# Sets up if need be, then runs the quick tests, or with --all first, the slow ones too.
# Other arguments go to pytest: script/test.sh --all test/ops/gpu
# Several processes share the files between them; add -n 0 for one, as -s and --pdb need.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

marks="not slow" processes=2
if [[ ${1:-} == --all ]]; then
  marks="" processes=3 # the slow tests often wait
  shift
fi

script/setup.sh test
.venv/bin/python -m compileall -q chitu # once, for the many processes that the tests start
exec .venv/bin/python -m pytest --numprocesses $processes --dist loadfile -m "$marks" "$@"
