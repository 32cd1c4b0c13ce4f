#!/usr/bin/env bash
# Sets up if need be, then runs the tests. Arguments go to pytest: script/test.sh test/config
# Two processes share the files between them; add -n 0 for one, as -s and --pdb need.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

script/setup.sh test
.venv/bin/python -m compileall -q chitu # once, for the many processes that the tests start
exec .venv/bin/python -m pytest --numprocesses 2 --dist loadfile "$@"
