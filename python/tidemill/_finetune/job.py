"""What a run's flags, and its model's config and tokenizer, settle. Each rank works it out for itself."""

import os

import torch

from tidemill import Error
from tidemill._engine.engine import Engine
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.families import supports_packing
from tidemill._engine.hf.source import Source, resolve
from tidemill._engine.hf.stored import require_readable
from tidemill._engine.options import resolve_device
from tidemill._finetune import objectives
from tidemill._finetune import record as records
from tidemill._finetune.dataset import read_tokenizer
from tidemill._finetune.folder import RunFolder
from tidemill._finetune.loop import step_seed
from tidemill._finetune.options import Options
from tidemill._finetune.planning import Planner
from tidemill._finetune.team import Team
from tidemill._tensors import dtype_name


class Job:
    """`record` fills up as the command goes. Only rank 0's becomes whole, and only that is saved."""

    def __init__(self, options: Options, team: Team) -> None:
        self.folder, self._team = RunFolder(options.out), team
        for place in options.offload_dir:
            if place.resolve().is_relative_to(self.folder.model.resolve()):
                raise Error(
                    f"--offload-dir {place} is where the model will be written; choose another folder"
                )
        self._name = os.path.expanduser(options.model)
        # A download waits for the other checks. Weights in a folder cost nothing to check now.
        source = resolve(self._name, weights=os.path.isdir(self._name))
        require_readable(source.config, f"model {options.model}")
        resolve_device(options.device)  # An unusable GPU is refused before a tokenizer is downloaded.
        self.tokenizer = read_tokenizer(self._name, options.model)
        self.objective = objectives.choose(options, source.config, self.tokenizer)
        self.options = options = self.objective.options
        self.cache = options.cache_dir or self.folder.cache
        routed = options.router_loss
        if routed is None:
            routed = bool(getattr(source.config, "output_router_logits", False))
        text_routed = getattr(source.config.get_text_config(), "output_router_logits", False)
        self.has_router_loss = bool(text_routed if options.router_loss is None else options.router_loss)
        self.planner = Planner(
            options,
            source.config,
            files=source.weight_files,
            ranks=team.size,
            whole_micro_batches=self.has_router_loss,
        )
        # The router loss would count a packed row's padding, which no mask marks.
        self.pack = options.pack and supports_packing(source.config) and not self.has_router_loss
        self.record = records.describe_settings(
            options,
            source.folder,
            seq_len=self.planner.seq_len,
            router_loss=routed,
            objective=self.objective.settings(),
        )
        if source.weight_files:
            self.record |= records.describe_weights(source.weight_files)
        self.rows_needed = vocabulary.rows_needed(source.config, self.tokenizer)
        self.planner.resize(self.rows_needed)

    def execution(self) -> records.Record:
        """What changes a result only by rounding."""
        planner = self.planner
        return {
            "device": planner.device.type,
            "dtype": dtype_name(planner.dtype),
            "micro_batch_size": planner.rows,
            "pack": self.pack,
            "update": self.options.update,
            "compile": planner.compiles,
        }

    def fetch_weights(self) -> Source:
        source = resolve(self._name).with_vocabulary(self.planner.sizes.vocab_size)
        if "weights_digest" not in self.record:
            self.record |= records.describe_weights(source.weight_files)
        return source

    def load_engine(self, source: Source, staging: int, *, restoring: bool) -> Engine:
        """Collective."""
        options, planner = self.options, self.planner
        make = Engine._for_restore if restoring else Engine.from_pretrained
        torch.manual_seed(step_seed(options.seed, 0))  # For a new adapter.
        engine = make(
            source,
            device=planner.device,
            dtype=options.dtype,
            lr=options.lr,
            betas=(options.beta1, options.beta2),
            eps=options.eps,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm or None,
            update=options.update,
            freeze=options.freeze,
            lora=planner.lora,
            offload_dir=options.offload_dir,
            router_loss=options.router_loss,
            device_memory=options.device_memory,
            fuse=options.fuse,
            compile=options.compile,
            trace=options.trace is not None,
            _budget=planner.budget._replace(staging=staging),
            **self._team.collective,
        )
        if not self.objective.dropout:
            engine._templates.turn_dropout_off()
        return engine
