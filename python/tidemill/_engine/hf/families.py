"""What is known of each model family, by its config's `model_type`."""

from transformers import PreTrainedConfig

# The test suite holds each of these equal to plain PyTorch. Any other is checked when it is loaded.
TESTED = frozenset({
    "deepseek_v3", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "llama", "mistral", "mixtral",
    "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_next",
})  # fmt: skip

# gpt-oss builds its mask without the positions, and Qwen3-Next's recurrent layers run across examples.
_LEAK_WHEN_PACKED = frozenset({"gpt_oss", "qwen3_next"})
# Narrower layers are bound by the time to launch their kernels, not by memory traffic.
_LEAST_FUSED_WIDTH = 1024


def is_tested(config: PreTrainedConfig) -> bool:
    return config.model_type in TESTED


def is_causal(config: PreTrainedConfig) -> bool:
    """Whether it is known that no token depends on a later one."""
    both_ways = getattr(config, "use_bidirectional_attention", False)
    return is_tested(config) and bool(getattr(config, "is_causal", True)) and not both_ways


def supports_packing(config: PreTrainedConfig) -> bool:
    """Whether examples packed into one row are known not to see each other."""
    return (
        is_causal(config)
        and config.model_type not in _LEAK_WHEN_PACKED
        # Flash attention, for one, follows the positions only in a micro-batch of one row.
        and attention_implementation(config) in (None, "sdpa", "eager")
    )


def takes_examples(config: PreTrainedConfig) -> bool:
    """Whether attention is plain and causal, at most within a window, so that tidemill's can replace it."""
    return supports_packing(config) and attention_implementation(config) in (None, "sdpa")


def compiles(config: PreTrainedConfig, device_type: str, *, fuse: bool, compile: bool) -> bool:
    """Whether the Engine's options ask for `torch.compile`."""
    gains = device_type == "cuda" and is_tested(config) and config.hidden_size >= _LEAST_FUSED_WIDTH
    return compile or (fuse and gains)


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
