#!/usr/bin/env bash
# Runs tests/torchtitan, with any arguments for pytest. `bench` as the first argument runs the benchmark instead.
#
# torchtitan needs a newer PyTorch than .venv has, so this uses build/newest, which `make test-newest` makes.
# The packages go in a folder apart, without their dependencies: build/newest has the rest of what they import.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${TORCHTITAN_PYTHON:-build/newest/bin/python}
version=0.4.0
packages=$PWD/build/torchtitan-$version

if [ ! -x "$python" ]; then
  scripts/test-versions.sh newest --version >/dev/null # This only installs.
fi
.venv/bin/uv pip install --quiet --python "$python" --target "$packages" --no-deps \
  torchtitan==$version attn-gym==0.0.17 grain==0.2.18 renderers==0.1.12 spmd_types==0.3.1 torch_remat==0.2.2 \
  array-record==0.10.0 etils==1.15.0 jiter==0.21.0 openai==3.77.0 portpicker==1.6.0 prime-pydantic-config==0.4.3

export PYTHONPATH=$packages:$PWD/tests/torchtitan:$PWD/examples
if [ "${1:-}" = bench ]; then
  exec "$python" -m bench.frameworks.torchtitan "${@:2}"
fi
exec "$python" -m pytest -q -o testpaths=tests/torchtitan "$@"
