"""Lets torchtitan's real Trainer run on the CPU, with gloo. Import this before any other part of torchtitan.

It replaces only the GPU's bookkeeping, a collective of NCCL's, and the attention kernel.
"""

import os
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline")

from torchtitan.tools import utils


def _nothing(*_):
    return None


utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), _nothing),
    current_device=lambda: 0,
    device_count=lambda: 1,
    is_initialized=lambda: False,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: {},
)
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan import trainer  # noqa: E402
from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.models.common.attention import VarlenInnerAttention  # noqa: E402
from torchtitan.models.llama3 import flavors  # noqa: E402


def _attend(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
    """Causal over the whole row, and with dropout, which torchtitan's models otherwise lack."""
    heads = (each.transpose(0, 1)[None] for each in (q_THK, k_THK, v_THV))
    attended = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=scale, enable_gqa=enable_gqa, dropout_p=DROPOUT
    )
    return attended[0].transpose(0, 1)


def _divide_after_summing(module, factor, divide=FSDPModule.set_gradient_divide_factor):
    """gloo cannot do both in one collective."""
    module.set_force_sum_reduction_for_comms(True)
    divide(module, factor)


DROPOUT = 0.0
FSDPModule.set_gradient_divide_factor = _divide_after_summing
VarlenInnerAttention.forward = _attend
distributed.set_pg_timeouts = lambda **_: None  # Its barrier names a GPU.
trainer.time = mock.Mock(wraps=time, sleep=_nothing)  # Rank 0 would sleep for two seconds after training.


def fit(config, *, width, layers, heads):
    """Makes a recipe for Llama's debug model suit the CPU, and gives the model another size."""
    model = config.model
    model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = width
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 256
    model.norm.normalized_shape, config.loss.global_vocab_size = width, 256
    model.layers = flavors._build_llama3_layers(
        n_layers=layers,
        dim=width,
        n_heads=heads,
        hidden_dim=3 * width,
        rope=replace(model.layers[0].attention.rope, dim=width // heads),
        attn_backend="varlen",
        enable_sp=config.parallelism.enable_sequence_parallel,
    )
    config.training.mixed_precision_param = "float32"
    model.local_compile_regions = []
    config.activation_remat = None
    config.comm.trace_buf_size = 0
    config.debug.seed = 0
    config.debug.distinct_seed_mesh_axes = ["pp", "dp_shard"]
    return config
