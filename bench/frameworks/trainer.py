"""Hugging Face's Trainer with its own checkpoints and with tidemill's: a full fine-tune, LoRA, and FSDP2."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers
from peft import LoraConfig, get_peft_model

from bench.frameworks import compare
from bench.frameworks.cpu_fsdp import allow_fsdp_on_the_cpu
from tidemill.integrations.transformers import TidemillTrainer


def train(
    kind: Any, folder: Path, clock: compare.Clock, *, lora: bool = False, fsdp: str | None = None
) -> None:
    """`fsdp` is the kind of state_dict that the plain Trainer saves."""
    sharding: dict[str, Any] = {}
    if fsdp:
        allow_fsdp_on_the_cpu()
        sharding = {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": {"state_dict_type": fsdp}}
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=compare.STEPS,
        save_steps=compare.SAVE_EVERY,
        per_device_train_batch_size=compare.ROWS,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **sharding,
    )
    model = compare.pretrained()
    if lora:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    trainer = kind(model=model, args=args, train_dataset=compare.rows())
    trainer.remove_callback(transformers.PrinterCallback)
    save = trainer._save_checkpoint

    def timed(*args: Any) -> None:
        with clock.saving():
            save(*args)

    trainer._save_checkpoint = timed
    with clock.running():
        trainer.train()


def main() -> None:
    plain, ours = partial(train, transformers.Trainer), partial(train, TidemillTrainer)
    packages = ["transformers", "accelerate"]
    compare.compare("Trainer, full fine-tune", packages, {"Trainer": plain}, ours)
    compare.compare(
        "Trainer, LoRA", [*packages, "peft"], {"Trainer": partial(plain, lora=True)}, partial(ours, lora=True)
    )
    theirs = {
        "Trainer, full state": partial(plain, fsdp="FULL_STATE_DICT"),
        "Trainer, sharded state": partial(plain, fsdp="SHARDED_STATE_DICT"),
    }
    compare.compare("Trainer, FSDP2", packages, theirs, partial(ours, fsdp="FULL_STATE_DICT"), ranks=2)


if __name__ == "__main__":
    main()
