"""Gives an objective its frozen model's scores: from the cache, or else from one pass before training."""

import gc
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tidemill import Error
from tidemill._cli.terminal import counting, note, progress, warn
from tidemill._cli.units import format_count, format_size, plural
from tidemill._engine.engine import Engine
from tidemill._engine.hf import vocabulary
from tidemill._engine.hf.skeleton import EVERYTHING
from tidemill._engine.hf.source import Source, resolve
from tidemill._finetune import record as records
from tidemill._finetune.inputs import Inputs
from tidemill._finetune.objectives.objective import Objective
from tidemill._finetune.planning import Planner
from tidemill._finetune.scores.cache import Scores
from tidemill._finetune.scores.plan import ScoringPlan
from tidemill._finetune.scores.scorer import Scorer, are_finite
from tidemill._finetune.team import Team
from tidemill._tensors import dtype_name


class _Piece(NamedTuple):
    scores: Scores
    number: int

    @property
    def tokens(self) -> int:
        return self.scores.piece_tokens[self.number]


class Scoring:
    """The methods are in the order of their use. The model always comes from its files, never from a run.

    `check` and `complete` are collective: the ranks take the pieces in turn, and each writes its own.
    """

    def __init__(
        self, objective: Objective, planner: Planner, team: Team | None = None, *, need_weights: bool = True
    ) -> None:
        """A plan does not `need_weights`, though it goes by those that are at hand."""
        assert objective.frozen
        self._objective, self._planner, self.frozen = objective, planner, objective.frozen
        self._name = os.path.expanduser(self.frozen.model)
        at_hand = os.path.isdir(self._name) and (need_weights or any(Path(self._name).glob("*.safetensors")))
        self._find(weights=at_hand)  # A download waits for the other checks.
        self._team = team or Team()
        self._identity: records.Record = {}
        # Those that the run will read, and those among them that the cache lacks.
        self._needed: list[_Piece] = []
        self._missing: list[_Piece] = []

    def problem(self) -> str | None:
        problem = self.plan.problem()
        return problem and f"the {self.frozen.role} {self.frozen.model} {problem}"

    def refuse_early(self, cache: Path) -> None:
        """Before the data is read. If the cache may have the scores, the model need not fit this machine."""
        if not any(cache.glob("*.scores")):
            self._require_fit()

    def identify(self) -> records.Record:
        """Fetches the model. Returns what the run's record must keep."""
        self._find(weights=True)
        source = self._source
        model = records.describe_weights(source.weight_files)
        model["config"] = records.describe_config(source.folder)
        dtype = dtype_name(self._planner.dtype)
        self._identity = model | {"rows": vocabulary.size(source.config), "dtype": dtype}
        return records.describe_teacher(self.frozen.model, model) if self.frozen.top_k else {}

    def open(self, inputs: Inputs, steps: int, cache: Path) -> None:
        """Gives the objective its `scores`, which may not be complete."""
        needed = {}  # By folder, since held-out data may be the same as the data.
        for corpus in inputs.data.corpora.values():
            order, reached = inputs.by_first_use(corpus, steps)
            scores = Scores(cache, corpus, order, self._identity, self.frozen.top_k)
            self._objective.scores[corpus] = scores
            needed[scores.folder] = [_Piece(scores, n) for n in range(scores.pieces_for(reached))]
        self._needed = [piece for pieces in needed.values() for piece in pieces]

    def check(self, *, resuming: bool, own_cache: Path) -> int:
        """Finds what is missing or damaged, and returns the bytes that it will take."""
        team, pieces = self._team, self._needed
        folders = {piece.scores.folder: piece.scores for piece in pieces}
        if team.size > 1:
            team.require_shared(pieces[0].scores.folder.parent, "--cache-dir")
        listed = team.first(lambda: [scores.present() for scores in folders.values()])
        numbers = dict(zip(folders, map(set, listed), strict=True))
        present = [piece for piece in pieces if piece.number in numbers[piece.scores.folder]]
        verdicts = team.each(team.together(lambda: self._verify(present[team.rank :: team.size])))
        sound = {piece for at, piece in enumerate(present) if verdicts[at % team.size][at // team.size]}
        self._missing = [piece for piece in pieces if piece not in sound]
        self._report(len(pieces), damaged=len(present) - len(sound), resuming=resuming)
        if self._missing and len(pieces) < sum(len(each.piece_tokens) for each in folders.values()):
            note(
                f"note: the {self.frozen.role} scores only the data that this run reaches, so more --steps "
                "will load it again"
            )
        for other in sorted(set(own_cache.glob("*.scores")) - folders.keys()):
            note(f"note: {other} has scores for other data, models or flags; remove it to free the space")
        shares = (piece.tokens / piece.scores.corpus.report.tokens for piece in self._missing)
        return round(sum(p.scores.most_bytes * share for p, share in zip(self._missing, shares, strict=True)))

    def complete(self) -> int | None:
        """Computes what `check` found missing. Returns the signal that stopped it, if one did."""
        if not self._missing:
            return None
        self._team.together(self._require_fit)
        signal = self._score_missing()
        self._team.together(gc.collect)  # The Engine has cycles, and the next one needs its memory.
        return signal

    def _require_fit(self) -> None:
        if problem := self.problem():
            raise Error(f"cannot score the data: {problem}")

    def _find(self, *, weights: bool) -> None:
        self._source: Source = resolve(self._name, weights=weights)
        if self.frozen.model == self._objective.options.model:
            self._source = self._source.with_vocabulary(self._planner.sizes.vocab_size)
        self.plan = ScoringPlan(self._planner, self._source, self.frozen.top_k)

    def _verify(self, pieces: list[_Piece]) -> list[bool]:
        verdicts = []
        with counting(f"checking the {self.frozen.role}'s scores", len(pieces)) as advance:
            for piece in pieces:
                verdicts.append(piece.scores.is_sound(piece.number))
                advance(1)
        return verdicts

    def _report(self, pieces: int, *, damaged: int, resuming: bool) -> None:
        role, plan, missing = self.frozen.role, self.plan, len(self._missing)
        if not missing:
            note(f"{role}: its scores are cached, so {self.frozen.model} is not loaded")
            return
        if damaged:
            warn(
                f"{plural(damaged, 'piece')} of the {role}'s cached scores had damage, and will be made again"
            )
        elif resuming:
            note(f"note: the cache lacks scores, so they are computed from {self.frozen.model}")
        on_disk = f", and {format_size(plan.disk_bytes)} of weights on disk" * bool(plan.disk_bytes)
        cached = f"; {pieces - missing:,} of {pieces:,} pieces are cached already" * (missing < pieces)
        note(
            f"{role}: {self.frozen.model}, {format_count(plan.parameters)} parameters, scores "
            f"{plural(sum(piece.tokens for piece in self._missing), 'token')} first, with "
            f"{format_size(plan.host_bytes)} of host memory{on_disk}{cached}"
        )

    def _load(self) -> Scorer:
        options, plan = self._objective.options, self.plan
        engine = Engine.from_pretrained(
            self._source,
            freeze=[EVERYTHING],
            device=self._planner.device,
            dtype=self._planner.dtype,
            offload_dir=options.offload_dir,
            router_loss=False,
            device_memory=options.device_memory,
            fuse=options.fuse,
            compile=options.compile,
            _budget=plan.budget,
            **self._team.collective,
        )
        layout = {"rows": plan.rows, "width": self._planner.seq_len, "pack": options.pack and plan.pack}
        return Scorer(engine, layout, tokens=plan.tokens, top_k=self.frozen.top_k)

    def _score_missing(self) -> int | None:
        team = self._team
        scorer = team.together(self._load)
        total = sum(piece.tokens for piece in self._needed)
        done = total - sum(piece.tokens for piece in self._missing)
        title = f"scoring with the {self.frozen.role}"
        with (
            team.deferred_signals("piece of the scores") as signals,
            progress(title, total, start=done) as update,
        ):
            for start in range(0, len(self._missing), team.size):
                if signals:
                    break
                turn = self._missing[start : start + team.size]
                team.together(
                    partial(self._score, scorer, turn[team.rank] if team.rank < len(turn) else None)
                )
                done += sum(piece.tokens for piece in turn)
                update(done, f"{done:,} of {total:,} tokens")
        return signals[0] if signals else None

    def _score(self, scorer: Scorer, piece: _Piece | None) -> None:
        if piece is None:
            scorer.score([])
            return
        indexes = piece.scores.examples(piece.number)
        found = scorer.score(list(map(piece.scores.corpus.sequences, indexes)))
        for index, each in zip(indexes, found, strict=True):
            if not are_finite(each):
                raise Error(
                    f"the {self.frozen.role} {self.frozen.model} gives example {index + 1:,} a score that is "
                    "not finite; check its weights, or try --dtype float32"
                )
        piece.scores.write(piece.number, found)
