"""What a checkpoint keeps for an export, under the key "export", and finding it when it keeps nothing."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tidemill import Error
from tidemill._cli.terminal import note, warn
from tidemill._engine.hf import side_files, source, tokenizer_files, vocabulary
from tidemill._engine.hf.changes import changed_settings
from tidemill._engine.hf.origin import Origin
from tidemill._engine.hf.side_files import CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, Files
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._finetune import old_runs
from tidemill._finetune.dataset import read_tokenizer
from tidemill._finetune.folder import RunFolder
from tidemill._finetune.record import Record, describe_weights

_VERSION = 1
_MOST_NAMES_SHOWN = 10


def to_state(origin: Origin) -> dict[str, Any]:
    return {"version": _VERSION} | asdict(origin)


def _from_state(state: dict[str, Any]) -> Origin:
    if state["version"] != _VERSION:
        raise Error(f"cannot export a run whose export has version {state['version']}; upgrade tidemill")
    if strange := [name for name in state["files"] if not side_files.is_side_file(name)]:
        raise Error(f"cannot export the file {strange[0]!r}, which is no model's; upgrade tidemill")
    return Origin(**{each.name: state[each.name] for each in fields(Origin) if each.name in state})


def note_left_out(origin: Origin) -> None:
    if names := origin.left_out:
        more = f" and {len(names) - _MOST_NAMES_SHOWN} more" * (len(names) > _MOST_NAMES_SHOWN)
        note(f"note: not copied from {origin.name}: {', '.join(names[:_MOST_NAMES_SHOWN])}{more}")


@dataclass(frozen=True, kw_only=True)
class Request:
    """`tidemill export`'s view of an Engine's checkpoint, and its flags."""

    config_text: str
    generation_config: str | None
    # Only a run's checkpoint has a record, and one that release 1 wrote has no export.
    record: Record | None
    export: dict[str, Any] | None
    checkpoint: str
    model: str | None
    tokenizer: str | None
    chat_template: str | None

    @property
    def _run(self) -> RunFolder:
        """What lies around a checkpoint that was taken out of its run is not that run's."""
        path = Path(self.checkpoint).absolute()
        run = RunFolder(path.parent.parent)
        return run if path.parent == run.checkpoints else RunFolder(path)

    def resolve(self) -> tuple[PreTrainedConfig, Origin]:
        config = source.config_from_text(self.config_text)
        origin = self._kept(self.export) if self.export else self._found(config)
        if self.generation_config:
            stored = {GENERATION_CONFIG: self.generation_config.encode()}
            origin = replace(origin, files=stored | origin.files)
        if self.tokenizer:
            others = tokenizer_files.split(origin.files)[1]
            origin = replace(origin, files=others | _tokenizer_files(self.tokenizer))
        template = old_runs.read_template(Path(self.chat_template)) if self.chat_template else None
        stop_tokens: list[int] = []
        if self.record and not self.export:
            template, stop_tokens = old_runs.training(self._run, self.record, origin.files, template)
        elif template is None and (template := origin.chat_template) and self.tokenizer:
            note("note: the tokenizer gets the chat template that the run trained with")
        if CONFIG in origin.files:
            own = source.config_from_text(side_files.as_text(origin.files[CONFIG]))
            config = vocabulary.resized(own, vocabulary.size(config))
        if not tokenizer_files.split(origin.files)[0]:
            note("No tokenizer was found for this checkpoint; --tokenizer NAME|DIR adds one to the folder.")
        note_left_out(origin)
        return config, origin.trained_with(template, stop_tokens)

    def places(self, base: str) -> list[str]:
        """Where the model that training began with may be now, if the checkpoint names it `base`."""
        if self.model:
            return [self.model]
        kept = [self.export["folder"]] if self.export else []
        kept += [json.loads(self.config_text).get("_name_or_path") or ""]
        near = map(str, self._run.places(self.record["model"])) if self.record else ()
        return list(dict.fromkeys([*filter(os.path.isdir, (*kept, *near)), base]))

    def _kept(self, state: dict[str, Any]) -> Origin:
        origin = _from_state(state)
        if self.model:
            folder = source.resolve(self.model).folder
            if origin.unused_tensors(folder) is None:
                raise Error(
                    f"--model {self.model} lacks the untrained tensors of {origin.name}, such as "
                    f"{min(origin.unused)}, or has other values; give the model that the run began with"
                )
            return replace(origin, folder=str(folder))
        places = (Path(origin.folder), self._run.model, *self._run.places(origin.name))
        found = (place for place in places if origin.unused_tensors(place) is not None)
        return replace(origin, folder=str(next(found, origin.folder)))

    def _found(self, config: PreTrainedConfig) -> Origin:
        if self.model:
            return self._read_source(self.model, config)
        reason = "the checkpoint does not say which model training began with"
        for name in self._candidates():
            try:
                return self._read_source(name, config)
            except Error as error:
                reason = str(error)
        warn(
            f"the export is made without the original model's files, since {reason}. It may then need this "
            "version of transformers to load correctly; --model NAME|DIR says where the original is"
        )
        files = old_runs.remaining_files(self._run, self.record) if self.record else {}
        return Origin(name="", folder="", files=files)

    def _candidates(self) -> Iterator[str]:
        if self.record:
            folders = [str(path) for path in self._run.places(self.record["model"]) if path.is_dir()]
            yield from folders or [self.record["model"]]
        elif os.path.isabs(folder := json.loads(self.config_text).get("_name_or_path") or ""):
            yield folder

    def _read_source(self, name: str, config: PreTrainedConfig) -> Origin:
        found = source.resolve(name)
        model = Skeleton(found.config).model
        same_size = vocabulary.resized(found.config, vocabulary.size(config))
        live = same_size.to_json_string(use_diff=False)
        differences = list(changed_settings(self.config_text, live, same_size, model).values())
        if (
            self.record
            and describe_weights(found.weight_files)["weights_digest"] != self.record["weights_digest"]
        ):
            differences.append("its weights differ")
        if differences:
            raise Error(f"{name} is not the model that training began with ({differences[0]})")
        return Origin.of(found, model)


def _tokenizer_files(name: str) -> Files:
    tokenizer = read_tokenizer(name := os.path.expanduser(name), name)
    anchors = (source.fetch(name, file) for file in (TOKENIZER_CONFIG, TOKENIZER, CONFIG))
    folder = next((file.parent for file in anchors if file), Path(name))
    files = tokenizer_files.split(side_files.read(name, folder).files)[0]
    settings = side_files.settings(files, TOKENIZER_CONFIG)
    if not settings.get("tokenizer_class"):  # It came from a config.json that stays behind.
        kind = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
        files[TOKENIZER_CONFIG] = side_files.as_json(settings | {"tokenizer_class": kind})
    return files
