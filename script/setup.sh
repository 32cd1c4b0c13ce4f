#!/usr/bin/env bash
# Makes .venv and installs this checkout into it, with the extras named: script/setup.sh test lint
# It returns at once unless something that the install depends on has changed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
exec >&2  # standard output belongs to the command that comes next

find_python() {
  local supported='import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))'
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if "$python" -c "$supported" 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "chitu needs Python 3.11 to 3.13. Install one, or name it with PYTHON=/path/to/python." >&2
  return 1
}

# The compiler counts too, so that installing one later brings the native kernels.
fingerprint() {
  pwd -P
  command -v "${CXX:-c++}" || true
  find pyproject.toml constraints.txt CMakeLists.txt csrc -type f -exec cksum {} + | LC_ALL=C sort
}

if [[ ! -x .venv/bin/python || ! -e .venv/bin/pip ]]; then
  python=$(find_python)
  echo "Making .venv with $("$python" --version)"
  "$python" -m venv .venv
fi

# One empty file for the package and for each extra that was installed from these very inputs.
stamps=.venv/installed/$(fingerprint | cksum | tr ' ' -)
stale=false
for part in chitu "$@"; do
  [[ -e $stamps/$part ]] || stale=true
done
$stale || exit 0

echo "Installing chitu and building its kernels, which can take a few minutes."
extras=$(IFS=,; echo "$*")
# The build's tools live in .venv and its objects in build/, so that only changed kernels recompile.
tools=("scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja setuptools wheel)
.venv/bin/python -m pip install --quiet --constraint constraints.txt "${tools[@]}"
options=(--constraint constraints.txt --editable ".${extras:+[$extras]}")
options+=(--no-build-isolation --config-settings build-dir=build/editable)
[[ -d .venv/installed ]] && options+=(--quiet)  # only the first install has long downloads to show
[[ -d $stamps ]] || rm -rf .venv/installed/*
PATH=$PWD/.venv/bin:$PATH .venv/bin/python -m pip install "${options[@]}"
mkdir -p "$stamps"
(cd "$stamps" && touch chitu "$@")
