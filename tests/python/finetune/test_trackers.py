"""W&B runs offline, and MLflow on files or on a server of the test's own. No test reaches another host."""

import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import tidemill
from tidemill._finetune.metrics import Metrics
from tidemill._finetune.trackers import relay

QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_", "DATABRICKS_", "XDG_", "NETRC")):
            monkeypatch.delenv(name)
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    for name in ("home", "cwd", "run"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "cwd")
    # `make` installs without bytecode, and compiling MLflow anew takes each worker two seconds.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "metrics.jsonl"


def line(step, loss):
    return {"step": step, "loss": loss, "grad_norm": 2.0, "lr": 0.5, "timings": {"forward": 0.25}}


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def curves(points):
    """In the order of logging. Values are text, so that NaN equals NaN."""
    found = defaultdict(list)
    for name, step, value in points:
        found[name].append((step, str(float(value))))
    return dict(found)


def read_tensorboard(folder):
    events = (event for file in sorted(folder.iterdir()) for event in LegacyEventFileLoader(str(file)).Load())
    return curves(
        (each.tag, event.step, each.simple_value) for event in events for each in event.summary.value
    )


def read_wandb(folder):
    """The records of each start, by their kind. Small files are one block of LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    starts = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, records = file.read_bytes()[7:], defaultdict(list)
        assert len(data) < 32_000
        while data:
            end = 7 + int.from_bytes(data[4:6], "little")
            record, data = Record.FromString(data[7:end]), data[end:]
            kind = record.WhichOneof("record_type")
            records[kind].append(getattr(record, kind))
        starts.append(records)
    return starts


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_curves(starts):
    rows = [as_dict(row.item) for records in starts for row in records["history"]]
    return curves((name, row["step"], value) for row in rows for name, value in row.items() if "/" in name)


@pytest.fixture
def read_mlflow(monkeypatch):
    def read(folder):
        from mlflow import MlflowClient

        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
            patch.chdir(folder.parent)
            # MLflow finds no run below a folder named "artifacts" by its absolute path.
            client = MlflowClient(f"{folder.name}/mlflow")
            (run,) = client.search_runs([client.get_experiment_by_name("tidemill").experiment_id])
            history = (client.get_metric_history(run.info.run_id, name) for name in run.data.metrics)
            return run, curves((each.key, each.step, each.value) for points in history for each in points)

    return read


def test_a_moved_and_rolled_back_run_has_the_same_curves_everywhere(tmp_path, capfd, read_mlflow):
    def start(folder, resumed, lr):
        settings = {"lr": lr, "data": [tmp_path / "caf\udce9.jsonl"], "steps": None}
        arguments = (folder / "metrics.jsonl", resumed, folder / "tensorboard")
        return closing(Metrics(*arguments, wandb=True, mlflow=True, settings=settings))

    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    with start(tmp_path / "run", 0, lr=0.5) as metrics:
        assert handlers == [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
        for step, loss in enumerate([4.0, 3.0, math.nan, math.inf], 1):
            metrics.add_step(line(step, loss))
        metrics.add_checkpoint(2, {"stored_bytes": 100})
        metrics.status = "stopped"
    assert read_mlflow(tmp_path / "run")[0].info.status == "KILLED"

    (tmp_path / "artifacts").mkdir()
    moved = (tmp_path / "run").rename(tmp_path / "artifacts" / "moved 100%")
    with start(moved, 2, lr=0.25) as metrics:
        metrics.add_step(line(3, 2.0) | {"eval_loss": 2.5})
        metrics.status = "finished"

    expected = read_tensorboard(moved / "tensorboard")
    assert expected["loss/train"] == [(1, "4.0"), (2, "3.0"), (3, "nan"), (4, "inf"), (3, "2.0")]
    assert (expected["checkpoint/stored_bytes"], expected["loss/eval"]) == ([(2, "100.0")], [(3, "2.5")])
    ids = json.loads((moved / "trackers.json").read_text())

    starts = read_wandb(moved)
    assert wandb_curves(starts) == expected
    assert [(each["run"][0].run_id, each["run"][0].project) for each in starts] == [
        (ids["wandb"]["id"], "tidemill")
    ] * 2
    assert [each["exit"][0].exit_code for each in starts] == [255, 0]
    assert [as_dict(x for update in each["config"] for x in update.update)["lr"] for each in starts] == [
        0.5,
        0.25,
    ]
    assert ("*", "step") in [(each.glob_name, each.step_metric) for each in starts[1]["metric"]]

    run, found = read_mlflow(moved)
    assert found == expected
    assert (run.info.run_id, run.info.run_name, run.info.status) == (ids["mlflow"]["id"], "run", "FINISHED")
    assert run.data.params["lr"] == "0.5"
    assert {name: x for name, x in run.data.tags.items() if "changed" in name} == {"changed.lr": "0.25"}

    printed = capfd.readouterr()
    assert printed.out == "" and not os.listdir()
    assert [text.partition(":")[0] for text in printed.err.splitlines()] == ["W&B", "MLflow"] * 2


def test_a_killed_run_keeps_its_last_step_and_has_failed(path, read_mlflow, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "tides")
    script = (
        "import os, pathlib, sys, time; from tidemill._finetune.metrics import Metrics\n"
        "metrics = Metrics(pathlib.Path(sys.argv[1]), 0, None, wandb=True, mlflow=True)\n"
        "assert not {'wandb', 'mlflow'} & set(sys.modules)\n"
        f"metrics.add_step({line(1, 4.0)})\n"
        "print(*(each._worker.pid for each in metrics._trackers), flush=True)\n"
        "time.sleep(0.3); os.kill(os.getpid(), 9)"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as training:
        workers = [os.pidfd_open(int(pid)) for pid in training.stdout.readline().split()]
    assert len(workers) == 2
    for worker in workers:
        assert select.select([worker], [], [], 30)[0], "a worker outlived training"
        os.close(worker)
    run, found = read_mlflow(path.parent)
    (start,) = read_wandb(path.parent)
    assert found["loss/train"] == wandb_curves([start])["loss/train"] == [(1, "4.0")]
    assert (run.info.status, start["exit"][0].exit_code, start["run"][0].project) == ("FAILED", 1, "tides")


def test_wandb_outlives_a_sigterm_to_every_process_of_the_job(path, capfd):
    with closing(Metrics(path, 0, None, wandb=True)) as metrics:
        metrics.add_step(line(1, 4.0))
        time.sleep(1.5)  # The worker sends once a second.
        worker = metrics._trackers[0]._worker.pid
        lists = Path(f"/proc/{worker}/task").glob("*/children")
        (core,) = (int(pid) for file in lists for pid in file.read_text().split())
        ended = os.pidfd_open(core)
        for pid in (worker, core):
            os.kill(pid, signal.SIGTERM)
        select.select([ended], [], [], 1)
        os.close(ended)
        metrics.add_step(line(2, 3.0))
        metrics.status = "stopped"
    starts = read_wandb(path.parent)
    assert wandb_curves(starts)["loss/train"] == [(1, "4.0"), (2, "3.0")]
    assert starts[-1]["exit"][0].exit_code == 255 and len({each["run"][0].run_id for each in starts}) == 1
    assert "warning" not in capfd.readouterr().err


@pytest.fixture
def server(monkeypatch):
    """Enough of MLflow's REST API for one run, which is named "new"."""
    state = SimpleNamespace(down=False, awake=threading.Event(), steps=[])
    state.awake.set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(404, {"error_code": "RESOURCE_DOES_NOT_EXIST"}) if "old" in self.path else self.run()

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not state.awake.is_set():
                state.awake.wait()
            elif state.down:
                self.answer(503, {"error_code": "TEMPORARILY_UNAVAILABLE"})
            else:
                state.steps += [
                    int(x["step"]) for x in request.get("metrics", []) if x["key"] == "loss/train"
                ]
                self.run()

        def run(self):
            self.answer(200, {"run": {"info": {"run_id": "new", "lifecycle_stage": "active"}}})

        def answer(self, code, body):
            self.send_response(code)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.02]).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", state.url)
        yield state
        state.awake.set()
        http.shutdown()


def test_a_server_that_fails_or_hangs_only_warns(path, server, capfd, monkeypatch):
    monkeypatch.setitem(relay.CLOSE_SECONDS, "finished", 0.5)
    path.with_name("trackers.json").write_text('{"mlflow": {"id": "old"}}')
    metrics = Metrics(path, 0, None, mlflow=True)
    assert "the earlier steps are in the MLflow run old" in capfd.readouterr().err

    def warned():
        metrics.add_checkpoint(1, {"ratio": 1.5})
        return "warning: cannot log to MLflow" in capfd.readouterr().err

    with closing(metrics):
        server.down = True
        metrics.add_step(line(1, 4.0))
        wait_for(warned)
        metrics.add_step(line(2, 3.0))
        server.down = False
        wait_for(lambda: server.steps == [1, 2])

        server.awake.clear()
        began = time.monotonic()
        for step in range(3, 2000):  # More than a pipe holds.
            metrics.add_step(line(step, 2.0))
        metrics.status = "finished"
    assert time.monotonic() - began < 10
    printed = capfd.readouterr()
    assert printed.out == "" and "warning: gave up on MLflow: it did not answer" in printed.err
    assert len(path.read_text().splitlines()) == 1999


def refusal(path, **named):
    path.write_text(before := json.dumps(line(1, 4.0)) + "\n")
    with pytest.raises(tidemill.Error) as error:
        Metrics(path, 0, None, **named)
    assert path.read_text() == before and "\n" not in str(error.value)
    return str(error.value)


def test_mlflow_cannot_start_without_its_server(path, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{host}")
        message = refusal(path, mlflow=True)
    assert f"http://{host}" in message and "hunter2" not in message + path.with_name("mlflow.log").read_text()
    assert message.startswith("cannot start MLflow: ") and "check MLFLOW_TRACKING_URI" in message


def test_wandb_does_not_ask_for_a_login(path, server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    message = refusal(path, wandb=True)
    assert message.startswith("cannot start W&B: ") and "api key" in message.lower().replace("_", " ")
    assert "WANDB_MODE=offline" in message


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise ModuleNotFoundError('no wandb')", "(no wandb): pip install 'tidemill[wandb]'"),
        ("import os; print('noise'); os._exit(3)", "its process ended"),
        ("import time; time.sleep(600)", "did not answer within"),
    ],
)
def test_a_library_that_is_missing_dies_or_hangs(path, tmp_path, monkeypatch, code, words):
    (tmp_path / "wandb.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    if "sleep" in code:
        monkeypatch.setattr(relay, "_START_SECONDS", 0.3)
    assert words in refusal(path, wandb=True)


@pytest.mark.parametrize("text", ["{", "[]", '{"wandb": 3}'])
def test_damaged_ids_are_refused(path, text):
    path.with_name("trackers.json").write_text(text)
    assert "trackers.json is damaged; remove it" in refusal(path, wandb=True)
