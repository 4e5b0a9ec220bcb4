"""Checks micro-batches, and works out on the host which tokens have a loss, so the device is never asked."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tidemill._core import Error
from tidemill._engine.hf import families
from tidemill._engine.hf.skeleton import Skeleton

IGNORED = -100
_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")
# What processors return for images, audio and video.
_MEDIA_KEY = re.compile(r"pixel|image|video|audio|input_features|aspect_ratio|cross_attention_mask")
# Beside a loss function's own keys, such as image_id, only the media themselves are refused.
_MEDIA_INPUT = re.compile(r"pixel_values|input_features|(image|video|audio)(s?$|_(embeds|features|patches))")
# Processors return these for text too, and then they are all zero.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# These would change what transformers computes, so they must not pass for a loss function's own keys.
_MODEL_KEY = re.compile(
    r"(mm_)?token_type_ids|inputs_embeds|past_key_values|shift_labels|seq_idx|cu_seq_lens_."
)
_ONLY_TEXT = "the Engine trains only on text; leave out the rows that have images, audio or video"

MicroBatches = Iterable[Mapping[str, Any]] | Mapping[str, Any]


@dataclass(frozen=True)
class InputLimits:
    family: str
    input_vocabulary: int
    output_vocabulary: int
    # Set for a family with a learned table of positions.
    positions: int | None
    packing: bool
    # Whether a mask that only pads on the right may be left out.
    drops_masks: bool
    # Whether attention can be given the examples' lengths in place of a mask.
    takes_examples: bool
    # Whether tokens count in the loss even if no label follows them, as they do in a router's.
    counts_every_token: bool
    # Of a multimodal model: the ids that stand for an image or the like, and the config's names for them.
    media_tokens: dict[int, str]


@dataclass(frozen=True)
class MicroBatch:
    """All on the host."""

    # The keyword arguments of the model's forward.
    inputs: dict[str, torch.Tensor]
    # The caller's attention mask, which `inputs` may lack or have replaced.
    mask: torch.Tensor | None
    # For each input token, the token to predict from it, or IGNORED.
    targets: torch.Tensor
    tokens: int
    label_tokens: int
    # Rows and tokens, as the caller gave them.
    shape: tuple[int, int]
    # Of the examples, if attention takes those in place of a mask. All tensors are then one long row.
    lengths: list[int] | None = None
    # [label_tokens, k]: the tokens to score, in place of the targets.
    score_ids: torch.Tensor | None = None
    # What a loss function receives.
    given: dict[str, Any] = field(default_factory=dict)

    def label_places(self) -> torch.Tensor:
        """Where the labels that count are in the caller's flattened rows: one after their targets."""
        return (self.targets.flatten() != IGNORED).nonzero().flatten() + 1

    @property
    def needs_dense_mask(self) -> bool:
        if self.lengths:
            return False
        if (mask := self.inputs.get("attention_mask")) is not None:
            return not mask.all()
        positions = self.inputs.get("position_ids")
        return positions is not None and bool((positions.diff() != 1).any())


def input_limits(
    skeleton: Skeleton, device: torch.device, dtype: torch.dtype, *, router_loss: bool
) -> InputLimits:
    config = skeleton.config.get_text_config()
    tables = [
        module for module in skeleton.model.get_decoder().modules() if isinstance(module, torch.nn.Embedding)
    ]
    # With no mask, transformers leaves grouped queries to SDPA, whose fused GPU kernels for them take only
    # 16-bit floats. Its fallback would hold all the scores.
    takes_examples = families.takes_examples(skeleton.config)
    fused = takes_examples or device.type == "cpu" or dtype != torch.float32
    return InputLimits(
        family=skeleton.config.model_type,
        input_vocabulary=len(skeleton.model.get_input_embeddings().weight),
        output_vocabulary=config.vocab_size,
        positions=getattr(config, "max_position_embeddings", None) if len(tables) > 1 else None,
        packing=families.supports_packing(skeleton.config),
        drops_masks=fused and families.is_causal(skeleton.config),
        takes_examples=takes_examples,
        counts_every_token=router_loss,
        media_tokens=families.media_tokens(skeleton.config),
    )


def read_micro_batches(
    given: MicroBatches, limits: InputLimits, *, scored: bool = False
) -> Iterator[MicroBatch]:
    """If they are `scored`, and not for cross-entropy, they may have `score_ids` and keys of their own."""
    if not isinstance(given, Iterable):
        raise Error(f"expected micro-batches, found a {type(given).__name__}")
    for index, entry in enumerate([given] if isinstance(given, Mapping) else given):
        try:
            batch = _read(entry, limits, scored)
        except Error as error:
            raise Error(f"micro-batch {index}: {error}") from None
        yield batch


def in_runs(batches: Iterator[MicroBatch], tokens: int) -> Iterator[list[MicroBatch]]:
    """Groups of at most this many padded tokens, or of one micro-batch."""
    run: list[MicroBatch] = []
    room = tokens
    for batch in batches:
        if run and batch.targets.numel() > room:
            yield run
            run, room = [], tokens
        run.append(batch)
        room -= batch.targets.numel()
    yield run


@torch.inference_mode(False)
def _read(entry: Any, limits: InputLimits, scored: bool) -> MicroBatch:
    if not isinstance(entry, Mapping):
        raise Error(f"expected a dict with input_ids and labels, found a {type(entry).__name__}")
    given = _text_entries(entry, limits, scored)
    inputs = {key: _matrix(key, value) for key, value in given.items() if key in _KEYS}
    matrices = dict(inputs)
    for key in _KEYS[:2]:
        if key not in inputs:
            raise Error(f"{key} is missing")
    ids = inputs["input_ids"]
    for key, value in inputs.items():
        if value.shape != ids.shape and (key != "position_ids" or value.shape != ids[:1].shape):
            raise Error(f"{key} has shape {list(value.shape)} and input_ids {list(ids.shape)}")
    labels = inputs.pop("labels")
    _report_placeholders(inputs, limits)
    _require_below("input_ids", ids, limits.input_vocabulary)
    _require_below("labels", labels[labels != IGNORED], limits.output_vocabulary)
    if (mask := inputs.get("attention_mask")) is not None:
        _require_below("attention_mask", mask, 2)
    positions = inputs.get("position_ids")
    if limits.positions is not None:
        used = torch.arange(ids.shape[1]) if positions is None else positions
        _require_below(f"positions of this {limits.family} model", used, limits.positions)

    targets = torch.full_like(labels, IGNORED)
    targets[:, :-1] = labels[:, 1:]
    if positions is not None:
        inputs["position_ids"] = positions = positions.expand_as(ids)
        ends = _example_ends(positions, mask)
        if ends.any():
            _prepare_packed(inputs, limits)
            targets[:, :-1][ends] = IGNORED
    if limits.drops_masks and "attention_mask" in inputs and _is_redundant(inputs, targets):
        # Ones allow the fast causal kernels just as no mask does, and GPT-2 does not warn of padding.
        inputs["attention_mask"] = torch.ones_like(ids)
    tokens = ids.numel() if mask is None else int(mask.sum())
    batch = MicroBatch(
        inputs, mask, targets, tokens, int((targets != IGNORED).sum()), (len(ids), ids.shape[1])
    )
    if scored:
        # Copies, since a function that wrote to them could change the backward pass.
        own = {key: matrices[key].clone() if key in matrices else _own(value) for key, value in entry.items()}
        if "score_ids" in given:
            own["score_ids"] = _score_ids(given["score_ids"], batch.shape)
            chosen = own["score_ids"].flatten(0, 1)[batch.label_places()]
            _require_below("score_ids", chosen, limits.output_vocabulary)
            batch = replace(batch, score_ids=chosen)
        batch = replace(batch, given=own)
    return _as_examples(batch, limits) if limits.takes_examples else batch


def _as_examples(batch: MicroBatch, limits: InputLimits) -> MicroBatch:
    """Unchanged if it needs its mask. With only one row, a compiled layer meets only one changing size."""
    ids, mask = batch.inputs["input_ids"], batch.inputs.get("attention_mask")
    if mask is not None and not mask.all():
        return batch
    positions = batch.inputs.get("position_ids", torch.arange(ids.shape[1], device="cpu")).expand_as(ids)
    last = torch.ones_like(ids, dtype=torch.bool)
    last[:, :-1] = _example_ends(positions, mask)
    if not limits.counts_every_token:
        # Padding at position 0 would be an example for each token, and flash attention rounds each up to 128.
        last[:, :-1] &= (batch.targets != IGNORED).flip(1).cummax(1).values.flip(1)[:, :-1]
    ends = last.flatten().nonzero().flatten() + 1
    return replace(
        batch,
        inputs={"input_ids": ids.view(1, -1), "position_ids": positions.reshape(1, -1)},
        mask=None if batch.mask is None else batch.mask.view(1, -1),
        targets=batch.targets.view(1, -1),
        lengths=ends.diff(prepend=ends.new_zeros(1)).tolist(),
    )


def _text_entries(entry: Mapping[str, Any], limits: InputLimits, scored: bool) -> dict[str, Any]:
    given = {key: value for key, value in entry.items() if value is not None}
    is_media = _MEDIA_INPUT.search if scored else _MEDIA_KEY.search
    if media := [key for key in given if is_media(str(key))]:
        raise Error(f"it has {', '.join(media)}, and {_ONLY_TEXT}")
    for key in _TOKEN_TYPES if limits.media_tokens else ():
        if key in given and _matrix(key, given.pop(key)).any():
            raise Error(f"its {key} are not all zero, so they mark an image or the like, and {_ONLY_TEXT}")
    for key in given:
        is_models = _MODEL_KEY.fullmatch(str(key))
        if is_models or not (scored or key in _KEYS):
            others = "" if is_models else ", and score_ids or your own with loss="
            raise Error(f"unknown key {key!r}; the keys are {', '.join(_KEYS)}{others}")
    return given


def _own(value: Any) -> Any:
    """Arrays and lists of numbers become tensors, which autograd may save. The rest stays as it is."""
    if isinstance(value, list | np.ndarray):
        with suppress(TypeError, ValueError, RuntimeError):
            return torch.tensor(value.copy(), device="cpu")
    return tree_map_only(torch.Tensor, lambda each: each.detach().clone(), value)


def _score_ids(value: Any, shape: tuple[int, int]) -> torch.Tensor:
    ids = _own(value)
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.dtype == torch.bool:
        raise Error("score_ids must be integers, of shape [rows, tokens, k]")
    if ids.dim() != 3 or ids.shape[:2] != shape or not ids.numel():
        raise Error(f"score_ids has shape {list(ids.shape)}, where [{shape[0]}, {shape[1]}, k] was expected")
    return ids.to("cpu", torch.int64)


def _report_placeholders(inputs: dict[str, torch.Tensor], limits: InputLimits) -> None:
    """They are what is left of an image if a collator drops its pixels, or a tokenizer renders the chat."""
    for token, setting in limits.media_tokens.items():
        if ((inputs["input_ids"] == token) & (inputs.get("attention_mask", 1) != 0)).any():
            warnings.warn(f"a row has token {token}, the config's {setting}, and {_ONLY_TEXT}", stacklevel=2)


def _matrix(key: str, value: Any) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{key} is not a matrix of integers: {error}") from None
    if tensor.dim() not in (1, 2) or tensor.numel() == 0:
        raise Error(f"{key} must be [rows, tokens] and not empty, but has shape {list(tensor.shape)}")
    integers = tensor.to(torch.int64, copy=True)
    if tensor.is_floating_point() and (key != "attention_mask" or not torch.equal(integers, tensor)):
        raise Error(f"{key} must hold integers, not {tensor.dtype}")
    return integers.reshape(-1, tensor.shape[-1]).contiguous()


def _require_below(what: str, values: torch.Tensor, limit: int) -> None:
    outside = values[(values < 0) | (values >= limit)]
    if len(outside):
        raise Error(f"{what} must be from 0 to {limit - 1}, found {int(outside[0])}")


def _example_ends(positions: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """For each token but a row's last, whether the next belongs to another example."""
    steps = positions.diff()
    if mask is None:
        return steps != 1  # transformers' own rule.
    after_a_token = mask.cummax(dim=1).values[:, :-1].bool()
    return (steps <= 0) & after_a_token & mask[:, 1:].bool()


def _is_redundant(inputs: dict[str, torch.Tensor], targets: torch.Tensor) -> bool:
    """Whether causal attention alone keeps the padding out of the loss."""
    mask, positions = inputs["attention_mask"], inputs.get("position_ids")
    if (mask.diff() > 0).any() or (targets[mask == 0] != IGNORED).any():
        return False
    # With nothing masked, flash attention takes a jump in the positions for the start of another example.
    return positions is None or bool((positions.diff() == 1).all())


def _prepare_packed(inputs: dict[str, torch.Tensor], limits: InputLimits) -> None:
    if not limits.packing:
        raise Error(
            f"position_ids restart, so the rows are packed, and {limits.family} is not known to keep packed "
            "examples apart: give each example a row, with padding"
        )
    # transformers separates examples only without a mask. Padding on the right is never attended to anyway.
    mask = inputs.pop("attention_mask", None)
    if mask is not None and (mask.diff() > 0).any():
        raise Error("packed rows may be padded only on the right")
