"""Writes a model with random weights, stored as published ones are: in bfloat16, or with MXFP4 experts."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, GptOssConfig, PreTrainedConfig

from bench.engine.workload import llama
from tidemill._engine.hf.skeleton import Skeleton

_VOCABULARY = 49152
_GPT_OSS = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 20,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_local_experts": 16,
    "quantization_config": {"quant_method": "mxfp4"},
}
_MODELS = {
    "llama-400m": llama(1024, 2816, 24, _VOCABULARY),
    "llama-1b": llama(2048, 5632, 16, _VOCABULARY),
    "gpt-oss-mxfp4-1b": GptOssConfig.from_dict(_GPT_OSS),
}


def _stored(name: str, shape: torch.Size) -> dict[str, torch.Tensor]:
    if len(shape) < 3:
        return {name: (torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape)).bfloat16()}
    groups = (shape[0], shape[2], shape[1] // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8),
        f"{name}_scales": torch.full(groups, 127 - 7, dtype=torch.uint8),
    }


def write(config: PreTrainedConfig, folder: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for weight in Skeleton(config).weights:
        tensors |= _stored(weight.name, weight.shape)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=_MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", required=True, help=f"of at most {_VOCABULARY:,} tokens")
    arguments = parser.parse_args()
    write(_MODELS[arguments.model], arguments.folder)
    AutoTokenizer.from_pretrained(arguments.tokenizer).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
