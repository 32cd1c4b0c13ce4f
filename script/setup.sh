#!/usr/bin/env bash
# Makes .venv and installs this checkout into it, with the extras named: script/setup.sh test lint
# It returns at once unless something that the install depends on has changed.
# .venv remembers these options:
#   --torch=cpu, --torch=cuda   which build of torch, whether or not this machine has a GPU
#   --all-kernels               the kernels for every processor, as the test extra implies
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
exec >&2  # standard output belongs to the command that comes next

log=$PWD/build/setup.log
pip=(.venv/bin/python -m pip --no-input)
cpu_index=${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

find_python() {
  local supported='import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 16))'
  for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python3.15}; do
    if "$python" -c "$supported" 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  fail "chitu needs Python 3.11 to 3.15. Install one, or name it with PYTHON=/path/to/python."
}

# Under Slurm, what is installed here runs on the cluster's other machines.
has_gpu() {
  [[ -e /dev/nvidiactl || $(sinfo --noheader --format=%G 2>/dev/null) == *gpu* ]] ||
    nvidia-smi --list-gpus &>/dev/null
}

# The compiler counts too, so that installing one later brings the native kernels.
fingerprint() {
  pwd -P
  command -v "${CXX:-c++}" || true
  echo "$torch $all_kernels"
  [[ $all_kernels == ON ]] || grep -m1 -E '^(flags|Features)' /proc/cpuinfo || true
  find pyproject.toml constraints.txt CMakeLists.txt csrc -type f -exec cksum {} + | LC_ALL=C sort
}

# Of pip's output, shows each download of 10 MB or more as it begins, and the build.
show_progress() {
  local large='Downloading (.*/)?([^/-]+)-[^/]* \(([0-9]{2,}\.[0-9] MB|[0-9.]+ GB)\)'
  while IFS= read -r line; do
    if [[ $line =~ $large ]]; then
      echo "  downloading ${BASH_REMATCH[2]} (${BASH_REMATCH[3]})"
    elif [[ $line == *"Building editable for chitu"*started ]]; then
      echo "$building"
    fi
  done
}

logged() {
  echo "+ $*" >>"$log"
  "$@" 2>&1 | tee -a "$log" | show_progress ||
    fail "" "$(tail -n 30 "$log")" "" "That step failed. These are the last lines of $log"
}

# The newest build for CPUs that suits the pin, among those that pip finds with these options.
find_cpu_torch() {
  "${pip[@]}" index versions torch "$@" 2>&1 | tee -a "$log" |
    grep -oE " ${pin:-[0-9.]+}\+cpu" | tr -d ' ' | head -n 1 || true
}

# pip's usual torch for Linux is the one for CUDA, so the one for CPUs is asked for by its version.
install_cpu_torch() {
  local index=() version
  version=$(find_cpu_torch)
  if [[ ! $version ]]; then
    index=(--index-url "$cpu_index")
    version=$(find_cpu_torch "${index[@]}" --retries 1 --timeout 15)
  fi
  [[ $version ]] || fail \
    "Found no torch${pin:+ $pin} for CPUs in pip's own indexes or at $cpu_index (see $log)." \
    "Check the network, or name a mirror of that index in TORCH_CPU_INDEX." \
    "Or run script/setup.sh --torch=cuda: that build also runs on a CPU, but is about 3 GB."
  echo "Installing torch for CPUs (about 0.2 GB). For an NVIDIA GPU: script/setup.sh --torch=cuda"
  logged "${pip[@]}" install --no-deps "${index[@]}" "torch==$version"
}

install_torch() {
  local pin installed
  pin=$(sed -n 's/^torch==//p' "$constraints")
  installed=$(.venv/bin/python -c \
    'from importlib.metadata import version; print(version("torch"))' 2>/dev/null || true)
  [[ ! $pin || ${installed%+*} == "$pin" ]] || installed=
  if [[ $torch == cpu ]]; then
    [[ $installed ]] || install_cpu_torch
  elif [[ ! $installed || $installed == *+cpu ]]; then
    echo "Installing torch with CUDA's libraries (about 3 GB). Without: script/setup.sh --torch=cpu"
    pin=${pin:-${installed%+*}}
    logged "${pip[@]}" install --constraint "$constraints" "torch${pin:+!=$pin+cpu}"
  fi
}

extras=() torch=$(cat .venv/options/torch 2>/dev/null || true) all_kernels=OFF
[[ -e .venv/options/all-kernels ]] && all_kernels=ON
for argument in "$@"; do
  case $argument in
    --torch=cpu | --torch=cuda) torch=${argument#*=} ;;
    --all-kernels) all_kernels=ON ;;
    -*) fail "usage: script/setup.sh [--torch=cpu|cuda] [--all-kernels] [EXTRA...]" ;;
    *) extras+=("$argument") ;;
  esac
done
if [[ " ${extras[*]} " == *" test "* ]] || command -v sinfo >/dev/null; then all_kernels=ON; fi

mkdir -p build
if [[ ! -x .venv/bin/python || ! -e .venv/bin/pip ]]; then
  python=$(find_python)
  echo "Making .venv with $("$python" --version)"
  logged "$python" -m venv .venv
fi
mkdir -p .venv/options
[[ $all_kernels == OFF ]] || [[ -e .venv/options/all-kernels ]] || touch .venv/options/all-kernels
[[ " $* " != *" --torch="* ]] || echo "$torch" >.venv/options/torch
[[ $torch ]] || torch=$(has_gpu && echo cuda || echo cpu)

# One empty file for the package and for each extra that was installed from these very inputs.
stamps=.venv/installed/$(fingerprint | cksum | tr ' ' -)
stale=false
for part in chitu "${extras[@]}"; do
  [[ -e $stamps/$part ]] || stale=true
done
$stale || exit 0

echo "Installing chitu. The details go to $log"
: >"$log"
building="Compiling the kernels for this processor, which takes a minute or two"
[[ $all_kernels == OFF ]] || building="Compiling the kernels for every processor, which takes minutes"
if ! command -v "${CXX:-c++}" >/dev/null; then
  building="Leaving out the kernels for the CPU"
  echo "There is no C++ compiler (${CXX:-c++}). To serve on a CPU, install g++ and run this again."
elif [[ ! -e $(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]]; then
  fail "The kernels need Python's headers: install python3-dev or python3-devel, and run this again."
fi
constraints=constraints.txt
if .venv/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 15))'; then
  echo "The versions in constraints.txt have no wheels for Python 3.15, so this takes the newest"
  constraints=/dev/null
fi

install_torch
[[ -d .venv/installed ]] || echo "Installing the build's tools and the other packages (about 0.1 GB)"
[[ ! ${extras[*]} ]] || echo "Adding the extras: ${extras[*]}"
# The build's tools live in .venv and its objects in build/, so that only changed kernels recompile.
tools=("scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja setuptools wheel)
logged "${pip[@]}" install --constraint "$constraints" "${tools[@]}"
listed=$(IFS=,; echo "${extras[*]}")
options=(--constraint "$constraints" --editable ".${listed:+[$listed]}")
options+=(--no-build-isolation --config-settings build-dir=build/editable)
options+=(--config-settings "cmake.define.CHITU_EVERY_PROCESSOR=$all_kernels")
[[ -d $stamps ]] || rm -rf .venv/installed/*
PATH=$PWD/.venv/bin:$PATH logged "${pip[@]}" install "${options[@]}"
mkdir -p "$stamps"
(cd "$stamps" && touch chitu "${extras[@]}")
echo "chitu is installed in .venv"
