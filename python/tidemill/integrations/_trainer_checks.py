"""What tidemill's Trainer cannot do, and what it must know of callbacks and subclasses."""

import warnings
from typing import Any

import transformers
from transformers.trainer_callback import TrainerCallback
from transformers.utils import is_sagemaker_mp_enabled

from tidemill._core import Error
from tidemill.integrations._trainer_adapters import has_adapters


def reads_checkpoints(callback: Any) -> bool:
    """Whether `on_save` may look in the checkpoint's folder, which must then be there."""
    on_save = getattr(type(callback), "on_save", TrainerCallback.on_save)
    if on_save is TrainerCallback.on_save or not getattr(callback, "needs_checkpoint_folder", True):
        return False
    if on_save.__qualname__ == "WandbCallback.on_save":
        return bool(callback._log_model == "checkpoint")
    if on_save.__qualname__ == "MLflowCallback.on_save":
        return bool(callback._log_artifacts)
    return True


def writes_model_card(trainer: object, mixin: type) -> bool:
    """Whether a `_save_checkpoint` that the mixin hides is TRL's, which adds that. Others give a warning."""
    classes, found = type(trainer).__mro__, False
    for kind in classes[classes.index(mixin) + 1 :]:
        if kind is transformers.Trainer or (hidden := vars(kind).get("_save_checkpoint")) is None:
            continue
        if kind.__module__.startswith("trl.") and "create_model_card" in hidden.__code__.co_names:
            found = True
        else:
            warnings.warn(
                f"{kind.__name__}._save_checkpoint will not run, since tidemill's takes its place; write "
                "any files of your own in a callback's on_save",
                stacklevel=3,
            )
    return found


def refuse_unsupported(trainer: Any) -> None:
    args, model = trainer.args, trainer.model
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    found = {
        'FSDP1 (fsdp_config={"version": 2} selects FSDP2)': trainer.is_fsdp_xla_enabled
        or (trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2),
        "tensor or context parallelism": (getattr(model, "tp_size", None) or 1) > 1
        or (layout is not None and layout.total_size > layout.dp_replicate_size * layout.dp_shard_size),
        "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        f"the device {args.device.type}": args.device.type not in ("cpu", "cuda", "xpu"),
        "a quantised model without a PEFT adapter": getattr(model, "hf_quantizer", None) is not None
        and not has_adapters(model),
        "push_to_hub": args.push_to_hub,
        "save_on_each_node": args.save_on_each_node,
    }
    if unsupported := [name for name, present in found.items() if present]:
        raise Error(f"tidemill's Trainer does not support {'; '.join(unsupported)}; use the plain Trainer")
