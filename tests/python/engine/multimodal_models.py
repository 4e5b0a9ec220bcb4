"""Tiny multimodal models, and folders that hold them as their makers publish them."""

import copy
import re

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from engine.tiny import ALTERNATING, COMMON, DENSE, FAMILIES, MOE
from source_models import edit_json

# Below the ids that the tests' batches draw.
IMAGE_TOKEN = 1
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_QWEN3_5 = {key: value for key, value in FAMILIES["qwen3_next"].items() if key.startswith("linear_")} | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.25},
    "mtp_num_hidden_layers": 1,
}
_EXPERTS = {**MOE, "num_experts": 4, "moe_intermediate_size": 8}
_TWO = {"num_hidden_layers": 2}
# The language models that are also published alone. Rows of ten tokens cross every window and threshold.
TEXT = {
    "qwen3_5_text": DENSE | _QWEN3_5 | _TWO,
    "qwen3_5_moe_text": _EXPERTS | _QWEN3_5 | _TWO | {"shared_expert_intermediate_size": 16},
    "llama4_text": DENSE | {
        "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "attention_chunk_size": 4, "floor_scale": 3,
        "attn_scale": 0.5, "num_local_experts": 3, "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 24,
    },
    "ministral3": DENSE | _TWO | {
        "rope_parameters": _ROPE | {
            "rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 4,
            "llama_4_scaling_beta": 0.5,
        },
    },
}  # fmt: skip
_QWEN = {
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    | {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]},
    "image_token_id": IMAGE_TOKEN,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_OTHER = {"vision_config": _TOWER | {"image_size": 8, "patch_size": 4}, "image_token_index": IMAGE_TOKEN}
_GEMMA = DENSE | ALTERNATING | _TWO | {"layer_types": ALTERNATING["layer_types"][:2]}
_PROJECTOR = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
# By family and language model: the settings of the whole, and those of the language model.
MULTIMODAL = {
    ("gemma3", "gemma3_text"): (_OTHER | {"mm_tokens_per_image": 4}, _GEMMA),
    ("llama4", "llama4_text"): (
        _OTHER | {"vision_config": _OTHER["vision_config"] | _PROJECTOR},
        TEXT["llama4_text"],
    ),
    ("mistral3", "mistral"): (_OTHER, FAMILIES["mistral"] | _TWO),
    ("mistral3", "ministral3"): (_OTHER, TEXT["ministral3"]),
    ("qwen3_5", "qwen3_5_text"): (_QWEN, TEXT["qwen3_5_text"]),
    ("qwen3_5_moe", "qwen3_5_moe_text"): (_QWEN, TEXT["qwen3_5_moe_text"]),
    ("qwen3_vl", "qwen3_vl_text"): (_QWEN, DENSE | _MROPE | _TWO),
    ("qwen3_vl_moe", "qwen3_vl_moe_text"): (_QWEN, _EXPERTS | _MROPE | _TWO),
}


def multimodal_config(family, text=None, *, tied=False, **text_changes):
    text = text or next(each for name, each in MULTIMODAL if name == family)
    whole, inner = copy.deepcopy(MULTIMODAL[family, text])
    inner = COMMON | inner | {"model_type": text} | text_changes
    # Only Llama 4's class looks at the language model's setting.
    inner["tie_word_embeddings"] = tied and family == "llama4"
    return AutoConfig.for_model(family, text_config=inner, tie_word_embeddings=tied, **whole)


def is_vision(key):
    return bool(re.search("vis(ual|ion)|projector", key))


def _published_key(family, name):
    if family not in ("gemma3", "mistral3"):
        return name
    name = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
    name = name.replace("lm_head.", "language_model.lm_head.")
    return name.replace("vision_tower.", "vision_tower.vision_model.") if family == "gemma3" else name


def publish(folder, config):
    """Returns the model. Its vision tensors are stored in float16, which no export has by chance."""
    torch.manual_seed(0)
    model, family, stored = AutoModelForImageTextToText.from_config(config), config.model_type, {}
    for name, parameter in model.named_parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
        if is_vision(name):
            parameter.data = parameter.data.half().float()
        value = parameter.data.half() if is_vision(name) else parameter.data
        swapped = family == "qwen3_vl_moe" and value.dim() == 3
        stored[_published_key(family, name)] = (value.mT if swapped else value).contiguous()
    if family.startswith("qwen3_5"):
        stored["mtp.fc.weight"] = torch.randn(32, 64).half()
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if family == "mistral3" and not config.tie_word_embeddings:
        edit_json(folder / "config.json", without=["tie_word_embeddings"])
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return model
