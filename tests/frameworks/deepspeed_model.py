"""A small training run under DeepSpeed, with all that makes resuming hard."""

from frameworks import deepspeed_cpu  # isort: skip

import deepspeed
import torch
import torch.distributed as dist

ACCUMULATION = 2


class Model(torch.nn.Module):
    """It has tied weights, a frozen layer, a buffer that changes, dropout, and sizes that need padding."""

    def __init__(self, width=48):
        super().__init__()
        self.embed = torch.nn.Embedding(101, width)
        self.frozen = torch.nn.Linear(width, width).requires_grad_(False)
        self.up, self.down = torch.nn.Linear(width, 97), torch.nn.Linear(97, width)
        self.head = torch.nn.Linear(width, 101, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.calls += 1
        hidden = torch.nn.functional.dropout(self.up(self.frozen(self.embed(tokens))).relu(), 0.1)
        return torch.nn.functional.cross_entropy(self.head(self.down(hidden)).float(), tokens.roll(1))


def initialize(stage, precision=None, offload=(), seed=0, model=Model, zero=None, **settings):
    deepspeed_cpu.start()
    torch.manual_seed(seed)
    module = model()
    # Under stage 3, there are several sub-groups, and the biases stay gathered between steps.
    zero = {"stage": stage, "sub_group_size": 3000, "stage3_param_persistence_threshold": 200, **(zero or {})}
    zero |= {
        "reduce_bucket_size": 10_000,
        "allgather_bucket_size": 10_000,
        "stage3_prefetch_bucket_size": 5000,
    }
    zero |= {f"offload_{each}": {"device": "cpu"} for each in offload}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": "optimizer" not in offload}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 10}},
        **settings,
    }
    if precision:
        config[precision] = {"enabled": True}
    if precision == "fp16":
        config[precision] |= {"initial_scale_power": 8, "loss_scale_window": 2, "hysteresis": 1}
    trained = [each for each in module.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.dim() > 1], "weight_decay": 0.1},
        {"params": [each for each in trained if each.dim() == 1]},
    ]
    return deepspeed.initialize(model=module, model_parameters=groups, config=config)[0]


def train(engine, steps=1, overflow=False):
    """Each step's data and dropout follow from its number and the rank. Returns the losses."""
    losses = []
    for _ in range(steps):
        torch.manual_seed(100 * engine.global_steps + dist.get_rank())
        for _ in range(ACCUMULATION):
            loss = engine(torch.randint(101, (8,)))
            engine.backward(loss * 1e30 if overflow else loss)
            engine.step()
            losses.append(loss.item())
    return losses


def snapshot(engine):
    """A copy of all that this rank trains on, taken from the live objects."""
    outer = engine.optimizer
    inner = getattr(outer, "optimizer", outer)
    masters = getattr(outer, "fp32_partitioned_groups_flat", None) or [
        each for group in inner.param_groups for each in group["params"]
    ]
    return {
        "weights": [getattr(each, "ds_tensor", each).detach().clone() for each in engine.module.parameters()],
        "calls": engine.module.calls.item(),
        "masters": [each.detach().clone() for each in masters],
        "moments": [
            {name: torch.as_tensor(value).clone() for name, value in inner.state.get(each, {}).items()}
            for each in masters
        ],
        "scale": dict(vars(outer.loss_scaler)) if hasattr(outer, "loss_scaler") else None,
        "counts": (engine.global_steps, engine.global_samples, engine.skipped_steps),
        "scheduler": engine.lr_scheduler.last_batch_iteration,
    }
