"""What a checkpoint says of its run, under the key "run", and how two such records differ.

Model and data are known by content, so either may move. Later versions must go on reading this layout.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tidemill import Error
from tidemill._archive.samples import sample_digests
from tidemill._cli.terminal import note
from tidemill._cli.units import plural
from tidemill._finetune.data.corpus import Corpus
from tidemill._finetune.folder import MARK, VERSION
from tidemill._finetune.options import KEEPING, OBJECTIVE_FLAGS, Options

Record = dict[str, Any]

_HYPERPARAMETERS = (
    "objective",
    "batch_size",
    "seed",
    "lr",
    "schedule",
    "min_lr",
    "beta1",
    "beta2",
    "eps",
    "weight_decay",
    "max_grad_norm",
    "freeze",
    "eval_fraction",
    "data_weight",
)
# These decide which tensors are trained.
_FIXED = ("freeze", "lora_rank", "lora_target")
_INCIDENTAL_CONFIG = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


def describe_settings(
    options: Options, model_folder: Path, *, seq_len: int, router_loss: bool, objective: Record
) -> Record:
    """`objective` has the settings of the objective."""
    return {
        MARK: VERSION,
        "hyperparameters": {name: getattr(options, name) for name in _HYPERPARAMETERS}
        | {"seq_len": seq_len, "warmup": str(options.warmup), "router_loss": router_loss}
        | _describe_adapter(options)
        | objective,
        "keeping": {name: value for name in KEEPING if (value := getattr(options, name))},
        "model": options.model,
        "config": describe_config(model_folder),
    }


def describe_config(model_folder: Path) -> dict[str, str]:
    # The file, not the loaded config, which gains keys from one transformers release to the next.
    config = json.loads((model_folder / "config.json").read_bytes())
    return {key: json.dumps(config[key], sort_keys=True) for key in config.keys() - _INCIDENTAL_CONFIG}


def _describe_adapter(options: Options) -> Record:
    if (lora := options.lora) is None:
        return {}
    return {
        "lora_rank": lora["r"],
        "lora_target": sorted(set(options.lora_target)) or None,
        "lora_alpha": lora["lora_alpha"],
        "lora_dropout": lora["lora_dropout"],
    }


def describe_data(options: Options, corpus: Corpus) -> Record:
    return {
        "data": [os.fsencode(path).decode(errors="replace") for path in options.data],
        "data_digest": corpus.digest,
        "data_size": {"examples": len(corpus), "tokens": corpus.report.tokens},
    }


def describe_weights(files: Iterable[Path]) -> Record:
    """Samples each tensor of valid safetensors files, since reading them whole would delay every resume."""
    digests = sample_digests(files)
    return {"weights_digest": hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()}


def describe_teacher(name: str, identity: Record) -> Record:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return {"teacher": name, "teacher_digest": digest}


def _shown(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value)) or "not given"
    return "not set" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def _changes(before: Record, now: Record, prefix: str) -> list[str]:
    return [
        prefix
        + (key.replace("_", "-") if prefix == "--" else key)
        + f" was {_shown(before.get(key))} and is now {_shown(now.get(key))}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
    ]


def require_ours(record: object, out: Path) -> None:
    if not isinstance(record, dict) or record.get(MARK) != VERSION:
        raise Error(f"{out} holds checkpoints of another program or a newer tidemill; choose another --out")


def _differs(before: Record, now: Record, key: str) -> bool:
    return key in now and now[key] != before[key]


def _settings(record: Record) -> Record:
    """With what earlier versions, which lacked these flags, did."""
    return {"data_weight": [], "objective": "sft"} | dict(record["hyperparameters"])


def has_other_loss(before: Record, now: Record) -> bool:
    old, new = _settings(before), _settings(now)
    keys = ("objective", *OBJECTIVE_FLAGS[new["objective"]])
    return any(old.get(key) != new.get(key) for key in keys) or bool(_teacher_changes(before, now))


def _teacher_changes(before: Record, now: Record) -> list[str]:
    if "teacher_digest" not in before or not _differs(before, now, "teacher_digest"):
        return []
    return [f"--teacher {now['teacher']} has other weights or another config than {before['teacher']} had"]


def _flag_changes(before: Record, now: Record, *, fixed: bool) -> list[str]:
    both = map(_settings, (before, now))
    old, new = ({key: value for key, value in each.items() if (key in _FIXED) == fixed} for each in both)
    return _changes(old, new, "--")


def fixed_changes(before: Record, now: Record) -> list[str]:
    """Those after which the saved state is no longer this model's."""
    found = _flag_changes(before, now, fixed=True)
    other_model = f"--model {now['model']} is not the {before['model']} that it began with"
    if _differs(before, now, "config"):
        found.insert(0, f"{other_model} ({', '.join(_changes(before['config'], now['config'], '')[:3])})")
    elif _differs(before, now, "weights_digest"):
        found.insert(0, f"{other_model} (its weights differ)")
    return found


def setting_changes(before: Record, now: Record) -> list[str]:
    return _flag_changes(before, now, fixed=False) + _teacher_changes(before, now)


def size_changes(before: Record, now: Record) -> str:
    return ", ".join(_changes(before["data_size"], now["data_size"], "the count of ")) or "the same size"


def data_changes(before: Record, now: Record) -> list[str]:
    if not _differs(before, now, "data_digest"):
        return []
    return [
        f"--data {_shown(now['data'])} does not give the tokens that {_shown(before['data'])} gave "
        f"({size_changes(before, now)}), so the data, its columns, the tokenizer or the chat template changed"
    ]


def note_changes(before: Record, now: Record) -> None:
    if changes := _changes(before["execution"], now["execution"], "--"):
        note(f"note: {'; '.join(changes)}. The run goes on, but not bit for bit as it would have")
    if (old := before.get("ranks", 1)) != (new := now.get("ranks", 1)):
        note(
            f"note: the run had {plural(old, 'rank')} and now has {new}. It goes on with the same examples "
            "in each step, but rounding and dropout's draws differ"
        )
    if before["steps"] != now["steps"]:
        decays = now["hyperparameters"]["schedule"] != "constant"
        rate = ", and the learning rate follows the new length from here" if decays else ""
        note(f"note: the run was to have {before['steps']} steps and now has {now['steps']}{rate}")
