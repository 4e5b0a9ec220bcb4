"""Writes a Hugging Face model folder, with one tensor in memory at a time."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from tidemill._archive import safetensors_format
from tidemill._core import Error
from tidemill._engine.hf import config_files, models, side_files, stored, tokenizer_files, vocabulary
from tidemill._engine.hf.conversion import Naming, match
from tidemill._engine.hf.origin import Origin
from tidemill._engine.hf.side_files import CONFIG, GENERATION_CONFIG, Files
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.source import WEIGHTS, WEIGHTS_INDEX, config_from_text, shard_names
from tidemill._engine.options import resolve_dtype
from tidemill._engine.published import PLAIN, Published
from tidemill._storage import publish
from tidemill._tensors import dtype_name

SHARD_BYTES = 5 * 10**9

Tensors = dict[str, torch.Tensor]
# Tensors without data, and what makes them with it.
Piece = tuple[Tensors, Callable[[], Tensors]]


def export(
    folder: str | os.PathLike[str],
    config: PreTrainedConfig | str,
    read: Callable[[str], torch.Tensor],
    *,
    dtype: str | torch.dtype = "float32",
    origin: Origin | None = None,
    progress: Callable[[], object] = lambda: None,
) -> None:
    """`read` takes the names of an Engine's `state_dict()["model"]`; the config may be its JSON text.

    No file in the folder changes until all the new ones are durable. Other files there are left alone.
    Until then, `progress` is called for each tensor and each file.
    """
    stored_dtype = resolve_dtype(dtype, torch.device("cpu"))
    config = config_from_text(config) if isinstance(config, str) else config
    config = stored.unquantised(config)
    origin = origin or Origin(name="", folder="", files={})
    skeleton = Skeleton(config)
    keys, files = origin.tensors, tokenizer_files.portable(dict(origin.files))
    original = stored.without_quantisation(side_files.settings(files, CONFIG)) or None
    unused = origin.unused_tensors(origin.folder)

    # The Engine holds only the language model of some multimodal families.
    no_vision = models.lacks_vision(config, skeleton.model) and (unused is None or keys is None)
    text_only = no_vision and type(skeleton.model.config) is not type(config)
    if text_only:
        config, keys = config.get_text_config(), None
        if getattr(skeleton.model.config, "tie_word_embeddings", False):  # Perhaps by the outer config alone.
            config.tie_word_embeddings = True
        original = original and original.get("text_config", {}) | {"model_type": config.model_type}
        files = {name: data for name, data in files.items() if not side_files.is_processor(name)}
    architecture = type(skeleton.model).__name__
    if keys is None:
        config.architectures = [architecture]
    if original is None:
        config.dtype = stored_dtype
    settings = config_files.describing(config, original)
    if unused is None or keys is None:
        settings = config_files.without_prediction_layers(settings)
    files[CONFIG] = side_files.as_json(
        config_files.for_weights(settings, dtype_name(stored_dtype), architecture)
    )
    if GENERATION_CONFIG in files:
        files[GENERATION_CONFIG] = side_files.as_text(files[GENERATION_CONFIG]).encode()

    pieces = [
        *_trained(skeleton, keys, origin, read, stored_dtype),
        *_copied(unused or {}, origin, config, stored_dtype),
    ]
    _write(Path(folder), pieces, files, origin.settled, progress)
    # Afterwards, so that a warning turned into an error cannot cost the export.
    _report(origin, lost=unused is None, no_vision=no_vision, text_only=text_only)


def _report(origin: Origin, *, lost: bool, no_vision: bool, text_only: bool) -> None:
    result = "without them"
    if text_only:
        result = "the language model alone, with a config to match"
    elif no_vision:
        result = "good only for text (transformers will give its vision tower random weights)"
    if lost:
        warnings.warn(
            f"{origin.folder} no longer holds the {len(origin.unused)} tensors that training did not use, "
            f"such as {min(origin.unused)}, so the export is {result}; to get them, run `tidemill export` on "
            "a checkpoint with --model and a copy of the original model",
            stacklevel=4,
        )
    elif no_vision:
        warnings.warn(
            f"the export is {result}, since no weights are at hand for the other parts of this multimodal "
            "model",
            stacklevel=4,
        )
    if not origin.complete:
        warnings.warn(
            f"the Hub could not be reached, so the export has only those of {origin.name}'s tokenizer and "
            f"processor files that were in the cache; `hf download {origin.name}` fetches them all",
            stacklevel=4,
        )


def _write(
    target: Path, pieces: list[Piece], files: Files, settled: bool, progress: Callable[[], object]
) -> None:
    try:
        target.mkdir(parents=True, exist_ok=True)
        with publish.stage(target) as staging:
            staging.mkdir()
            write_weights(staging, pieces, progress)
            for name, data in (files if settled else tokenizer_files.sharing(files, target)).items():
                if name in (CONFIG, GENERATION_CONFIG) or not os.path.lexists(target / name):
                    (staging / name).parent.mkdir(exist_ok=True)
                    (staging / name).write_bytes(data)
            publish.sync_tree(staging, progress)
            _commit(staging, target)
    except OSError as error:
        raise Error(f"cannot write the model to {target}: {error.strerror or error}") from error


def _trained(
    skeleton: Skeleton,
    keys: list[str] | None,
    origin: Origin,
    read: Callable[[str], torch.Tensor],
    dtype: torch.dtype,
) -> Iterator[Piece]:
    # Buffers keep their precision: DeepSeek's routing bias does not survive bfloat16.
    blanks = {w.name: torch.empty(w.shape, dtype=dtype, device="meta") for w in skeleton.weights}
    blanks |= skeleton.persistent_buffers

    def load(name: str) -> torch.Tensor:
        tensor = read(name)
        if tensor.shape != blanks[name].shape:
            raise Error(f"cannot export {name}: it is {list(tensor.shape)}, not {list(blanks[name].shape)}")
        return tensor.to("cpu", blanks[name].dtype)

    def as_stored(group: Tensors) -> Tensors:
        tensors = naming.to_stored(group)
        for key in tensors.keys() & origin.transposed:
            if tensors[key].shape == blanks[key].shape:
                tensors[key] = tensors[key].mT.contiguous()
        return tensors

    def values(group: list[str]) -> Tensors:
        return as_stored({name: load(name) for name in group})

    aliases = {name: weight.name for weight in skeleton.weights for name in weight.names}
    for key, name in match(skeleton.model, origin.kept_dtypes).plain.items():
        blanks[name] = blanks[name].to(getattr(torch, origin.kept_dtypes[key]))
    naming = Naming(skeleton.model, keys, aliases)
    for group in naming.groups(blanks):
        # A file's header comes first, so each conversion runs once without data to learn its results.
        yield as_stored({name: blanks[name] for name in group}), partial(values, group)


def _copied(
    unused: dict[str, Published], origin: Origin, config: PreTrainedConfig, dtype: torch.dtype
) -> Iterator[Piece]:
    """Bit for bit, unless quantised. The embeddings and head for multi-token prediction grow too."""
    if not unused:
        return
    old_rows = vocabulary.size(config_from_text(side_files.as_text(origin.files[CONFIG])))
    rows = vocabulary.size(config)

    def fitted(key: str, weight: Published) -> Tensors:
        tensor = weight.values() if weight.scheme == PLAIN else weight.values().to(dtype)
        by_token = tensor.shape[:1] == (old_rows,) and ("embed_tokens" in key or "head." in key)
        return {key: vocabulary.grown(tensor, rows) if by_token and rows > old_rows else tensor}

    blanks = {key: fitted(key, weight.blank())[key] for key, weight in unused.items()}
    # Widest first keeps them aligned for readers that map the file.
    for key in sorted(blanks, key=lambda key: (-blanks[key].element_size(), key)):
        yield {key: blanks[key]}, partial(fitted, key, unused[key])


def write_weights(folder: Path, pieces: list[Piece], progress: Callable[[], object] = lambda: None) -> None:
    shards: list[tuple[Tensors, list[Callable[[], Tensors]]]] = []
    room = total = 0
    for blanks, make in pieces:
        size = sum(tensor.nbytes for tensor in blanks.values())
        if size > room or not shards:
            shards.append(({}, []))
            room = SHARD_BYTES
        shards[-1][0].update(blanks)
        shards[-1][1].append(make)
        room -= size
        total += size

    def values(makers: list[Callable[[], Tensors]]) -> Iterator[torch.Tensor]:
        for make in makers:
            progress()
            yield from make().values()

    homes: dict[str, str] = {}
    for number, (layout, makers) in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        described = ((name, dtype_name(each.dtype), each.shape) for name, each in layout.items())
        safetensors_format.write(folder / file, described, values(makers))
        homes |= dict.fromkeys(layout, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def _commit(staging: Path, target: Path) -> None:
    # Without its index a half-replaced set of shards fails to load, where it would otherwise mix two models.
    names = sorted(side_files.names_in(staging), key=lambda name: name in (WEIGHTS, WEIGHTS_INDEX))
    old = {WEIGHTS, WEIGHTS_INDEX, *(file.name for file in target.glob("model-*-of-*.safetensors"))}
    with suppress(Error):  # There may be no index. Some families name their shards in another way.
        old |= {name for name in shard_names(target / WEIGHTS_INDEX) if name.endswith(".safetensors")}
    if WEIGHTS_INDEX in names:
        (target / WEIGHTS_INDEX).unlink(missing_ok=True)
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        publish.put(staging / name, target / name)
    for name in sorted(old.difference(names), key=lambda name: name not in (WEIGHTS, WEIGHTS_INDEX)):
        (target / name).unlink(missing_ok=True)
    publish.sync(target)
