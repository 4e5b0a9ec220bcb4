"""The LoRA run whose checkpoint lies in tests/fixtures/trainer-peft. It runs in a copy of that folder."""

import peft
import torch
import transformers

from tidemill.integrations.transformers import TidemillTrainer

TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])


def trainer(seed):
    """Every batch is the same and nothing drops out, so the losses depend on no random generator."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
    args = transformers.TrainingArguments(
        "run",
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=0.05,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    rows = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    return TidemillTrainer(model=model, args=args, train_dataset=rows)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def loss_of(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, labels=TOKENS).loss.item()
