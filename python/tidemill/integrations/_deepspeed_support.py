"""The DeepSpeed engines that tidemill refuses."""

from typing import Any

import torch.distributed as dist

from tidemill._core import Error


def refuse_unsupported(engine: Any) -> None:
    """Raises `Error` unless the engine's state can be saved and restored. It is not collective."""
    from deepspeed import DeepSpeedEngine

    if not isinstance(engine, DeepSpeedEngine):
        raise Error(f"expected the engine that deepspeed.initialize returns, found a {type(engine).__name__}")
    if found := [name for name, is_used in _unsupported(engine).items() if is_used]:
        raise Error(
            f"tidemill cannot checkpoint a DeepSpeed engine with {' and '.join(found)}; train without that, "
            "or keep DeepSpeed's own checkpoints for this engine"
        )


def _unsupported(engine: Any) -> dict[str, object]:
    from deepspeed import DeepSpeedEngine, DeepSpeedHybridEngine, PipelineEngine

    zero, kind = engine._config.zero_config, type(engine)
    offloads = (zero.offload_optimizer, zero.offload_param)
    is_pipeline = isinstance(engine, PipelineEngine)
    saving = ("save_checkpoint", "load_checkpoint")
    return {
        "NVMe offload": any(each is not None and each.device == "nvme" for each in offloads),
        "pipeline parallelism": is_pipeline,
        "tensor parallelism": not is_pipeline
        and (engine.mp_world_size > 1 or engine.seq_dp_world_size != dist.get_world_size()),
        "mixture-of-experts layers": engine.has_moe_layers,
        "use_node_local_storage": engine.use_node_local_storage(),
        "no optimizer": not hasattr(engine.basic_optimizer, "param_groups"),
        "MiCS": getattr(zero, "mics_shard_size", 0) > 0,
        "elastic_checkpoint under stage 3": zero.elastic_checkpoint and zero.stage == 3,
        # These update or move the state outside the engine's step.
        "ZenFlow": getattr(zero, "zenflow", None) is not None,
        "Reflow": getattr(zero, "reflow", None) is not None,
        "SuperOffload": getattr(zero.offload_optimizer, "super_offload", False),
        "DeepCompile": getattr(getattr(engine._config, "compile_config", None), "deepcompile", False),
        "the hybrid engine": isinstance(engine, DeepSpeedHybridEngine),
        f"the checkpoints of its subclass {kind.__name__}": any(
            getattr(kind, name) is not getattr(DeepSpeedEngine, name) for name in saving
        ),
    }
