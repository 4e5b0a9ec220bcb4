#!/usr/bin/env bash
# `make test-newest` and `make test-oldest`: the Python tests with other versions of the dependencies, in
# build/newest or build/oldest. Both use the extension that `make build` made, which does not link PyTorch.
#
# uv links an environment's files to its cache, so a machine downloads and stores each CUDA wheel only once.
# Do not add --upgrade, which downloads them again from some indexes. A new environment does not need it.
set -euo pipefail
cd "$(dirname "$0")/.."
job=${1:?Usage: $0 newest|oldest [arguments for pytest]}
shift
env=$PWD/build/$job
tests=tests/python
torchao_tests=$tests/checkpoint/test_tensor_subclasses.py

# The checkout, as an editable install that compiles nothing.
install() {
  .venv/bin/uv pip install --quiet --python "$env" --config-settings-package=tidemill:wheel.cmake=false "$@"
}

run() {
  # The tests' own tools must not move the versions under test.
  .venv/bin/uv pip freeze --quiet --python "$env" --exclude-editable >"$env/versions.txt"
  grep -E '^(flask|hypothesis|moto|omegaconf|pytest$)' requirements-dev.txt |
    install --requirements - --constraints "$env/versions.txt"
  grep -E '^(accelerate|botocore|huggingface-hub|lightning|numpy|peft|pyarrow|torch|transformers|typer)==' \
    "$env/versions.txt" | xargs
  "$env/bin/pytest" -q -m 'not gpu' --ignore $torchao_tests "$@"
}

# transformers imports torchao if it is there, and each torchao suits only a few versions of PyTorch. So it is
# installed for its own tests alone. pytest exits with 5 if the caller's arguments select none of them.
run_with() {
  install --no-deps "$1"
  "$env/bin/pytest" -q -m 'not gpu' $torchao_tests "${@:2}" || [ $? = 5 ] || failed=1
  .venv/bin/uv pip uninstall --quiet --python "$env" torchao
}

.venv/bin/uv venv --quiet --clear --python .venv/bin/python "$env"

case $job in
newest)
  # Without the `lightning` and `trainer` extras, whose upper bounds a plain install does not have.
  install --editable '.[datasets,mlflow,s3,tensorboard,wandb]' accelerate lightning
  run "$@" || failed=1
  run_with torchao "$@"
  exit "${failed:-0}"
  ;;
oldest)
  # Checkpoints and their commands, beside a transformers that is too old for training. The Hub's client and
  # safetensors are the oldest that it takes.
  oldest=(--resolution lowest-direct --editable)
  install "${oldest[@]}" '.[lightning,s3,tensorboard]' transformers==4.46.3 peft==0.13.2
  # That PyTorch's DCP cannot save without collectives, so there is no refusal to test.
  run $tests/{codec,checkpoint,convert,ranks,storage} $tests/cli/test_{cost,help,inspect,pack}.py \
    $tests/integrations/test_{dcp,lightning}.py --ignore $tests/convert/test_engine.py \
    --deselect $tests/integrations/test_dcp.py::test_saving_without_collectives_is_refused "$@" || failed=1
  run_with torchao==0.12.0 "$@"

  # Training and the Trainer, on the oldest transformers that they accept.
  install "${oldest[@]}" '.[datasets,lightning,mlflow,s3,tensorboard,trainer,wandb]' peft==0.22.0
  run $tests/finetune $tests/engine/test_{export,families,loading,lora}.py $tests/integrations/test_trainer*.py \
    $tests/cli/test_{export,export_runs,plan,preview,train,train_mistakes}.py "$@"
  exit "${failed:-0}"
  ;;
*)
  echo "There is no job $job; there are newest and oldest." >&2
  exit 2
  ;;
esac
