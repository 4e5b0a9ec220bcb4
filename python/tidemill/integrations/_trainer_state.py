"""What a Trainer's checkpoint holds, and how it goes back into the Trainer. Every call is collective."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tidemill._checkpoint import pending
from tidemill._checkpoint.options import warn_all
from tidemill._checkpoint.ranks import Ranks
from tidemill._core import Error, Reader
from tidemill._state import tree
from tidemill._state.extras import Replicated, RngState
from tidemill._state.reader import open_reader, read_tree
from tidemill._state.restorer import Restorer
from tidemill._storage.location import locate
from tidemill.integrations import _trainer_deepspeed as deepspeed
from tidemill.integrations._trainer_adapters import Adapters, has_adapters


def is_ours(path: str | None) -> bool:
    """Whether it is a checkpoint, and not the plain Trainer's."""
    return path is not None and locate(path).is_checkpoint()


class TrainingState:
    """For one call of `train`. It is made before Accelerate prepares the model."""

    def __init__(self, trainer: Any, model: Any, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self.model = self._bare(model)  # Once, since unwrapping visits every module.
        self.adapters = Adapters(self.model, ranks) if has_adapters(self.model) else None

    def begin(self) -> None:
        """Once the model is prepared and restored."""
        if self.adapters:
            self.adapters.begin()

    def to_save(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self.adapters:
            self.adapters.follow_adapters()
            self.adapters.take_in_changes()
            state["peft"] = self.adapters.text
        state["model"] = self._weights(self.adapters.names if self.adapters else [])
        if not self._trainer.args.save_only_model:
            state.update(self._optimization(), rng=RngState())
            if (reference := self._reference()) is not None:
                state["ref_model"] = self._whole(reference)
        return state

    def load_model(self, path: str, *, accept_changes: bool) -> None:
        with self._reading(path) as reader:
            names = self._names_in(reader, accept_changes)
            self._restore(reader, {"model": self._weights(names) if self.adapters else self.model})

    def load_optimization(self, path: str) -> None:
        with self._reading(path) as reader:
            self._restore(reader, self._optimization())

    def load_reference(self, path: str) -> None:
        if (reference := self._reference()) is None:
            return
        if is_ours(path):
            with self._reading(path) as reader:
                if "ref_model" in _parts(reader):
                    return self._fill(reference, reader)
        warnings.warn(f"{path} has no reference model, so what sync_ref_model had done is lost", stacklevel=2)

    def load_rng(self, path: str) -> None:
        with self._reading(path) as reader:
            self._restore(reader, {"rng": RngState()})

    @contextmanager
    def _reading(self, path: str) -> Iterator[Reader]:
        pending.fence_all()
        self._ranks.renew()  # A save in the background may be using the round before.
        with closing(open_reader(locate(path))) as reader:
            yield reader

    def _bare(self, model: Any) -> Any:
        return self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)

    def _weights(self, names: list[str]) -> Any:
        """`names` are the tensors to take, if the model has adapters."""
        model, wrapped = self.model, self._trainer.model_wrapped
        if adapters := self.adapters:
            return _Weights(lambda: adapters.state_dict(names), adapters.load_state_dict, wrapped)
        return (
            model
            if self._trainer.is_fsdp_enabled
            else _Weights(model.state_dict, model.load_state_dict, wrapped)
        )

    def _optimization(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        if getattr(trainer.accelerator, "scaler", None) is not None:
            state["scaler"] = trainer.accelerator.scaler
        return state

    def _reference(self) -> Any:
        """TRL's reference model, if training changes it."""
        reference = getattr(self._trainer, "ref_model", None)
        changes = reference is not None and getattr(self._trainer.args, "sync_ref_model", False)
        return self._bare(reference) if changes else None

    def _whole(self, reference: Any) -> Any:
        return Replicated(reference)

    def _fill(self, reference: Any, reader: Reader) -> None:
        self._restore(reader, {"ref_model": reference})

    def _names_in(self, reader: Reader, accept_changes: bool) -> list[str]:
        """Of the adapters' tensors to restore. It refuses a checkpoint of another kind of run."""
        parts = _parts(reader)
        if (deepspeed.KEY in parts) != self._trainer.is_deepspeed_enabled:
            saved, this = ("with", "without") if deepspeed.KEY in parts else ("without", "with")
            raise Error(
                f"cannot resume from {reader.path}: it was saved {saved} DeepSpeed, and this run is {this} "
                "it. To train on from its weights, load what `tidemill export` makes of it, and do not resume"
            )
        if self.adapters:
            return self.adapters.names_in(reader, accept_changes=accept_changes)
        if "peft" in parts:
            raise Error(
                f"cannot resume from {reader.path}: it holds PEFT adapters, and this model has none; add the "
                "same adapters first"
            )
        return []

    def _restore(self, reader: Reader, state: dict[str, Any]) -> None:
        """Fills some of a checkpoint's top-level parts in place."""

        def restore() -> None:
            restorer = Restorer(reader, self._ranks.rank, state)
            restorer.read()
            restorer.apply()
            warn_all(restorer.warnings)

        self._ranks.together(restore)


class DeepSpeedTrainingState(TrainingState):
    """The engine's state has the weights that it trains. `model` has any others that must be stored."""

    def begin(self) -> None:
        deepspeed.refuse_unsupported(self._trainer.model_wrapped)
        super().begin()

    def load_model(self, path: str, *, accept_changes: bool) -> None:
        with self._reading(path) as reader:
            tensors = self._beside_engine(self._names_in(reader, accept_changes))
            engine = self._trainer.model_wrapped
            deepspeed.restore_engine(engine, reader, self._ranks, has_adapters=bool(self.adapters))
            deepspeed.fill(tensors, reader, "model")

    def load_optimization(self, path: str) -> None:
        with self._reading(path) as reader:
            self._restore(reader, deepspeed.own_scheduler(self._trainer.lr_scheduler))

    def _weights(self, names: list[str]) -> Any:
        if not self._trainer.args.save_only_model:
            tensors = self._beside_engine(names)
        else:
            tensors = self.adapters.values(names) if self.adapters else self.model.state_dict(keep_vars=True)
        return deepspeed.on_rank_0(tensors, self._ranks.rank)

    def _beside_engine(self, names: list[str]) -> dict[str, Any]:
        tensors = self.adapters.values(names) if self.adapters else {}
        return {
            name: each
            for name, each in tensors.items()
            if isinstance(each, torch.nn.Parameter) and not each.requires_grad
        }

    def _optimization(self) -> dict[str, Any]:
        engine = deepspeed.engine_state(self._trainer.model_wrapped, has_adapters=bool(self.adapters))
        return engine | deepspeed.own_scheduler(self._trainer.lr_scheduler)

    def _whole(self, reference: Any) -> Any:
        return deepspeed.on_rank_0(reference.state_dict(keep_vars=True), self._ranks.rank)

    def _fill(self, reference: Any, reader: Reader) -> None:
        deepspeed.fill(reference.state_dict(keep_vars=True), reader, "ref_model")


class _Weights(torch.nn.Module):
    """The model's state under its own names. As with torch.compile's wrapper, `_orig_mod` shows the
    Checkpointer whether DDP replicates it."""

    def __init__(
        self, get: Callable[[], dict[str, Any]], put: Callable[[Any], object], wrapped: torch.nn.Module
    ) -> None:
        super().__init__()
        self._get, self._put = get, put
        if isinstance(inner := getattr(wrapped, "_orig_mod", wrapped), DistributedDataParallel):
            self._orig_mod = inner

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return self._get()

    def load_state_dict(self, state: Any) -> None:  # type: ignore[override]
        self._put(state)


def _parts(reader: Reader) -> set[str]:
    return set(tree.children(read_tree(reader)))
