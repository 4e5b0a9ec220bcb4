"""What is known of each model family, by its config's `model_type`."""

from transformers import PreTrainedConfig

# The test suite holds each of these equal to plain PyTorch. Any other is checked when it is loaded.
TESTED = frozenset(
    {
        "deepseek_v3",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "qwen3_next",
    }
)

# gpt-oss builds its mask without the positions, and Qwen3-Next's recurrent layers run across examples.
_LEAK_WHEN_PACKED = frozenset({"gpt_oss", "qwen3_next"})


def is_tested(config: PreTrainedConfig) -> bool:
    return config.model_type in TESTED


def supports_packing(config: PreTrainedConfig) -> bool:
    """Whether examples packed into one row are known not to see each other."""
    return is_tested(config) and config.model_type not in _LEAK_WHEN_PACKED


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """None leaves the choice to transformers."""
    chosen: str | None = config._attn_implementation
    # SDPA, the default, silently leaves out the soft cap that Gemma 2 was trained with.
    if chosen is None and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return "eager"
    return chosen
