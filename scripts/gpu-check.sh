#!/usr/bin/env bash
# `make gpu-check`: builds, runs the GPU tests and benchmarks, and prints one table. It installs nothing, and
# uses $PYTHON as it is. Each stage has a time limit, and runs even if an earlier one failed.
set -uo pipefail
cd "$(dirname "$0")/.."

python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
logs=${OUT:-build/gpu}
mkdir -p "$logs"
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
rows=()
failed=0

stage() {
  local name=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  timeout "$limit" "$@" 2>&1 | tee "$logs/$name.log" || { verdict="FAILED, status $?" && failed=1; }
  rows+=("| $name | $((SECONDS - start)) s | $verdict |")
  while IFS='|' read -r met what figure; do
    rows+=("| $what | $figure | $met |")
  done < <(sed -nE 's/^(met|MISSED) +(.*): (.*)$/\1|\2|\3/p' "$logs/$name.log")
}

architecture=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null)
cmake -S . -B build/gpu -DTIDEMILL_PYTHON=ON -DPython_EXECUTABLE="$python" -DCMAKE_PREFIX_PATH="$PWD/offline-deps" \
  -DCMAKE_CUDA_ARCHITECTURES="${architecture:-90}" || exit 1
stage build 600 cmake --build build/gpu -j "$(nproc)"
((failed == 0)) || exit 1

if [[ -z $architecture ]]; then
  "$python" -c 'import tidemill, torch; tidemill.decompress(tidemill.compress(torch.ones(9)))' || exit 1
  echo "The build works, but PyTorch sees no GPU here, so no GPU test or benchmark ran."
  exit 1
fi

stage tests 130 "$python" -m pytest -q -m gpu tests/python/{codec,checkpoint,engine,cli}
stage codec 40 "$python" -m bench.gpu_codec
stage checkpoint 90 "$python" -m bench.checkpoint --device cuda --parts save --repeats 1
stage training 240 "$python" -m bench.gpu_engine

printf '\n| Check | Figure | Verdict |\n|---|---|---|\n'
printf '%s\n' "${rows[@]}" | tee "$logs/table.md"
exit $failed
