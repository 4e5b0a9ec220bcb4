"""Random generators as plain values. They use no tensor, so a restore can check one before it reads any."""

import base64
import random
from typing import Any

import numpy as np
import torch

from tidemill._core import Error

TAGS: dict[type, str] = {
    random.Random: "python_random",
    torch.Generator: "torch_random",
    np.random.Generator: "numpy_random",
    np.random.RandomState: "numpy_legacy_random",
}
_ALGORITHMS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(each) for key, each in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def state_of(generator: Any) -> dict[str, Any]:
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return {"version": version, "words": list(words), "gauss": gauss}
    if isinstance(generator, torch.Generator):
        text = base64.b64encode(generator.get_state().numpy().tobytes()).decode()
        return {"device": str(generator.device), "state": text}
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        # The seed sequence decides what `spawn` gives.
        seeds = getattr(generator.bit_generator._seed_seq, "state", None)
        state = {**generator.bit_generator.state, "seeds": seeds}
    if state["bit_generator"] not in _ALGORITHMS:
        raise Error(f"its algorithm {state['bit_generator']} is not one of numpy's own")
    return _plain(state)  # type: ignore[no-any-return]


def algorithm(state: dict[str, Any]) -> str:
    """A generator takes only a state of its own algorithm."""
    return str(state.get("bit_generator") or state.get("device", "")).partition(":")[0]


def set_state(generator: Any, state: dict[str, Any]) -> Any:
    if isinstance(generator, random.Random):
        generator.setstate((state["version"], tuple(state["words"]), state["gauss"]))
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state["state"])), dtype=torch.uint8))
    elif not 0 <= state["state"].get("pos", 0) <= 624 or not 0 <= state.get("buffer_pos", 0) <= 4:
        raise ValueError("a generator's position is out of range")  # numpy would read past its buffer.
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif state["seeds"] and np.lib.NumpyVersion(np.__version__) >= "2.0.0":
        generator.bit_generator.__setstate__((state, np.random.SeedSequence(**state["seeds"])))
    else:
        generator.bit_generator.state = state
    return generator


def make(tag: str, state: dict[str, Any], device: torch.device | None = None) -> Any:
    """`device` overrides that of a torch.Generator."""
    if tag == "python_random":
        return set_state(random.Random(0), state)
    if tag == "torch_random":
        return set_state(torch.Generator(device or state["device"]), state)
    kind = np.random.Generator if tag == "numpy_random" else np.random.RandomState
    seeds = np.random.SeedSequence(**state.get("seeds") or {})
    return set_state(kind(_ALGORITHMS[state["bit_generator"]](seeds)), state)
