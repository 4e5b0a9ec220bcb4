"""What the ranks do in the tests of a sharded Engine. Without a group, one process does the same."""

import functools
import os
import time
import warnings
from contextlib import nullcontext, suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import tidemill
from engine.test_offload_faults import files_limited_to
from engine.tiny import HYPER, padded, plain, tiny_config, values
from released import over_a_base
from released import version_1 as v1
from tidemill import Checkpointer, Engine, Error
from tidemill._engine.hf import export, skeleton
from tidemill._engine.hf.stored import Stored
from tidemill.integrations.dcp import TidemillWriter

FROZEN = ["*.mlp.*", "*embed*"]
# A source's folder or a family, and options. On three ranks the last has fewer rows of most tensors, and
# none of four experts or of an adapter of rank 2.
MODELS = {
    "tied": ("qwen2", {}),
    "scalar": ("llama", {"update": "streaming", "max_grad_norm": None}),
    "on_disk": ("gpt2", {"dtype": "bfloat16", "_tiers": 4}),
    "expanded": ("mxfp4/", {}),
    "expanded_by_blocks": ("fp8/", {}),
    "packed": ("fp8/", {"freeze": FROZEN, "_tiers": 4}),
    "lora": ("mxfp4/", {"lora": {"r": 2}}),
    "narrow": ("float16/", {"freeze": FROZEN}),
    "grown": ("peft/base/", {"lora": "peft/adapter"}),
    "copied": ("copies/base/", {"lora": "copies/adapter"}),
}
# Long enough for a busy machine, and short enough to outwait.
TIMEOUT = 8
SMALL = {"num_hidden_layers": 2}


def in_group(job):
    @functools.wraps(job)
    def run(folder, *args):
        os.chdir(folder)
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "the embeddings grow")
        dist.init_process_group("gloo")
        result = job(*args)
        dist.barrier()
        return result

    return run


def group():
    return dist.group.WORLD if dist.is_initialized() else None


def rank():
    return dist.get_rank() if group() else 0


def _with_a_scalar(config, dtype, build=skeleton.build_model):
    model = build(config, dtype)
    model.model.norm.weight = torch.nn.Parameter(torch.empty((), dtype=dtype))
    return model


def of_kind(name):
    return mock.patch.object(skeleton, "build_model", _with_a_scalar) if name == "scalar" else nullcontext()


def make(name, **changes):
    source, options = MODELS[name]
    options = {"device": "cpu", "dtype": "float32", **HYPER, "group": group(), **options, **changes}
    if "_tiers" in options:
        options["offload_dir"] = "state"
    torch.manual_seed(rank())
    if source.endswith("/"):
        return Engine.from_pretrained(source, **options)
    layers = {"layer_types": ["full_attention"] * 2} if source == "qwen2" else {}
    return Engine.from_config(tiny_config(source, **SMALL, **layers), **options)


def train(engine, step):
    batches = [plain(seed=step), padded(seed=step), plain(1, 7, seed=step + 9)]
    return engine.step(batches[rank() :: dist.get_world_size() if group() else 1]).loss


def save(engine, folder, step=1, **options):
    with Checkpointer(folder, group=group(), **options) as ckpt:
        ckpt.save(step, {"engine": engine, "epoch": 1})


def restore(engine, folder):
    with Checkpointer(folder, group=group()) as ckpt:
        return ckpt.restore({"engine": engine, "epoch": 0})


def write(engine, folder):
    engine.save_pretrained(f"{folder}/model")
    if engine._state.adapter:
        engine.save_adapter(f"{folder}/adapter")


def begin(name, out):
    """Saves after no step, one and two. Returns the losses."""
    with of_kind(name):
        engine = make(name)
        save(engine, f"{out}/{name}/0")
        losses = [train(engine, 1)]
        with Checkpointer(f"{out}/{name}/1", group=group()) as ckpt:
            ckpt.save(1, {"engine": engine, "epoch": 1})
            write(engine, f"{out}/{name}")
            losses.append(train(engine, 2))
        save(engine, f"{out}/{name}/2")
    return losses


def resume(name, source, out, exports=True):
    with of_kind(name):
        engine = make(name)
        assert restore(engine, f"{source}/{name}/1") == 1
        if exports:
            save(engine, f"{out}/{name}/1")
            write(engine, f"{out}/{name}")
        loss = train(engine, 2)
        save(engine, f"{out}/{name}/2")
    return loss


@in_group
def begin_and_resume(names):
    return {
        name: (begin(name, "three"), resume(name, "three", "three-again", exports=False)) for name in names
    }


@in_group
def resume_from_others(sources):
    return {name: resume(name, source, f"two-from-{source}") for name, source in sources.items()}


@in_group
def restore_released():
    engine = Engine.from_config(v1.llama_config(), device="cpu", freeze="*.input_layernorm.*", group=group())
    with Checkpointer(v1.FIXTURES / "engine", group=group()) as ckpt:
        ckpt.restore({"engine": engine}, partial=True)
    save(engine, "version-1")
    for name, options in over_a_base.ENGINES.items():
        engine = Engine.from_pretrained(
            over_a_base.FIXTURES / name / "base", device="cpu", group=group(), **options
        )
        engine.load_state_dict(tidemill.load(over_a_base.FIXTURES / name / "engine.tide"))
        save(engine, name)


@in_group
def keep_older():
    engine = make("tied")
    with Checkpointer("kept", keep=3, keep_weights=1, differences=True, mirror="far", group=group()) as ckpt:
        for step in range(1, 5):
            train(engine, step)
            ckpt.save(step, {"engine": engine, "epoch": 1})
            save(engine, "plain", step)
            ckpt.wait(mirror=True)
    with Checkpointer("empty", mirror="far", group=group()) as ckpt:
        assert ckpt.restore({"engine": engine, "epoch": 0}, 2) == 2
    save(engine, "from-the-mirror")


@in_group
def hold_a_share():
    """The bytes of state that this rank has room for, and the experts that it has read."""
    keys, read = [], Stored.read
    with mock.patch.object(Stored, "read", lambda self, key: keys.append(key) or read(self, key)):
        _engine = Engine.from_pretrained("wide", device="cpu", group=group(), offload_dir="room", _tiers=4)
    return tidemill._core.state_file_bytes(f"room/rank-{rank()}"), keys


@in_group
def restore_inexact():
    """Only one element of a frozen weight, in the last rank's rows, needs more than 16 bits."""
    engine = make("narrow")
    engine.load_state_dict(tidemill.load("inexact.tide"))
    return engine.evaluate([plain()] * (rank() == 0)).loss


@in_group
def keep_own_seed(seeds):
    torch.manual_seed(seeds[rank()])
    Engine.from_config(tiny_config(**SMALL), device="cpu", group=group())
    return torch.get_rng_state()


@in_group
def load_from_places():
    place = ["float16", "moved"][rank() > 0]
    save(Engine.from_pretrained(place, device="cpu", lora={"r": 2}, group=group()), "places")
    with pytest.raises(Error, match=r"different weights: model.norm.weight in tuned"):
        Engine.from_pretrained(["float16", "tuned"][rank() == 1], device="cpu", group=group())
    with pytest.raises(Error, match="different adapters"):
        make("grown", lora=["peft/adapter", "peft/tuned"][rank() == 1])


@in_group
def refuse_shards():
    engine, pairs = make("tied"), [dist.new_group(each) for each in ([0, 1], [0, 2])]
    for state in (engine, engine.state_dict()["model"]):
        with pytest.raises(Error, match=r"sharded over the ranks \[0, 1, 2\].*same group="):
            tidemill.save(state, f"refused/{rank()}.tide")
    with pytest.raises(Error, match="same group="), Checkpointer(f"refused/{rank()}") as ckpt:
        ckpt.save(1, {"engine": engine})
    with pytest.raises(TypeError, match=r"cannot pickle.*group="):
        torch.save(engine.state_dict(), f"{rank()}.pt")
    with pytest.raises(dcp.CheckpointException, match=r"cannot pickle.*group="):
        dcp.save({"engine": engine}, storage_writer=TidemillWriter("refused/dcp"))
    with pytest.raises(Error, match="one rank's share"):
        make("tied", group=None).load_state_dict(engine.state_dict())
    # Rank 0's rows of one model and rank 2's of another would fit together.
    half = make("tied", group=pairs[0]) if rank() < 2 else None
    other = make("tied", group=pairs[1]) if rank() != 1 else None
    if rank() != 1:
        with pytest.raises(Error, match="same group="), Checkpointer("refused/mixed", group=pairs[1]) as ckpt:
            ckpt.save(1, {"engine": half or other}).wait()


@in_group
def damage_one_share():
    engine = make("tied", _tiers=4)
    train(engine, 1)
    save(engine, "damaged")
    before, loss = values(engine), train(engine, 2)
    engine._state.optimizer.wait()
    if rank() == 2:
        (file,) = os.scandir("state/rank-2")
        with open(file, "r+b") as opened:
            opened.write(b"\xff" * file.stat().st_size)
    with pytest.raises(Error, match="state/rank-2"):
        save(engine, "damaged", 2)
    with pytest.raises(Error, match="state/rank-2"):
        engine.save_pretrained("damaged-model")
    assert restore(engine, "damaged") == 1
    torch.testing.assert_close(values(engine)["model"], before["model"], rtol=0, atol=0)
    assert train(engine, 2) == loss


@in_group
def fail_an_update():
    engine = make("tied", _tiers=1)
    save(engine, "torn")
    with files_limited_to(0) if rank() == 1 else nullcontext():
        train(engine, 1)
        with suppress(Error):
            engine._state.optimizer.wait()
    with pytest.raises(Error, match="an update stopped half way"):
        save(engine, "torn", 2)


@in_group
def export_in_trouble():
    engine = make("tied", timeout=TIMEOUT)
    engine.save_pretrained("exported")
    with (
        files_limited_to(30_000),
        pytest.raises(Error, match="cannot write the model to exported: File too large"),
    ):
        engine.save_pretrained("exported", dtype="bfloat16")
    sync, pauses = export.publish.sync, [TIMEOUT / 3] * 4

    def slowly(path):
        time.sleep(pauses.pop() if pauses else 0)
        sync(path)

    with mock.patch.object(export.publish, "sync", slowly):
        engine.save_pretrained("slow")
    assert rank() or not pauses


@in_group
def save_each_step():
    engine = make("tied")
    with Checkpointer("killed", group=group()) as ckpt:
        for step in range((ckpt.restore({"engine": engine}) or 0) + 1, 3):
            train(engine, step)
            ckpt.save(step, {"engine": engine})
