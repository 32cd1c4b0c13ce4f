#!/usr/bin/env bash
# Builds manylinux wheels in dist/, with the kernels of every instruction set:
#   script/build_wheel.sh [PYTHON...]
# Python 3.11 gets a wheel of its own, and any later one makes the wheel for 3.12 and later.
# CXX names the compiler, whose glibc decides the tag. See docs/development.md.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

(($#)) || set -- python3.11 python3.12
for python in "$@"; do
  if ! "$python" -c '' 2>/dev/null; then
    echo "Cannot run $python. Name the Pythons to build with: $0 /path/to/python..." >&2
    exit 1
  fi
done
if ! command -v "${CXX:-c++}" >/dev/null; then
  echo "There is no ${CXX:-c++}. Install a C++20 compiler, or name one in CXX." >&2
  exit 1
fi

# Every Python runs the same tools in the same folder, so that the kernels compile only once.
work=$PWD/build/wheel
if [[ ! -e $work/tools/complete ]]; then
  "$1" -m pip install --quiet --upgrade --target "$work/tools" \
    "scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja build "auditwheel>=6.4" patchelf wheel
  touch "$work/tools/complete"
fi
export PYTHONPATH=$work/tools PATH=$work/tools/bin:$PATH
# An older system's libstdc++ lacks much of C++20, so each module has a private copy.
export LDFLAGS="${LDFLAGS:-} -static-libstdc++ -Wl,--exclude-libs,ALL"

for python in "$@"; do
  rm -rf "$work/staged" "$work/objects/CMakeCache.txt" # which remembers the last Python
  "$python" -m build --wheel --no-isolation --outdir "$work/staged" \
    -Cbuild-dir="$work/objects" -Cwheel.py-api=cp312

  # Some compilers leave their own folder in a module's search path.
  "$1" -m wheel unpack --dest "$work/staged/files" "$work"/staged/*.whl
  patchelf --remove-rpath "$work"/staged/files/*/chitu/ops/cpu/*.so
  # The modules contain nanobind and its robin_map, whose licence is its header's first comment.
  licenses=$(echo "$work"/staged/files/*/*.dist-info)/licenses
  mkdir -p "$licenses"/{nanobind,robin_map}
  cp "$work"/tools/nanobind-*.dist-info/licenses/LICENSE "$licenses/nanobind"
  sed -E '1d; /\*\//Q; s/^ \* ?//' "$work/tools/nanobind/ext/robin_map/include/tsl/robin_map.h" \
    >"$licenses/robin_map/LICENSE"
  grep -q Copyright "$licenses/robin_map/LICENSE"
  "$1" -m wheel pack --dest-dir "$work/staged" "$work"/staged/files/*
  "$1" -m auditwheel repair --wheel-dir dist "$work"/staged/*.whl
done
ls -sh1 dist/*.whl
