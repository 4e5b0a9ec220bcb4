"""The small files of a Trainer's checkpoint."""

import copy
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save
from transformers.trainer_callback import ExportableState

from tidemill.integrations._trainer_adapters import base_of


def state_text(trainer: Any) -> str:
    """The text of trainer_state.json."""
    # Rebuilt whole: Trainer appends to the list of a repeated callback class, and restores its oldest.
    states: dict[str, list[Any]] = {}
    for callback in (*trainer.callback_handler.callbacks, trainer.control):
        if isinstance(callback, ExportableState):
            states.setdefault(type(callback).__name__, []).append(callback.state())
    state = trainer.state
    state.stateful_callbacks.update({name: of[0] if len(of) == 1 else of for name, of in states.items()})
    # Trainer's own way copies and indents the whole log, which takes long late in a run.
    return json.dumps({field.name: getattr(state, field.name) for field in fields(state)}) + "\n"


def describe(trainer: Any, bare: Any, folder: Path) -> None:
    """Writes the configs, the tokenizer and the arguments."""
    model = base_of(bare)
    config: Any = getattr(model, "config", None)
    if hasattr(config, "architectures"):  # Until now it names the class that the model was published as.
        config = copy.deepcopy(config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        if getattr(model, "_auto_class", None) is not None:
            own = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
            custom_object_save(object.__new__(own), folder, config=config)
    tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    for part in (config, getattr(model, "generation_config", None), tokenizer):
        if part is not None and hasattr(part, "save_pretrained"):
            part.save_pretrained(folder)
    text = json.dumps(trainer.args.to_dict(), indent=2, default=str)
    (folder / "training_args.json").write_text(text + "\n", encoding="utf-8")
