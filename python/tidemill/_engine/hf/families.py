"""What is known of each model family, by its config's `model_type`."""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

# The test suite holds each of these equal to plain PyTorch. Any other is checked when it is loaded.
TESTED = frozenset({
    "deepseek_v3", "gemma2", "gemma3_text", "glm4_moe", "gpt2", "gpt_neox", "gpt_oss", "llama", "llama4_text",
    "ministral3", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_5_moe_text", "qwen3_5_text",
    "qwen3_moe", "qwen3_next", "smollm3",
})  # fmt: skip
# The same for multimodal families, each with the language models that it is tested with.
TESTED_MULTIMODAL = {
    "gemma3": ("gemma3_text",),
    "llama4": ("llama4_text",),
    "mistral3": ("mistral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_vl_moe": ("qwen3_vl_moe_text",),
}

# By the language model's type.
_WRONG_WHEN_PACKED = frozenset({
    "gpt_oss",  # It builds its mask without the positions.
    "llama4_text",  # Its attention chunks and temperatures count from the start of the row.
    "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next",  # Their recurrent layers run across examples.
})  # fmt: skip
# Gemma 3's chat template writes only the token that begins an image, which its processor expands.
_MEDIA_TOKENS = ("image_token_id", "video_token_id", "audio_token_id", "boi_token_id")
# Narrower layers are bound by the time to launch their kernels, not by memory traffic.
_LEAST_FUSED_WIDTH = 1024


def as_published(settings: dict[str, Any]) -> dict[str, Any]:
    """A config.json's settings, with those filled in whose default has changed since it was written."""
    text = settings.get("text_config")
    if settings.get("model_type") == "mistral3" and isinstance(text, dict):
        # Mistral Small 3.1 has a head of its own and does not say so. transformers 5 takes it to be tied,
        # and unties it only when it finds that the weights differ.
        return {"tie_word_embeddings": text.get("tie_word_embeddings", False)} | settings
    return settings


def is_language_model(config: PreTrainedConfig) -> bool:
    """Whether it is a decoder-only language model, or a multimodal model whose text the Engine can train."""
    known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or config.model_type in TESTED_MULTIMODAL
    return known and not config.is_encoder_decoder


def is_tested(config: PreTrainedConfig) -> bool:
    text_types = TESTED_MULTIMODAL.get(config.model_type, ())
    return config.model_type in TESTED or config.get_text_config().model_type in text_types


def is_causal(config: PreTrainedConfig) -> bool:
    """Whether it is known that no token depends on a later one."""
    return is_tested(config) and all(
        getattr(part, "is_causal", True) and not getattr(part, "use_bidirectional_attention", False)
        for part in (config, config.get_text_config())
    )


def supports_packing(config: PreTrainedConfig) -> bool:
    """Whether examples packed into one row are known not to see each other."""
    return (
        is_causal(config)
        and config.get_text_config().model_type not in _WRONG_WHEN_PACKED
        # Flash attention, for one, follows the positions only in a micro-batch of one row.
        and attention_implementation(config) in (None, "sdpa", "eager")
    )


def takes_examples(config: PreTrainedConfig) -> bool:
    """Whether attention is plain and causal, at most within a window, so that tidemill's can replace it."""
    return supports_packing(config) and attention_implementation(config) in (None, "sdpa")


def compiles(config: PreTrainedConfig, device_type: str, *, fuse: bool, compile: bool) -> bool:
    """Whether the Engine's options ask for `torch.compile`."""
    wide = is_tested(config) and config.get_text_config().hidden_size >= _LEAST_FUSED_WIDTH
    return compile or (fuse and wide and device_type == "cuda")


def media_tokens(config: PreTrainedConfig) -> dict[int, str]:
    """The ids that hold the place of an image, audio or video, each with the setting that names it."""
    names = _MEDIA_TOKENS if config.get_text_config() is not config else ()
    return {token: name for name in names if isinstance(token := getattr(config, name, None), int)}


def has_dropout(config: PreTrainedConfig) -> bool:
    """Of any kind, since families do not agree on a name for attention's."""
    settings = vars(config.get_text_config())
    return any("drop" in name and isinstance(rate, float) and rate > 0 for name, rate in settings.items())


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """None leaves the choice to transformers."""
    chosen: str | None = config._attn_implementation
    # SDPA, the default, silently leaves out the soft cap that Gemma 2 was trained with.
    if chosen is None and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return "eager"
    return chosen
