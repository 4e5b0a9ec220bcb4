"""What saving needs of `torch.compile`. Its public decorators would import Dynamo, which takes seconds."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """As `torch.compiler.disable`, for code that a signal can start in the middle of a compiled function."""
    frames: Any = torch._C._dynamo.eval_frame
    with suppress(AttributeError):  # It is private, and a later PyTorch without it must still import this.
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def wants_one_graph() -> bool:
    """Whether the code being compiled was given `fullgraph=True`."""
    return bool(sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().one_graph)


vars(wants_one_graph)["_dynamo_marked_constant"] = True  # As `torch.compiler.assume_constant_result`.
