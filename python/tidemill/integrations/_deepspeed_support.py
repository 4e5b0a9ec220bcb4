"""The DeepSpeed engines that tidemill refuses."""

import re
import warnings
from typing import Any

import torch.distributed as dist

from tidemill._core import Error

# tidemill calls private methods of the engine, and older releases load differently: 0.18 takes nothing from a
# checkpoint of stage 3 under load_module_only.
OLDEST, FIRST_UNTESTED = (0, 20, 2), (0, 21)
_CURE = "pip install 'deepspeed>={},<{}'".format(
    *(".".join(map(str, each)) for each in (OLDEST, FIRST_UNTESTED))
)


def refuse_unsupported(engine: Any) -> None:
    """Raises `Error` unless the engine's state can be saved and restored. It is not collective."""
    from deepspeed import DeepSpeedEngine, __version__

    version = tuple(map(int, re.findall(r"\d+", __version__)[:3]))
    if version < OLDEST:
        raise Error(f"tidemill cannot checkpoint DeepSpeed {__version__}; {_CURE}")
    if version >= FIRST_UNTESTED:
        warnings.warn(
            f"DeepSpeed {__version__} is newer than tidemill has tested: try resuming from a checkpoint "
            f"before a long run, or {_CURE}",
            stacklevel=1,
        )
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
        "tensor or sequence parallelism": not is_pipeline
        and (engine.mp_world_size > 1 or engine.seq_dp_world_size != dist.get_world_size()),
        "mixture-of-experts layers": engine.has_moe_layers,
        "use_node_local_storage": engine.use_node_local_storage(),
        "no optimizer": not hasattr(engine.basic_optimizer, "param_groups"),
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
