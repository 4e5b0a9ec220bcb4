"""`tidemill export` of a Trainer's checkpoint: a folder for `from_pretrained`."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from tidemill._engine.hf import versions  # noqa: F401 (it refuses an old transformers)

# isort: split
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tidemill._archive import safetensors_format
from tidemill._cli.terminal import note
from tidemill._cli.weights import Weight
from tidemill._core import Error, Reader
from tidemill._engine.hf import side_files
from tidemill._engine.hf.conversion import Naming
from tidemill._engine.hf.export import Piece, Tensors, write_weights
from tidemill._engine.hf.side_files import CONFIG, Files
from tidemill._tensors import dtype_name, torch_dtype
from tidemill.integrations._trainer_record import canonical

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class Trained:
    """A checkpoint's weights. Tied ones share one blank, which is a tensor without data."""

    blanks: Tensors
    read: Callable[[str], torch.Tensor]

    @classmethod
    def in_memory(cls, tensors: Tensors) -> Self:
        blanks = {id(each): torch.empty_like(each, device="meta") for each in tensors.values()}
        return cls({name: blanks[id(each)] for name, each in tensors.items()}, tensors.__getitem__)

    @classmethod
    def of(
        cls, weights: dict[str, Weight], read: Callable[[str], torch.Tensor], deepspeed: Reader | None
    ) -> Self:
        """With those that DeepSpeed's engine held, if it is that kind of checkpoint."""
        by_stored = {
            each.stored_name: torch.empty(each.shape, dtype=torch_dtype(each.dtype), device="meta")
            for each in weights.values()
        }
        held = _consolidated(deepspeed) if deepspeed else {}
        blanks = cls.in_memory(held).blanks | {
            name: by_stored[each.stored_name] for name, each in weights.items()
        }
        return cls(blanks, lambda name: read(name) if name in weights else held[name])

    def widest_first(self) -> list[str]:
        """This order keeps them aligned for readers that map the file."""
        return sorted(self.blanks, key=lambda name: -self.blanks[name].element_size())

    def write(self, file: Path) -> None:
        names = self.widest_first()
        layout = ((name, dtype_name(self.blanks[name].dtype), self.blanks[name].shape) for name in names)
        safetensors_format.write(file, layout, map(self.read, names))

    def cast(self, dtype: str | None) -> "Trained":
        if dtype is None:
            return self

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(torch_dtype(dtype)) if tensor.dtype in _CASTABLE else tensor

        blanks = {id(each): cast(each) for each in self.blanks.values()}
        return Trained(
            {name: blanks[id(each)] for name, each in self.blanks.items()}, lambda n: cast(self.read(n))
        )


def _consolidated(reader: Reader) -> Tensors:
    if not importlib.util.find_spec("deepspeed"):
        raise Error(f"cannot export {reader.path}: DeepSpeed must join its shards; pip install deepspeed")
    from tidemill.integrations._deepspeed_state import consolidate

    return {canonical(name): each for name, each in consolidate(reader, "deepspeed").items()}


def small_files(checkpoint: str, model: str | None, tokenizer: str | None, template: str | None) -> Files:
    """Those in the checkpoint's folder, or else `model`'s, with what the flags replace."""
    files = side_files.read(checkpoint, Path(checkpoint)).files if Path(checkpoint).is_dir() else {}
    if CONFIG not in files and model:
        files = _files_of(model) | files
    if tokenizer:
        theirs = {name: data for name, data in _files_of(tokenizer).items() if side_files.is_tokenizer(name)}
        if not theirs:
            raise Error(f"{tokenizer} has no tokenizer; give --tokenizer a model that has one")
        files = {name: data for name, data in files.items() if not side_files.is_tokenizer(name)} | theirs
    if template:
        try:
            text = side_files.as_text(Path(template).expanduser().read_bytes())
        except (OSError, UnicodeError) as error:
            raise Error(f"cannot read the chat template {template}: {error}") from None
        stale = {side_files.PROCESSOR_TEMPLATE, *filter(side_files.is_named_template, files)}
        files = {name: data for name, data in files.items() if name not in stale}
        files[side_files.TEMPLATE] = text.replace("\r\n", "\n").encode()
    return files


def _files_of(name: str) -> Files:
    if (folder := Path(name).expanduser()).is_dir():
        return side_files.read(str(folder), folder).files
    try:
        found = transformers.utils.cached_file(name, CONFIG)
    except (OSError, ValueError) as error:
        raise Error(f"cannot find {name}: {str(error).splitlines()[0]}") from None
    return side_files.read(name, Path(str(found)).parent).files


def write_files(folder: Path, files: Files) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def write_model(folder: Path, trained: Trained, files: Files) -> None:
    """As `save_pretrained` would, but with one tensor in memory at a time."""
    settings = side_files.settings(files, CONFIG)
    if model := _skeleton(settings, trained.blanks):
        settings["architectures"] = [type(model).__name__]
        pieces = list(_as_published(model, trained))
    else:
        pieces = list(_as_stored(trained))
    write_weights(folder, pieces)
    if CONFIG not in files:
        note(f"note: no {CONFIG} lies in a local folder with the checkpoint; --model gives the export one")
    elif floats := [each.dtype for each in trained.blanks.values() if each.dtype in _CASTABLE]:
        _set_dtype(settings, dtype_name(max(floats, key=floats.count)))
        files = files | {CONFIG: side_files.as_json(settings)}
    write_files(folder, files)


def _set_dtype(settings: dict[str, Any], dtype: str) -> None:
    settings["dtype"] = dtype
    for part in settings.values():
        if isinstance(part, dict) and "model_type" in part and "dtype" in part:
            _set_dtype(part, dtype)


def _as_stored(trained: Trained) -> Iterator[Piece]:
    def values(name: str) -> Tensors:
        return {name: trained.read(name)}

    for name in trained.widest_first():
        yield {name: trained.blanks[name]}, partial(values, name)


def _as_published(model: Any, trained: Trained) -> Iterator[Piece]:
    """Under the names and in the shapes of the family's files, and without the copies of tied weights."""
    blanks = trained.blanks
    tied = {name for name, source in model.all_tied_weights_keys.items() if blanks[name] is blanks[source]}
    naming = Naming(model, None, {})

    def values(group: list[str]) -> Tensors:
        return naming.to_stored({name: trained.read(name) for name in group})

    for group in naming.groups(name for name in trained.widest_first() if name not in tied):
        yield naming.to_stored({name: blanks[name] for name in group}), partial(values, group)


def library_classes(settings: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The config, and transformers' own classes for it, the one that it names first. No other code is run."""
    if (kind := settings.get("model_type", "")) not in CONFIG_MAPPING:
        return None, []
    config = CONFIG_MAPPING[kind].from_dict(dict(settings))
    module = type(config).__module__.replace(".configuration_", ".modeling_")
    family = (
        getattr(importlib.import_module(module), "__all__", []) if importlib.util.find_spec(module) else []
    )
    names = dict.fromkeys([*(settings.get("architectures") or []), *family])
    found = [getattr(transformers, name, None) for name in names]
    return config, [each for each in found if getattr(each, "config_class", None) is type(config)]


def _skeleton(settings: dict[str, Any], blanks: Tensors) -> Any:
    """A model without data that has exactly these weights. Earlier releases did not record its class."""
    config, classes = library_classes(settings)
    named = settings.get("architectures") or []
    for kind in classes if not named or hasattr(transformers, named[0]) else ():
        try:
            with torch.device("meta"):
                model = kind(config)
        except Exception:  # A class of the family that this config does not suit.
            continue
        shapes = {name: each.shape for name, each in model.state_dict().items()}
        if shapes == {name: each.shape for name, each in blanks.items()}:
            return model
    if settings:
        note("note: this is not one of transformers' own models, so its weights keep the names that it has")
    return None
