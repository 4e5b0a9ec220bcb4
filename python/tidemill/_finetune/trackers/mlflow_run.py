"""A run in MLflow. Only the worker's process imports this, so it may change the environment."""

import os
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

from tidemill._finetune.trackers.tracker import Identity, Point, Status

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_STORE = "mlflow"


class MlflowRun:
    def __init__(self, folder: Path, known: Identity, resumed: int, settings: dict[str, Any]) -> None:
        # By its defaults MLflow takes four minutes to report a server that is down. The worker tries again.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        # mlflow-skinny has no database, and newer versions use files only if told to.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        if not (store := os.environ.get("MLFLOW_TRACKING_URI")):
            store = str(folder / _STORE)
            _use_files_in(folder)
        self._client = mlflow.MlflowClient()
        wanted = os.environ.get("MLFLOW_RUN_ID") or self._if_there(known.get("id"))
        run = mlflow.start_run(run_id=wanted, run_name=None if wanted else folder.name)
        self._id: str = run.info.run_id
        self.identity, self.place = {"id": self._id}, f"run {self._id} in {store}"
        self._describe(run.data, resumed, settings)

    def _if_there(self, run_id: str | None) -> str | None:
        try:
            there = run_id and self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run_id if there else None

    def _describe(self, before: Any, resumed: int, settings: dict[str, Any]) -> None:
        """A parameter cannot change, so a later value is a tag."""
        params, tags = [], [RunTag("resumed_from", str(resumed))]
        for name, value in settings.items():
            text, tag = str(value)[:MAX_PARAM_VAL_LENGTH], f"changed.{name}"
            if name not in before.params:
                params.append(Param(name, text))
            elif text != before.tags.get(tag, before.params[name]):
                tags.append(RunTag(tag, text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def log(self, points: list[Point]) -> None:
        metrics = [
            Metric(name, value, int(point.time * 1000), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def finish(self, status: Status) -> None:
        mlflow.end_run(_STATUSES[status])


def _use_files_in(folder: Path) -> None:
    # A relative path, because MLflow finds no run below any folder that is named "artifacts".
    os.chdir(folder)
    mlflow.set_tracking_uri(_STORE)
    if not os.environ.get("MLFLOW_EXPERIMENT_ID"):
        os.environ.setdefault("MLFLOW_EXPERIMENT_NAME", "tidemill")
