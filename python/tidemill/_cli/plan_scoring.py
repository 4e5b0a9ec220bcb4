"""What `tidemill plan` says of the pass that a frozen model makes over the data before training."""

from typing import Any

from tidemill._cli.terminal import print_table, say
from tidemill._cli.units import format_count, format_duration, format_size
from tidemill._finetune.objectives.objective import Frozen
from tidemill._finetune.pace import Speeds, active_share
from tidemill._finetune.scores.cache import record_type
from tidemill._finetune.scores.plan import ScoringPlan

_MILLION = 1_000_000


def gather(frozen: Frozen, plan: ScoringPlan, speeds: Speeds, folders: int) -> dict[str, Any]:
    """The memory is one rank's. The time leaves out attention, and takes each token for a label."""
    model, ranks = plan.sizes, plan.memory.ranks
    in_layers = (plan.parameters - model.outer.parameters) * active_share(plan.config)
    compute = 2 * (in_layers + model.vocab_size * model.hidden_size) * plan.tokens / speeds.flops
    upload = sum(map(plan.memory.sent_bytes, plan.memory.shares[1:])) / speeds.link
    a_pass = max(compute, upload, plan.disk_bytes / speeds.disk / max(folders, 1))
    return {
        "role": frozen.role,
        "model": frozen.model,
        "parameters": plan.parameters,
        "host_bytes": plan.host_bytes,
        "device_bytes": plan.device_bytes,
        "offloaded_bytes": plan.disk_bytes,
        "seconds_a_million_tokens": a_pass * _MILLION / (ranks * plan.tokens),
        "cached_bytes_a_label": record_type(frozen.top_k).itemsize if frozen.top_k else 0,
    }


def show(figures: dict[str, Any], ranks: int) -> None:
    counts, of_a_rank = f"{format_count(figures['parameters'])} parameters", " of each rank" * (ranks > 1)
    say("", f"Before training, the {figures['role']} scores the data. {figures['model']}: {counts}")
    sizes = [
        (f"  Host memory{of_a_rank}", figures["host_bytes"]),
        (f"  Device memory{of_a_rank}", figures["device_bytes"]),
        (f"  Weights on disk{of_a_rank}", figures["offloaded_bytes"]),
        ("  Cache for a million labels", _MILLION * figures["cached_bytes_a_label"]),
    ]
    time = ("  Time for a million tokens, at best", format_duration(figures["seconds_a_million_tokens"]))
    print_table([*((title, format_size(size)) for title, size in sizes if size), time], align="<>")
