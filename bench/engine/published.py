"""The shapes of some published models, so that they can be planned without a download.

They were written from memory. `parameters` is the publisher's count, which checks them.
"""

from typing import NamedTuple

from transformers import (
    DeepseekV3Config,
    GptOssConfig,
    LlamaConfig,
    PreTrainedConfig,
    Qwen3Config,
    Qwen3MoeConfig,
)

_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


class Published(NamedTuple):
    config: PreTrainedConfig
    parameters: float


def _model(kind: type[PreTrainedConfig], parameters: float, **settings: object) -> Published:
    return Published(kind.from_dict({"dtype": "bfloat16", **settings}), parameters)


def _dense(hidden: int, inner: int, layers: int, heads: int, key_heads: int = 8) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 128,
    }


_LLAMA = {"vocab_size": 128256, "max_position_embeddings": 131072}
_QWEN = {"vocab_size": 151936, "max_position_embeddings": 40960}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8}

MODELS = {
    "Llama-3.1-8B": _model(LlamaConfig, 8.03e9, **_LLAMA, **_dense(4096, 14336, 32, 32)),
    "gpt-oss-20b": _model(
        GptOssConfig, 20.9e9, num_hidden_layers=24, num_local_experts=32, quantization_config=_MXFP4
    ),
    "Qwen3-30B-A3B": _model(
        Qwen3MoeConfig,
        30.5e9,
        **_QWEN,
        **_dense(2048, 6144, 48, 32, 4),
        **_EXPERTS,
        moe_intermediate_size=768,
    ),
    "Qwen3-32B": _model(Qwen3Config, 32.8e9, **_QWEN, **_dense(5120, 25600, 64, 64)),
    "Llama-3.3-70B": _model(LlamaConfig, 70.6e9, **_LLAMA, **_dense(8192, 28672, 80, 64)),
    "gpt-oss-120b": _model(GptOssConfig, 116.8e9, quantization_config=_MXFP4),
    "Qwen3-235B-A22B": _model(
        Qwen3MoeConfig,
        235e9,
        **_QWEN,
        **_dense(4096, 12288, 94, 64, 4),
        **_EXPERTS,
        moe_intermediate_size=1536,
    ),
    "DeepSeek-V3": _model(DeepseekV3Config, 671e9, quantization_config=_FP8),
}
