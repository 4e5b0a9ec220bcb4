"""PEFT models over a tiny base that lies in a folder, as a real one does."""

import peft
import torch
import transformers

from tiny_trainer import ROWS, tiny_model


def save_base(folder, seed=0):
    tiny_model(seed).save_pretrained(folder)
    return folder


def lora(**settings):
    """Of a rank that makes its tensors large enough to be read lazily."""
    usual = {"r": 32, "target_modules": ["q_proj", "up_proj"], "lora_dropout": 0.1}
    return peft.LoraConfig(**usual | settings)


def load_base(folder, seed=0, kind=transformers.AutoModelForCausalLM, **options):
    """`seed` decides whatever is drawn afterwards: the adapter, new rows and a new head."""
    torch.manual_seed(seed)
    return kind.from_pretrained(folder, **options)


def lora_model(folder, seed=0, **settings):
    return peft.get_peft_model(load_base(folder, seed), lora(**settings))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=ROWS[0]["input_ids"][None]).logits
