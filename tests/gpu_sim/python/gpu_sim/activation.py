"""Puts PyTorch on the simulated GPU when it is imported. A process that never imports it pays nothing."""

import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def activate_with_torch() -> None:
    sys.meta_path.insert(0, _TorchFinder())


class _TorchFinder:
    """Finds torch as usual, and has its loader call `_activate` afterwards."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_activate(module: ModuleType) -> None:
                execute(module)
                _activate()

            spec.loader.exec_module = execute_and_activate  # type: ignore[method-assign]
        return spec


def _activate() -> None:
    import torch

    from gpu_sim.dispatch import SimulatedKernels, simulating

    # These have no CPU versions. Attention falls back to its math form.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    # Work on a simulated stream is already as late as it can be.
    torch.cuda._sleep = lambda cycles: None

    def simulated(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with simulating():
                return function(*args, **kwargs)

        return wrapper

    # A mode belongs to one thread. PyTorch hands it on to its autograd threads, but Python does not.
    torch._C._push_on_torch_dispatch_stack(SimulatedKernels())
    thread: Any = threading.Thread
    thread._bootstrap_inner = simulated(thread._bootstrap_inner)
    # Printing a tensor turns all modes off, and then computes.
    torch._tensor_str._str_intern = simulated(torch._tensor_str._str_intern)
