#!/usr/bin/env bash
# Runs clang-tidy on the given files, or on every C++ and CUDA source. One set of flags serves them all, so
# files that this machine's build leaves out (fuzz targets, the kernels) are checked too.
set -euo pipefail
cd "$(dirname "$0")/.."

tidy=$(command -v clang-tidy-22 || command -v clang-tidy)
nanobind=$(.venv/bin/python -m nanobind --include_dir)
python=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
flags=(-x c++ -std=c++20 -Iinclude -Isrc -Itests/cpp -I. -isystem "$nanobind" -isystem "$python"
  -DHWY_COMPILE_ONLY_STATIC -DXXH_INLINE_ALL)

# The simulated GPU is compiled against CUDA's own headers.
flags+=(-Itests/gpu_sim)
for folder in $(.venv/bin/python tests/gpu_sim/python/cuda_headers.py); do flags+=(-isystem "$folder"); done

# The emulation declares the built-ins that kernels use.
flags+=(-include codec/emulated_cuda.h)

if (($#)); then printf '%s\n' "$@"; else git ls-files -co --exclude-standard '*.cpp' '*.cu'; fi |
  xargs -P "$(nproc)" -I{} "$tidy" --quiet {} -- "${flags[@]}" 2> >(grep -v 'warnings\? generated' >&2)
