#!/usr/bin/env bash
# `make demo`: fine-tunes a real model on the sample in examples/. Run again, it resumes or says it is done.
set -euo pipefail
cd "$(dirname "$0")/.."

downloads() {
  .venv/bin/python - "$1" <<'PYTHON'
import sys

from huggingface_hub import hf_hub_download

try:
    hf_hub_download(sys.argv[1], "model.safetensors")
except Exception as error:
    sys.exit(f"{sys.argv[1]} does not download: {str(error).splitlines()[0]}")
PYTHON
}

# The fallback has a folder of its own, since a run refuses to resume with another model.
fallback=()
downloads HuggingFaceTB/SmolLM2-135M-Instruct || fallback=(--model distilbert/distilgpt2 --out runs/demo-distilgpt2)
set -x
exec .venv/bin/tidemill train --config examples/wrenmouth.yaml "${fallback[@]}"
