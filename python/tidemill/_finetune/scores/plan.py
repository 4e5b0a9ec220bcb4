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
        element, budget = planner.dtype.itemsize, planner.budget
        self.memory = MemoryModel(
            self.sizes, element, planner.device.type, exports=False, ranks=planner.ranks
        )
        self.parameters = sum(block.parameters for block in self.memory.blocks)
        self.pack = families.supports_packing(source.config)
        # With room for padding and the last example, since a second pass would move all the weights again.
        piece = piece_tokens(top_k) + max(piece_tokens(top_k) // 12, planner.example_tokens)
        for shape in self._shapes(piece):
            self.rows, self.tokens = shape
            self.device_bytes = self._device_bytes()
            if budget.device is None or self.device_bytes <= budget.device:
                break
        beside = budget.runtime + self.memory.passing_bytes + _COPIES * piece * record_type(top_k).itemsize
        beside += self.device_bytes * (planner.device.type == "cpu")
        held = offload.arrange(self.memory.shares, element, streaming=False, room=None)
        if planner.setup.offload_dir:
            room = max(0, int((1 - _MARGIN_SHARE) * budget.host) - beside)
            moved = offload.arrange(self.memory.shares, element, streaming=False, room=room)
            # A small model takes less memory than the disk's buffers would.
            held = moved if moved.memory_bytes < held.memory_bytes else held
        self.budget = budget._replace(offload=held, staging=0)
        self.host_bytes, self.disk_bytes = held.memory_bytes + beside, held.disk_bytes

    def problem(self) -> str | None:
        """What the model lacks, and what to do. None if it fits."""
        budget, folders, sharing = self.budget, self._planner.setup.offload_dir, self._planner.host.ranks
        if budget.device is not None and self.device_bytes > budget.device:
            cure = "lower --seq-len, or use a larger GPU"
            return _lacks(self.device_bytes, "device memory", budget.device, cure)
        if self.host_bytes > budget.host:
            cure = "lower --micro-batch-size or --seq-len" if folders else "add --offload-dir DIR"
            return _lacks(sharing * self.host_bytes, "host memory", sharing * budget.host, cure)
        state = disk_space.striped(folders, sharing * self.disk_bytes) if self._planner.present else []
        for folder, needed, free in disk_space.shortages(state):
            return _lacks(needed, f"disk in {folder}", free, "make room, or add another --offload-dir")
        return None

    def _shapes(self, tokens: int) -> Iterator[tuple[int, int]]:
        """Rows and tokens, from the fastest to the smallest."""
        rows, seq_len = self._planner.rows, self._planner.seq_len
        if self._planner.device.type == "cpu":  # It has no link whose transfers a long pass would hide.
            tokens = rows * seq_len
        while tokens > rows * seq_len:
            yield rows, tokens
            tokens //= 2
        while rows:
            yield rows, rows * seq_len
            rows //= 2

    def _device_bytes(self) -> int:
        """An upper bound, since it has the working memory of a layer that is trained."""
        memory, seq_len = self.memory, self._planner.seq_len
        load = Load(self.tokens, self.rows * seq_len, seq_len, not self.sizes.takes_examples)
        scores = self.tokens * record_type(self._top_k).itemsize
        return memory.slot_bytes + memory.working_bytes(load) + 2 * memory.input_bytes(self.tokens) + scores


def _lacks(needed: int, what: str, available: int, cure: str) -> str:
    return f"needs {format_size(needed)} of {what} and has {format_size(available)}; {cure}"
