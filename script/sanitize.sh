#!/usr/bin/env bash
# Builds the kernels with AddressSanitizer and UBSan, and runs their tests on every build that this
# processor has. Arguments go to pytest, in place of the usual tests. It needs g++ and cmake.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

script/setup.sh test
python=$PWD/.venv/bin/python build=$PWD/build/sanitize
"$python" -m pip install --quiet nanobind
cmake -S . -B "$build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=g++ -DCHITU_SANITIZE=ON \
  -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)"
cmake --build "$build" --parallel "$(nproc)"

# Python itself is not sanitised: the runtime must come first, and what Python leaks is not ours.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
export CHITU_CPU_KERNELS=$build
exec "$python" -m pytest --capture=sys "${@:-test/ops/cpu}"
