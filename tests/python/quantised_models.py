"""Tiny models in the layouts of quantised releases, with the values that they stand for."""

import json

import torch
from safetensors.torch import load_file, save_file

from engine.tiny import tiny_model


def _rewrite(folder, tensors, quantisation):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return folder


def mxfp4(folder, **config):
    """gpt-oss, with every one of the 256 pairs of values in its experts."""
    tiny_model("gpt_oss", **{"intermediate_size": 64, **config}).bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 124, groups, dtype=torch.uint8)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _rewrite(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": spared})


def fp8_tensor(values, block):
    """The codes, the scales, and their product."""
    grid = [-(-size // each) for size, each in zip(values.shape, block, strict=True)]
    scales = (torch.rand(grid) + 0.5) * values.abs().max().float() / 200
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    spread = spread[: values.shape[0], : values.shape[1]]
    codes = (values / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def fp8(folder, family, block=(8, 16), extra=None, **config):
    """Returns the tensors of the same model unquantised, in float32."""
    tiny_model(family, **config).bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors") | (extra or {})
    exact = {name: values.float() for name, values in tensors.items()}
    for name in [name for name, values in tensors.items() if "proj" in name and values.dim() == 2]:
        tensors[name], tensors[f"{name}_scale_inv"], exact[name] = fp8_tensor(tensors[name], block)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    _rewrite(folder, tensors, settings | {"weight_block_size": list(block)})
    return exact
