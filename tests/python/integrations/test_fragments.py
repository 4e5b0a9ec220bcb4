"""The manual's blocks marked `py` run as printed, given the names that they leave to the reader."""

import json
import re
import runpy
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

import tidemill
from engine.tiny import plain, tiny_engine, tiny_model
from integration_support import EXAMPLES, FRAGMENTS, run_fragment
from tiny_trainer import ROWS, tiny_trainer

CALL = r'run_fragment\(\s*"([\w-]+)"(?:,\s*(\d+))?'


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_fragment_is_run_by_a_test():
    tests = "".join(file.read_text() for file in (EXAMPLES.parent / "tests").rglob("*.py"))
    called = {(page, int(number or 0)) for page, number in re.findall(CALL, tests)}
    assert {(page, n) for page, found in FRAGMENTS.items() for n in range(len(found))} == called


def test_engine():
    # A folder of that name stands in for the download, and a checkpoint for the first 990 steps.
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tiny_model().save_pretrained(name)
    with tidemill.Checkpointer("runs/a") as ckpt:
        ckpt.save(990, {"engine": tidemill.Engine.from_pretrained(name), "rng": tidemill.RngState()})
    names = run_fragment("engine", micro_batches_for=lambda step: [plain(seed=step)])
    assert names["engine"].steps == 10
    assert tidemill.Checkpointer("runs/a").steps() == [990, 1000]
    assert Path("runs/a/model/model.safetensors").exists()


def test_engine_accepts_changes():
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0}}
    first, engine = tiny_engine(), tiny_engine(config=rope)
    first.step([plain()])
    with tidemill.Checkpointer("runs/a") as ckpt:
        ckpt.save(1, first)
        names = {"ckpt": ckpt, "state": engine, "engine": engine, "tree": ckpt.load()}
        with pytest.raises(tidemill.Error, match="rope_theta"):
            ckpt.restore(engine)
        run_fragment("engine", 1, **names)
    assert engine.steps == 1


def test_lora():
    tiny_model().save_pretrained("base")
    run_fragment("lora", tidemill=tidemill, name="base")
    model = transformers.AutoModelForCausalLM.from_pretrained("my-model")
    assert model.dtype == torch.bfloat16
    assert json.loads(Path("my-adapter/adapter_config.json").read_text())["r"] == 16


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp():
    names = run_fragment("dcp", dcp=dcp, state={"w": torch.ones(3)})
    assert names["future"].done()
    assert tidemill.Checkpointer("runs/a").steps() == [0, 200]


def test_trainer():
    first = tiny_trainer("out", max_steps=2)
    first.train()
    args = tiny_trainer("out", max_steps=4).args
    names = {"model": first.model, "args": args, "data": ROWS, "Seq2SeqTrainer": transformers.Seq2SeqTrainer}
    assert run_fragment("trainer", **names)["trainer"].state.global_step == 4


def test_lightning():
    with mock.patch("sys.argv", ["example", "earlier"]):
        module = runpy.run_path(str(EXAMPLES / "lightning_plugin.py"))["Autoencoder"]

    class Brief(module):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    keeper = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
    model, data = Brief(width=8), torch.utils.data.DataLoader(torch.randn(8, 64), 4)
    names = run_fragment(
        "lightning", lightning=lightning, keeper=keeper, model=model, data=data, MyModule=Brief
    )
    torch.testing.assert_close(names["model"].cpu().state_dict(), model.state_dict(), rtol=0, atol=0)


def test_many_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=(tmp_path / "meeting").as_uri(), rank=0, world_size=1)
    try:
        run_fragment("many-ranks", tidemill=tidemill, torch=torch, state={"w": torch.ones(3)}, step=5)
    finally:
        dist.destroy_process_group()
    assert tidemill.Checkpointer("runs/a").steps() == [5]


def test_object_storage(s3):
    s3.client.create_bucket(Bucket="my-bucket")
    with tidemill.Checkpointer("s3://my-bucket/runs/a", storage_options=s3.options) as ckpt:
        ckpt.save(7, {"w": torch.ones(3)})
    assert run_fragment("object-storage", tidemill=tidemill, state={"w": torch.zeros(3)})["last"] == 7
