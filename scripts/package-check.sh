#!/usr/bin/env bash
# `make package-check`: installs tidemill outside the checkout, for C++ and for Python, and runs it there.
#
# By default it compiles once, unoptimised: the sdist becomes a manylinux wheel, which is installed. An install
# from git builds the same files, which is checked. With --full it does as users do, three times over: a wheel,
# the sdist and git (so the last commit), each optimised and in an isolated build. No CUDA toolkit is on the
# PATH, and each install must still run its kernels on the simulated GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
python=$root/.venv/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

check_cpp() {
  cmake --install build/dev --prefix "$work/staged" --component cpp >/dev/null
  mv "$work/staged" "$work/prefix" # An installed copy can be moved.
  cp -r examples/cpp "$work/example"
  cmake -S "$work/example" -B "$work/example/build" -G Ninja -DCMAKE_PREFIX_PATH="$work/prefix" \
    -DCMAKE_PROJECT_INCLUDE="$root/cmake/ccache.cmake" -DTIDEMILL_CCACHE_BASEDIR="$work" >/dev/null
  cmake --build "$work/example/build"
  local resume=$work/example/build/resume straight resumed
  straight=$("$resume" "$work/straight" 30)
  "$resume" "$work/resumed" 25 >/dev/null
  resumed=$("$resume" "$work/resumed" 30)
  diff <(echo "${straight/after step 0/after step 20}") <(echo "$resumed")
  echo "find_package(tidemill): the example resumed to the same ${resumed#*$'\n'}"
}

build_sdist() {
  "$python" -c 'import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])' "$work" >/dev/null
  sdist=$(echo "$work"/tidemill-*.tar.gz)
  if ! diff <(git ls-files | sort) <(tar tf "$sdist" | cut -d/ -f2- | grep -vx PKG-INFO | sort); then
    echo "The sdist (>) and git (<) hold different files. Add, ignore or remove those." >&2
    return 1
  fi
}

make_model() {
  PYTHONPATH=tests/python "$python" - "$work/model" <<'PYTHON'
import sys

from transformers import LlamaConfig, LlamaForCausalLM

from tiny_tokenizer import tiny_tokenizer

sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes)).save_pretrained(sys.argv[1])
tiny_tokenizer().save_pretrained(sys.argv[1])
PYTHON
}

# A new environment borrows .venv's packages, so torch is not downloaded again. Python does not follow
# the .pth files in a borrowed folder, and so does not see the checkout.
install_and_train() (
  cd "$(mktemp -d -p "$work")"
  "$python" -m venv --without-pip env
  packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  site=$(env/bin/python -c "$packages")
  "$python" -m pip --python env/bin/python install --quiet --no-deps "$1"
  "$python" -c "$packages" >"$site/borrowed.pth"
  [[ $(env/bin/python -c 'import tidemill._core as core; print(core.__file__)') == "$site"/* ]]
  test -f "$site/tidemill/_core.pyi"
  test -f "$site/tidemill/py.typed"
  env/bin/tidemill train --model "$work/model" --data "$root/examples/wrenmouth.jsonl" --out run \
    --steps 2 --seq-len 512 --device cpu
  env/bin/tidemill verify run
  test -f run/model/model.safetensors
  GPU_SIM_GPU=t4 GPU_SIM_DRIVER_VERSION=12000 "$root/tests/gpu_sim/run" env/bin/python -W error::RuntimeWarning - <<'PYTHON'
import torch

import tidemill

tensor = torch.randn(64, 1024, device="cuda")
tidemill.save(tensor, "tensor.tide")
assert torch.equal(tidemill.load("tensor.tide", "cuda"), tensor)
assert tidemill._core.kernel_record(0) == (True, 1, 1)
PYTHON
  local links
  links=$(readelf -d "$site"/tidemill/_core*.so | grep -oP 'NEEDED.*\[\K[^]]+' | xargs)
  echo "$1 trains, and runs its kernels on a simulated T4. It links: $links"
  # A wheel's own copies have a hash in their names.
  [[ $links != *cuda* && ($1 != *.whl || ($links != *libhwy.so* && $links != *libzstd.so*)) ]]
)

without_cuda_toolkit() {
  tr : '\n' <<<"$PATH" | while read -r folder; do [[ -e $folder/nvcc ]] || echo "$folder"; done | paste -sd:
}

export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
# .venv holds no bytecode, and compiling torch's for each process would take longer than the training.
export PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=$work/bytecode
PATH=$(without_cuda_toolkit)
check_cpp
build_sdist
make_model
if [[ ${1:-} == --full ]]; then
  scripts/wheel.sh "$root" "$work"
  for source in "$work"/tidemill-*-manylinux*.whl "$sdist" "git+file://$root"; do install_and_train "$source"; done
else
  # ccache finds earlier builds only if the sources, the build and .venv's headers lie as they did then.
  rm -rf build/sdist && mkdir build/sdist
  tar xf "$sdist" -C build/sdist --strip-components=1
  PATH=$root/.venv/bin:$PATH CMAKE_ARGS=-DCMAKE_CXX_FLAGS_RELEASE=-O0 \
    scripts/wheel.sh "$root/build/sdist" "$work" --no-build-isolation --config-settings=build-dir=build \
    --config-settings=cmake.define.TIDEMILL_CCACHE_BASEDIR="$root"
  install_and_train "$work"/tidemill-*-manylinux*.whl
fi
