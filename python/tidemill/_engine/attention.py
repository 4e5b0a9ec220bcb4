"""Causal attention within each example of a packed row, with no mask over the row.

Tensors are [tokens, heads, size]. Keys and values may have fewer heads than queries.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby

import torch
from torch.nn import functional

from tidemill._engine.hf.source import first_line

# A window's mask covers this many queries at a time.
_QUERY_BLOCK = 1024
_MOST_PLANS = 8
_PLANNED_MULTIPLE = 128


class Examples:
    """Where a micro-batch's examples lie. `starts` is on the device, in int32, and ends with the total."""

    def __init__(self, lengths: Sequence[int], starts: torch.Tensor) -> None:
        self.starts = starts
        self.longest = max(lengths)
        # Neighbours of one length, as (count, length).
        self.runs = [(len(list(same)), length) for length, same in groupby(lengths)]


class Plans:
    """cuDNN's attention is the fastest on an H100, but it builds a plan for each new shape."""

    def __init__(self) -> None:
        self._shapes: set[tuple[int, int]] = set()

    def admit(self, rows: int, length: int) -> bool:
        """Round lengths are those that come again."""
        if length % _PLANNED_MULTIPLE == 0 and len(self._shapes) < _MOST_PLANS:
            self._shapes.add((rows, length))
        return (rows, length) in self._shapes


@contextmanager
def cudnn(allowed: bool) -> Iterator[None]:
    """Unlike `sdpa_kernel`, this turns on no kernel that the user has turned off."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        torch.backends.cuda.enable_cudnn_sdp(before and allowed)
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    examples: Examples,
    *,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> torch.Tensor:
    """A token sees the `window` tokens that end with itself."""
    window = window if window is not None and window < examples.longest else None
    size = value.shape[-1]
    if size < query.shape[-1]:  # Flash attention takes heads of one size.
        value = functional.pad(value, (0, query.shape[-1] - size))
    kernel = None
    if (window or len(examples.runs) > 1) and not dropout and size <= query.shape[-1] and _has_flash(query):
        kernel = _checked_varlen(query.device, query.shape[1], key.shape[1], query.shape[2])
    output = (kernel or partial(_by_example, dropout=dropout))(query, key, value, examples, window, scale)
    return output if output.shape[-1] == size else output[..., :size]


def _has_flash(query: torch.Tensor) -> bool:
    size = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and size % 8 == 0
        and size <= 256
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def _by_example(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    examples: Examples,
    window: int | None,
    scale: float | None,
    dropout: float = 0,
) -> torch.Tensor:
    # A GPU's other kernels do not take grouped heads, and SDPA would then hold all the scores.
    grouped = query.is_cpu or (_has_flash(query) and not window)
    if not grouped and key.shape[1] < query.shape[1]:
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    sdpa = partial(
        functional.scaled_dot_product_attention,
        dropout_p=dropout,
        scale=scale,
        enable_gqa=key.shape[1] < query.shape[1],
    )
    tokens = [count * length for count, length in examples.runs]
    parts = [each.split(tokens) if len(tokens) > 1 else [each] for each in (query, key, value)]
    outputs = []
    for run, *inputs in zip(examples.runs, *parts, strict=True):
        rows = [each.unflatten(0, run).transpose(1, 2) for each in inputs]
        output = _in_window(sdpa, rows, window) if window and window < run[1] else sdpa(*rows, is_causal=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _in_window(sdpa: Callable[..., torch.Tensor], rows: list[torch.Tensor], window: int) -> torch.Tensor:
    query, key, value = rows
    block = min(_QUERY_BLOCK, query.shape[2])
    # The last `block` columns are the queries' own keys. Every block takes a corner of this one mask.
    ones = torch.ones(block, window - 1 + block, dtype=torch.bool, device=query.device)
    mask = torch.zeros_like(ones, dtype=query.dtype).masked_fill_(~ones.triu().tril(window - 1), -torch.inf)
    outputs = []
    for index, queries in enumerate(query.split(block, dim=2)):
        start, count = index * block, queries.shape[2]
        before = min(start, window - 1)
        seen = slice(start - before, start + count)
        corner = mask[:count, window - 1 - before : window - 1 + count].contiguous()
        outputs.append(sdpa(queries, key[:, :, seen], value[:, :, seen], attn_mask=corner))
    return torch.cat(outputs, dim=2)


@cache
def _varlen_attn() -> Callable[..., torch.Tensor] | None:
    """PyTorch's function, if it has one that takes a scale and a window, as it does from 2.11 on."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    known = inspect.signature(varlen_attn).parameters
    if not {"scale", "window_size"} <= known.keys():
        return None
    # Versions without this argument take grouped heads unasked.
    return partial(varlen_attn, **({"enable_gqa": True} if "enable_gqa" in known else {}))  # type: ignore


def _at_once(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    examples: Examples,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    function = _varlen_attn()
    assert function
    layout = examples.starts, examples.starts, examples.longest, examples.longest
    return function(query, key, value, *layout, scale=scale, window_size=(window - 1 if window else -1, 0))


@cache
def _checked_varlen(
    device: torch.device, heads: int, key_heads: int, size: int
) -> Callable[..., torch.Tensor] | None:
    """`_at_once`, if for such heads its output and gradients are SDPA's."""
    if _varlen_attn() is None:
        return None
    examples = Examples([150, 1, 41], torch.tensor([0, 150, 151, 192], dtype=torch.int32, device=device))
    generator = torch.Generator(device).manual_seed(0)
    *inputs, gradient = (
        torch.randn(192, count, size, dtype=torch.bfloat16, device=device, generator=generator)
        for count in (heads, key_heads, key_heads, heads)
    )

    def results(kernel: Callable[..., torch.Tensor], window: int | None) -> list[torch.Tensor]:
        output = kernel(*(each.requires_grad_() for each in inputs), examples, window, 0.5 * size**-0.5)
        return [each.float() for each in (output.detach(), *torch.autograd.grad(output, inputs, gradient))]

    problem = "its results differ from SDPA's"
    try:
        with torch.enable_grad():
            pairs = (zip(results(_at_once, w), results(_by_example, w), strict=True) for w in (None, 5))
            if all((ours - sdpa).norm() <= 0.03 * sdpa.norm() for each in pairs for ours, sdpa in each):
                return _at_once
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        problem = first_line(error)
    slower = f"tidemill runs attention on {device} an example at a time, which is slower than varlen_attn"
    warnings.warn(f"{slower}: {problem}", RuntimeWarning, stacklevel=2)
    return None
