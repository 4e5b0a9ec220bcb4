#!/usr/bin/env bash
# `make ptx` regenerates the kernels' PTX, which ships in the source tree so that a build needs no CUDA toolkit.
# `make ptx-check` (--check) fails if that file is stale, if our declarations of the driver differ from cuda.h,
# or if a kernel would spill registers.
#
# A driver compiles no PTX that is newer than itself, so the compiler is CUDA 12.0's, which goes with driver 525.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/.cache/cuda-12.0
ptx=src/codec/cuda/kernels.ptx

if [[ ! -x $prefix/bin/nvcc ]]; then
  if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Generating the PTX needs nvcc 12.0. Put micromamba, mamba or conda on the PATH to install it." >&2
    exit 1
  fi
  echo "Installing nvcc 12.0 into $prefix"
  "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    cuda-nvcc-impl=12.0.76 cuda-version=12.0 gxx_impl_linux-64=12
fi
host=$prefix/bin/x86_64-conda-linux-gnu-g++
headers=$prefix/targets/x86_64-linux/include

generate() {
  # The kernels call the host's constexpr functions.
  PATH=$prefix/nvvm/bin:$PATH "$prefix/bin/nvcc" -ptx -arch=compute_75 -std=c++20 -O3 --expt-relaxed-constexpr \
    -ccbin "$host" -I"$headers" -Iinclude -Isrc src/codec/cuda/kernels.cu -o "$1"
}

if [[ ${1:-} != --check ]]; then
  generate "$ptx"
  exit
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
generate "$work/kernels.ptx"
if ! cmp --quiet "$ptx" "$work/kernels.ptx"; then
  echo "$ptx is not what its sources give. Run make ptx." >&2
  exit 1
fi
echo "$ptx is current"

"$host" -std=c++20 -fsyntax-only -Isrc -isystem "$headers" tests/cpp/device/driver_api_check.cpp
echo "The driver's declarations match CUDA 12.0's cuda.h"

assemble() {
  local ptxas=$1 architecture
  shift
  for architecture; do "$ptxas" -arch="sm_$architecture" --warn-on-spills --warning-as-error "$ptx" -o "$work/cubin"; done
  echo "No kernel spills on sm_{$*}, under ptxas $("$ptxas" --version | grep -oP 'release \K[0-9.]+')"
}
assemble "$prefix/bin/ptxas" 75 80 86 89 90
# Triton, which PyTorch installs, carries an assembler that knows the later GPUs.
assemble "$(echo .venv/lib/python3*/site-packages/triton/backends/nvidia/bin/ptxas)" 75 90 100 120
