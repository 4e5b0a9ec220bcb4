"""Tensor subclasses that wrap plain tensors and list them with `__tensor_flatten__`, as torchao's do."""

from typing import Any

import torch

from tidemill._state import classes, shards


def is_wrapper_class(kind: type) -> bool:
    return (
        issubclass(kind, torch.Tensor)
        and hasattr(kind, "__tensor_flatten__")
        and hasattr(kind, "__tensor_unflatten__")
    )


def is_wrapper(value: object) -> bool:
    """Also true of a DTensor whose local part is one."""
    return isinstance(value, torch.Tensor) and is_wrapper_class(class_of(value))


def class_of(tensor: Any) -> type:
    return type(shards.local(tensor))


def inner(tensor: Any) -> dict[str, torch.Tensor]:
    part: Any = shards.local(tensor)
    return {name: getattr(part, name) for name in part.__tensor_flatten__()[0]}


def shard_of(tensor: Any) -> list[Any] | None:
    """Of a DTensor that is sharded: its whole shape, and the offset and shape of each box of this rank's."""
    if not shards.is_dtensor(tensor) or shards.local(tensor).shape == tensor.shape:
        return None
    boxes = shards.placement(tensor, "the tensor").boxes
    return [list(tensor.shape), [[list(box.offset), list(box.shape)] for box in boxes]]


def details(tensor: Any) -> dict[str, Any]:
    part: Any = shards.local(tensor)
    return {
        "class": classes.name_of(type(part)),
        "context": part.__tensor_flatten__()[1],
        "dtype": tensor.dtype,
        "shape": list(part.shape),
        "stride": list(part.stride()),
        "parameter": isinstance(tensor, torch.nn.Parameter),
        "requires_grad": tensor.requires_grad,
        "shard": shard_of(tensor),
    }


def make(kind: Any, tensors: dict[str, torch.Tensor], saved: dict[str, Any]) -> torch.Tensor:
    made: torch.Tensor = kind.__tensor_unflatten__(
        tensors, saved["context"], torch.Size(saved["shape"]), tuple(saved["stride"])
    )
    if saved["parameter"]:
        return torch.nn.Parameter(made, saved["requires_grad"])
    return made.requires_grad_() if saved["requires_grad"] else made


def placed_like(part: torch.Tensor, template: Any) -> torch.Tensor:
    """`part` as this rank's share of a tensor that is distributed as `template` is."""
    if not shards.is_dtensor(template):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = template.device_mesh, template.placements
    placed = DTensor.from_local(part, mesh, placements, shape=template.shape, stride=template.stride())
    return placed.to(template.device)  # from_local moves it to the mesh's device, against CPU offloading.
