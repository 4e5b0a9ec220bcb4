"""From a checkpoint to float32 weights, or to DeepSpeed's own files. Either runs in one process."""

import fnmatch
import importlib
import importlib.util
import warnings
from pathlib import Path
from typing import Any

import torch

from tidemill._core import Error
from tidemill._storage.publish import publishing
from tidemill.integrations._deepspeed_layout import MODEL, OPTIM, ZERO, Saved
from tidemill.integrations._deepspeed_tags import THEIR_FILE


def write_files(saved: Saved, out: Path) -> None:
    """One file is in memory at a time, and the folder appears whole or not at all."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with publishing(out) as new:
        new.mkdir()
        for rank in range(saved.ranks):
            for part, name in saved.names(rank).items():
                if not THEIR_FILE.fullmatch(name):
                    raise Error(
                        f"cannot read {saved.path}: {name!a} is not the name of a file of DeepSpeed's"
                    )
                torch.save(saved.read(rank, part), new / name)


def float32_weights(saved: Saved, exclude_frozen: bool) -> dict[str, torch.Tensor]:
    first = saved.read(0, MODEL, moments=False)
    if saved.stage == 0:
        weights = _of_stage_0(saved, first, exclude_frozen)
    else:
        weights = _by_zero_to_fp32(saved, first, exclude_frozen)
    if saved.stage == 1 and not exclude_frozen:  # zero_to_fp32 finds frozen parameters from stage 2 on.
        weights = _tensors(first["module"]) | weights
    # Tied weights stay tied.
    floats = {id(each): each.float() if each.is_floating_point() else each for each in weights.values()}
    return {name: floats[id(each)].detach() for name, each in weights.items()}


def _tensors(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: each for name, each in state.items() if torch.is_tensor(each)}


def _of_stage_0(saved: Saved, contents: dict[str, Any], exclude_frozen: bool) -> dict[str, torch.Tensor]:
    if exclude_frozen:
        raise Error(f"{saved.path} is of stage 0, which does not record what is frozen; do not exclude it")
    weights = _tensors(contents["module"])
    if any(each.dtype in (torch.float16, torch.bfloat16) for each in weights.values()):
        warnings.warn(
            f"{saved.path} is of stage 0, whose master weights have no names; these are the model's 16-bit "
            "weights, widened to float32",
            stacklevel=2,
        )
    return weights


class _Torch:
    """PyTorch, except that `load` reads from the checkpoint."""

    def __init__(self, saved: Saved, first: dict[str, Any]) -> None:
        self._saved, self._first = saved, first
        ranks = range(saved.ranks)
        self.files = {name: (rank, part) for rank in ranks for part, name in saved.names(rank).items()}

    def load(self, name: str, **_: object) -> dict[str, Any]:
        rank, part = self.files[name]
        if (rank, part) == (0, MODEL):
            return self._first
        contents = self._saved.read(rank, part, moments=False)
        if part == OPTIM:  # BF16_Optimizer shards as stage 1 does, but does not say so.
            contents[ZERO].setdefault("zero_stage", 1)
        return contents

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _by_zero_to_fp32(saved: Saved, first: dict[str, Any], exclude_frozen: bool) -> dict[str, torch.Tensor]:
    """Runs a private instance of DeepSpeed's script, so that no other thread sees it changed."""
    spec: Any = importlib.import_module("deepspeed.utils.zero_to_fp32").__spec__
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    reader = _Torch(saved, first)
    if len(fnmatch.filter(reader.files, f"*{OPTIM}.pt")) != saved.ranks:
        raise Error(f"cannot consolidate {saved.path}: it does not have a shard from each of its ranks")
    vars(script).update(
        torch=reader,
        get_checkpoint_files=lambda _, pattern: fnmatch.filter(reader.files, pattern),
        print=lambda *_: None,
        tqdm=lambda items, **_: items,
    )
    gathered = script._get_fp32_state_dict_from_zero_checkpoint(saved.path, exclude_frozen)
    return dict(script.to_torch_tensor(gathered))
