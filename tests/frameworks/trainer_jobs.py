"""What the ranks of test_trainer_sharded.py run. An epoch is three steps on two ranks."""

import os
import runpy
import signal

from frameworks import deepspeed_cpu

# isort: split
import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import DistributedType, PartialState
from torch.distributed.tensor import DTensor

import tidemill
from integration_support import EXAMPLES, assert_same
from tidemill.integrations.trl import TidemillDPOTrainer
from tiny_peft import load_base, lora
from tiny_tokenizer import tiny_tokenizer
from tiny_trainer import ARGUMENTS, BEST, AtStep, saves_recorded, scripted_scores, tiny_model, tiny_trainer

allow_fsdp_on_the_cpu = runpy.run_path(EXAMPLES.parent / "bench/frameworks/cpu_fsdp.py")[
    "allow_fsdp_on_the_cpu"
]
WORDS = ["the", "tide", "turns", "the", "mill", "and", "the", "mill", "grinds"]
PAIRS = datasets.Dataset.from_list(
    [{"prompt": f"{WORDS[at]} ", "chosen": WORDS[at + 1], "rejected": WORDS[at - 1]} for at in range(8)]
)


def save_base_for_text(folder):
    model = tiny_model()
    model.resize_token_embeddings(320, mean_resizing=False)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def adapted(base, seed):
    """With frozen tensors to store too: new rows in the embeddings, and a second adapter."""
    model = load_base(base, seed)
    model.resize_token_embeddings(66, mean_resizing=False)
    model = peft.get_peft_model(model, lora())
    model.add_adapter("idle", lora())
    return model


def settings(sharding):
    if sharding == "ddp":
        return {"ddp_backend": "gloo"}
    if sharding == "fsdp":
        allow_fsdp_on_the_cpu()
        return {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": {"activation_checkpointing": True}}
    deepspeed_cpu.start()
    # Accelerate takes DeepSpeed only without use_cpu, and would then see one process.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    zero = {"stage": int(sharding[-1])}
    zero |= {"stage3_param_persistence_threshold": 0} if sharding == "zero3" else {}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto"}
    config |= {"gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}
    if sharding == "zero1":  # The engine then holds the scheduler.
        config["scheduler"] = {
            "type": "WarmupLR",
            "params": {"warmup_num_steps": "auto", "warmup_max_lr": "auto"},
        }
    return {"deepspeed": config, "use_cpu": False, "ddp_backend": "gloo"}


def make(folder, sharding, base, seed=0, **arguments):
    arguments = {"max_steps": 6, "data_seed": 0, **settings(sharding), **arguments}
    # Under stage 3, from_pretrained partitions a model only while such arguments exist.
    _partitioning = transformers.TrainingArguments(folder, **settings(sharding))
    trainer = tiny_trainer(folder, model=adapted(base, seed) if base else None, seed=seed, **arguments)
    torch.manual_seed(100 * seed + int(os.environ["RANK"]))  # Each rank has its own dropout.
    return trainer


def whole(value):
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    if hasattr(value, "ds_id"):
        with deepspeed_cpu.deepspeed.zero.GatheredParameters([value]):
            return value.detach().clone()
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return value


def weights(trainer):
    return whole(trainer.model.state_dict(keep_vars=True))


def result(trainer):
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return weights(trainer), losses


def train(folder, sharding, base):
    make(folder, sharding, base).train()


def resume_after_a_kill(folder, sharding, base):
    """Gives the last weights."""
    plain = make(folder / "plain", sharding, base, kind=transformers.Trainer, save_steps=4)
    plain.train()
    expected = result(plain)
    assert plain.is_fsdp_enabled == (sharding == "fsdp") and plain.is_deepspeed_enabled == (
        "zero" in sharding
    )
    assert sorted(each.name for each in (folder / "run").glob("checkpoint-*")) == ["checkpoint-2"]
    resumed = make(folder / "run", sharding, base, seed=1)
    with saves_recorded() as lazy:
        resumed.train(resume_from_checkpoint=True)
    assert lazy == [False, True]
    assert all(isinstance(each, DTensor) == (sharding == "fsdp") for each in resumed.model.parameters())
    assert_same(result(resumed), expected)
    if not base:
        migrated = make(folder / "migrated", sharding, base, seed=1, save_strategy="no")
        migrated.train(folder / "plain/checkpoint-4")
        assert_same(result(migrated), expected)

    best = []
    given = {"callbacks": [AtStep({2: lambda: best.append(weights(chooser))})]}
    given["compute_metrics"] = scripted_scores([9, 1])
    chooser = make(folder / "best", sharding, base, max_steps=3, given=given, **BEST)
    chooser.train()
    assert_same(weights(chooser), best[0])
    return expected[0]


def reshard(folder, base):
    """Gives the weights and the optimizer's state as they are restored from step 4."""
    seen = []

    class Looking(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            seen.append((weights(trainer), whole(optimizer.state_dict()["state"])))

    sharding = "fsdp" if int(os.environ["WORLD_SIZE"]) > 1 else "ddp"
    given = {"callbacks": [Looking()]}
    trainer = make(folder / "resharded", sharding, base, seed=1, max_steps=5, given=given)
    trainer.train(folder / "run/checkpoint-4")
    assert trainer.state.global_step == 5
    return seen[0]


def terminate_one_rank(folder, base):
    terminate = AtStep({4: lambda: dist.get_rank() == 1 and os.kill(os.getpid(), signal.SIGTERM)})
    arguments = {"enable_jit_checkpoint": True, "save_strategy": "no"}
    make(folder / "run", "ddp", base, given={"callbacks": [terminate]}, **arguments).train()
    assert tidemill.load(folder / "run/checkpoint-4", rank=1)["scheduler"]["last_epoch"] == 4
    resumed = make(folder / "run", "ddp", base, seed=1, **arguments)
    resumed.train(resume_from_checkpoint=True)
    plain = make(folder / "plain", "ddp", base, kind=transformers.Trainer, save_strategy="no")
    plain.train()
    assert_same(result(resumed), result(plain))
    allow_fsdp_on_the_cpu()
    with pytest.raises(tidemill.Error, match="FSDP1"):
        tiny_trainer(
            folder / "old",
            ddp_backend="gloo",
            fsdp=True,
            fsdp_config={"version": 1, "sync_module_states": False},
        )


def look_on_one_rank(folder):
    seen = []

    class Looking(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen.append((folder / f"checkpoint-{state.global_step}").is_dir())

    trainer = make(folder, "ddp", None, max_steps=4, given={"checkpoint_options": {"timeout": 15}})
    if dist.get_rank() == 0:
        trainer.add_callback(Looking())
    trainer.train()
    return seen


def follow_the_policy(folder, base):
    """DPO with a reference model that changes, in bfloat16 under ZeRO stage 3."""
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True

    def run(name, resume=None, **arguments):
        arguments |= settings("zero3") | {"bf16": True, "gradient_checkpointing": False}
        arguments |= {"max_steps": 3, "sync_ref_model": True, "ref_model_sync_steps": 2}
        args = trl.DPOConfig(str(folder / name), **ARGUMENTS | arguments)
        trainer = TidemillDPOTrainer(load_base(base), load_base(base), args, train_dataset=PAIRS)
        trainer.train(resume)
        return result(trainer)

    expected = run("whole")
    assert_same(run("resumed", folder / "whole/checkpoint-2"), expected)
    run("weights", save_only_model=True)
    assert_same(dict(tidemill.load(folder / "weights/checkpoint-3")["model"]), expected[0])


def save_after_an_evaluation(folder, base):
    """TRL's loss never calls the output head, so FSDP2 still takes its group for being in a forward pass."""
    arguments = settings("fsdp") | {"bf16": False, "gradient_checkpointing": False, "max_steps": 4}
    args = trl.DPOConfig(str(folder), **ARGUMENTS | arguments, eval_strategy="steps", eval_steps=2)
    model = peft.get_peft_model(load_base(base), lora())
    model.base_model.model.model.norm.weight.requires_grad = True
    trainer = TidemillDPOTrainer(model, None, args, train_dataset=PAIRS, eval_dataset=PAIRS)
    trainer.train()
    stored = tidemill.load(folder / "checkpoint-4")["model"]
    expected = {name for name in weights(trainer) if "lora_" in name or ".model.norm" in name}
    assert stored.keys() == expected, stored.keys() ^ expected
    assert_same(dict(stored), {name: each for name, each in weights(trainer).items() if name in stored})
