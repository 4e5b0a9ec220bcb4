"""Writes a Hugging Face model folder, with one tensor in memory at a time."""

import copy
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from tidemill._archive import safetensors_format
from tidemill._core import Error
from tidemill._engine.hf import conversion
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.source import GENERATION_CONFIG, WEIGHTS, WEIGHTS_INDEX, config_from_text
from tidemill._engine.options import resolve_dtype
from tidemill._storage import publish
from tidemill._tensors import dtype_name

SHARD_BYTES = 5 * 10**9

Tensors = dict[str, torch.Tensor]


def export(
    folder: str | os.PathLike[str],
    config: PreTrainedConfig | str,
    read: Callable[[str], torch.Tensor],
    *,
    dtype: str | torch.dtype = "float32",
    generation_config: str | None = None,
) -> None:
    """`read` takes the names of an Engine's `state_dict()["model"]`; the configs may be its JSON texts.

    No file in the folder changes until all the new ones are durable. Other files there are left alone.
    """
    stored_dtype = resolve_dtype(dtype, torch.device("cpu"))
    config = config_from_text(config) if isinstance(config, str) else copy.deepcopy(config)
    skeleton = Skeleton(config)
    config.dtype = stored_dtype
    config.architectures = [type(skeleton.model).__name__]
    target = Path(folder)
    try:
        target.mkdir(parents=True, exist_ok=True)
        with publish.stage(target) as staging:
            staging.mkdir()
            _write_weights(staging, skeleton, read, stored_dtype)
            config.to_json_file(staging / "config.json")
            if generation_config is not None:
                (staging / GENERATION_CONFIG).write_text(generation_config, encoding="utf-8")
            _commit(staging, target)
    except OSError as error:
        raise Error(f"cannot write the model to {target}: {error.strerror or error}") from error


def _write_weights(
    folder: Path, skeleton: Skeleton, read: Callable[[str], torch.Tensor], dtype: torch.dtype
) -> None:
    # Buffers keep their precision: DeepSeek's routing bias does not survive bfloat16.
    blanks = {w.name: torch.empty(w.shape, dtype=dtype, device="meta") for w in skeleton.weights}
    blanks |= skeleton.persistent_buffers

    def load(name: str) -> torch.Tensor:
        tensor = read(name)
        if tensor.shape != blanks[name].shape:
            raise Error(f"cannot export {name}: it is {list(tensor.shape)}, not {list(blanks[name].shape)}")
        return tensor.to("cpu", blanks[name].dtype)

    def values(groups: list[list[str]]) -> Iterator[torch.Tensor]:
        for group in groups:
            yield from conversion.to_stored(skeleton.model, {name: load(name) for name in group}).values()

    # A file's header comes first, so each conversion runs once without data to learn its results.
    shards: list[tuple[Tensors, list[list[str]]]] = []
    room = 0
    for group in conversion.export_groups(skeleton.model, blanks):
        stored = conversion.to_stored(skeleton.model, {name: blanks[name] for name in group})
        size = sum(tensor.nbytes for tensor in stored.values())
        if size > room or not shards:
            shards.append(({}, []))
            room = SHARD_BYTES
        shards[-1][0].update(stored)
        shards[-1][1].append(group)
        room -= size

    homes: dict[str, str] = {}
    for number, (layout, groups) in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        described = ((name, dtype_name(each.dtype), each.shape) for name, each in layout.items())
        safetensors_format.write(folder / file, described, values(groups))
        homes |= dict.fromkeys(layout, file)
    if len(shards) > 1:
        total = sum(blank.nbytes for blank in blanks.values())
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def _commit(staging: Path, target: Path) -> None:
    # Without its index a half-replaced set of shards fails to load, where it would otherwise mix two models.
    files = sorted(staging.iterdir(), key=lambda file: file.name in (WEIGHTS, WEIGHTS_INDEX))
    publish.sync_tree(staging)
    names = {file.name for file in files}
    if WEIGHTS_INDEX in names:
        (target / WEIGHTS_INDEX).unlink(missing_ok=True)
    for file in files:
        publish.put(file, target / file.name)
    for old in (target / WEIGHTS, target / WEIGHTS_INDEX, *target.glob("model-*-of-*.safetensors")):
        if old.name not in names:
            old.unlink(missing_ok=True)
    publish.sync(target)
