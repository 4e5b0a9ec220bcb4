"""Tiny models of each family, batches for them, and plain PyTorch as the reference."""

import copy
from fnmatch import fnmatchcase

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tidemill import Engine
from tidemill._engine import state
from tidemill._engine.memory import Most

VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DENSE = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
MOE = {**DENSE, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "llama": DENSE,
    "qwen2": {**DENSE, **ALTERNATING, "use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": DENSE,
    "mistral": {**DENSE, "sliding_window": 4},
    "gemma2": {**DENSE, **ALTERNATING, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**DENSE, **ALTERNATING},
    "phi3": {"intermediate_size": 48, "num_key_value_heads": 2},
    "gpt2": {
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gpt_neox": {"intermediate_size": 48},
    "olmo2": DENSE,
    "mixtral": {**MOE, "num_local_experts": 4},
    "qwen3_moe": {**MOE, "num_experts": 12, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
    "gpt_oss": {**MOE, **ALTERNATING, "num_local_experts": 4, "max_position_embeddings": 131072},
    "deepseek_v3": {
        "intermediate_size": 48,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "qwen3_next": {
        **MOE,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "smollm3": {**DENSE, **ALTERNATING, "use_sliding_window": True, "no_rope_layers": [1, 0, 0, 1]},
    "glm4_moe": {
        **DENSE,
        "num_hidden_layers": 3,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "attention_bias": True,
        "use_qk_norm": True,
    },
}
# With Adam's usual eps, a gradient that is only rounding noise becomes a full step in either direction.
HYPER = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5}


def tiny_config(family="llama", **changes):
    return AutoConfig.for_model(family, **{**COMMON, **FAMILIES.get(family, {}), **changes})


def tiny_model(family="llama", **changes):
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    attention = "eager" if family == "gemma2" else None
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for value in model.state_dict().values():  # So that biases and persistent buffers matter.
        value += 0.02 * torch.randn_like(value)
    return model


# So that every test has layers of each kind: kept and recomputed, resident and streamed.
MIXED = Most(kept=1, resident=1)
NOTHING, ALL = Most(0, 0), Most()


def keeping(engine, most):
    engine._runner.most = most
    return engine


def tiny_engine(family="llama", *, config=None, most=MIXED, **options):
    torch.manual_seed(0)
    options = {"device": "cpu", "dtype": "float32", **HYPER, **options}
    return keeping(Engine.from_config(tiny_config(family, **config or {}), **options), most)


def twins(folder, family="llama", *, config=None, device="cpu", dtype="float32", most=MIXED, **options):
    """An Engine and a Reference that start from the same weights."""
    model = tiny_model(family, **config or {})
    model.save_pretrained(folder)
    options = {**HYPER, **options}
    engine = Engine.from_pretrained(folder, device=device, dtype=dtype, **options)
    return keeping(engine, most), Reference(model, device, **options)


def plain(rows=2, length=10, seed=0):
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.clone()}


def padded(lengths=(11, 6, 3), seed=1, left=False):
    ids = plain(len(lengths), max(lengths), seed)["input_ids"]
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    # An example's first token has no label: on the left it would be predicted from padding.
    labels = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def packed(lengths=(7, 3, 6), seed=2):
    batch = plain(1, sum(lengths), seed)
    batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
    batch["labels"][batch["position_ids"] == 0] = -100
    return batch


def values(tree):
    """A copy of an Engine's state, or part of it, as torch tensors."""
    if isinstance(tree, Engine):
        return values(tree.state_dict())
    if isinstance(tree, dict):
        return {key: values(value) for key, value in tree.items()}
    return state.read(tree).clone() if isinstance(tree, state.Leaf) else tree


def assert_same_bits(first, second):
    first, second = values(first), values(second)
    for part in ("model", "optimizer"):
        torch.testing.assert_close(first[part], second[part], rtol=0, atol=0)


class Reference:
    def __init__(self, model, device, *, lr, betas, eps, weight_decay, max_grad_norm, freeze=(), **_):
        self.model = copy.deepcopy(model).to(device).train()
        self.device = device
        self.max_grad_norm = max_grad_norm or torch.inf
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad = not any(fnmatchcase(name, pattern) for pattern in freeze)
        groups = [
            {"params": [p for p in self.model.parameters() if p.dim() >= 2], "weight_decay": weight_decay},
            {"params": [p for p in self.model.parameters() if p.dim() < 2], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=lr, betas=betas, eps=eps)

    def loss(self, batches):
        counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
        total = 0
        for batch, count in zip(batches, counts, strict=True):
            inputs = {key: value.to(self.device) for key, value in batch.items()}
            total = total + self.model(**inputs, use_cache=False).loss * count / sum(counts)
        return total

    def step(self, batches):
        self.optimizer.zero_grad()
        loss = self.loss(batches)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        self.optimizer.step()
        return loss.item(), norm.item()


def assert_steps_match(engine, reference, steps, rename=str):
    for seed, batches in enumerate(steps):
        torch.manual_seed(seed)
        expected = reference.step(batches)
        torch.manual_seed(seed)
        result = engine.step(batches)
        torch.testing.assert_close((result.loss, result.grad_norm), expected, rtol=1e-4, atol=0)
    theirs = reference.model.state_dict()
    for name, ours in values(engine)["model"].items():
        torch.testing.assert_close(
            ours, theirs[rename(name)].cpu(), rtol=0, atol=2e-5, msg=lambda m, n=name: f"{n}: {m}"
        )


def without_waiting(method):
    """Makes it an error for `method` to wait for the GPU."""

    def run(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return method(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return run
