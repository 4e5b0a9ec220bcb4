"""What the frozen model's pass over the data needs. It has no gradients, moments or saved activations."""

from collections.abc import Iterator

from tidemill._cli.units import format_size
from tidemill._engine import offload, sizes
from tidemill._engine.hf import families
from tidemill._engine.hf.skeleton import EVERYTHING
from tidemill._engine.hf.source import Source
from tidemill._engine.memory import Load, MemoryModel
from tidemill._finetune import disk_space
from tidemill._finetune.planning import Planner
from tidemill._finetune.scores.cache import piece_tokens, record_type

# Of the host's memory, what weights that could be on disk leave for errors of estimate.
_MARGIN_SHARE = 0.05
# A piece's scores as the Engine returns them, as records, and as the bytes of a file.
_COPIES = 3


class ScoringPlan:
    """For one rank, on the machine of `planner`. A pass takes `tokens`, in micro-batches of `rows` rows."""

    def __init__(self, planner: Planner, source: Source, top_k: int | None) -> None:
        self._planner, self.config, self._top_k = planner, source.config, top_k
        self.sizes = sizes.measure(
            source.config, [EVERYTHING], dtype=planner.dtype, files=source.weight_files
        )
        self.memory = MemoryModel(
            self.sizes, planner.dtype.itemsize, planner.device.type, exports=False, ranks=planner.ranks
        )
        self.parameters = sum(block.parameters for block in self.memory.blocks)
        self.pack = families.supports_packing(source.config)
        # With room for padding and the last example, since a second pass would move all the weights again.
        self._piece = piece_tokens(top_k) + max(piece_tokens(top_k) // 12, planner.example_tokens)
        for rows, tokens in self._shapes():
            self._settle(rows, tokens)
            on_host = planner.device.type == "cpu"
            if self._fits_device() and not (on_host and self.host_bytes > self.budget.host):
                break

    def problem(self) -> str | None:
        """What the model lacks, and what to do. None if it fits."""
        budget, folders, sharing = self.budget, self._planner.setup.offload_dir, self._planner.host.ranks
        if not self._fits_device():
            cure = "lower --seq-len, or use a larger GPU"
            return _lacks(self.device_bytes, "device memory", budget.device or 0, cure)
        if self.host_bytes > budget.host:
            cure = "lower --seq-len, or use a larger host" if folders else "add --offload-dir DIR"
            return _lacks(sharing * self.host_bytes, "host memory", sharing * budget.host, cure)
        state = disk_space.striped(folders, sharing * self.disk_bytes) if self._planner.present else []
        for folder, needed, free in disk_space.shortages(state):
            return _lacks(needed, f"disk in {folder}", free, "make room, or add another --offload-dir")
        return None

    def _shapes(self) -> Iterator[tuple[int, int]]:
        """Rows and tokens, from the fastest to the smallest. The size of a step has no part in them."""
        planner, tokens = self._planner, self._piece
        rows, seq_len = planner.setup.sides * planner.most_rows, planner.seq_len
        if self._planner.device.type == "cpu":  # It has no link whose transfers a long pass would hide.
            tokens = rows * seq_len
        while tokens > rows * seq_len:
            yield rows, tokens
            tokens //= 2
        while rows:
            yield rows, rows * seq_len
            rows //= 2

    def _settle(self, rows: int, tokens: int) -> None:
        planner, memory, record = self._planner, self.memory, record_type(self._top_k).itemsize
        self.rows, self.tokens, budget = rows, tokens, planner.budget
        load = Load(tokens, rows * planner.seq_len, planner.seq_len, not self.sizes.takes_examples)
        # An upper bound, since it is the working memory of a layer that is trained.
        working = memory.working_bytes(load)
        self.device_bytes = memory.slot_bytes + working + 2 * memory.input_bytes(tokens) + tokens * record
        beside = budget.runtime + memory.passing_bytes + _COPIES * self._piece * record
        beside += self.device_bytes * (planner.device.type == "cpu")
        held = offload.arrange(memory.shares, memory.element_bytes, streaming=False, room=None)
        if planner.setup.offload_dir:
            room = max(0, int((1 - _MARGIN_SHARE) * budget.host) - beside)
            moved = offload.arrange(memory.shares, memory.element_bytes, streaming=False, room=room)
            # A small model takes less memory than the disk's buffers would.
            held = moved if moved.memory_bytes < held.memory_bytes else held
        self.budget = budget._replace(offload=held, staging=0)
        self.host_bytes, self.disk_bytes = held.memory_bytes + beside, held.disk_bytes

    def _fits_device(self) -> bool:
        return self.budget.device is None or self.device_bytes <= self.budget.device


def _lacks(needed: int, what: str, available: int, cure: str) -> str:
    return f"needs {format_size(needed)} of {what} and has {format_size(available)}; {cure}"
