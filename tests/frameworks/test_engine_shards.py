"""The Engine's state divided among gloo ranks: loading, checkpoints and exports, against one process."""

import json
import shutil
from contextlib import chdir
from itertools import cycle

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import forked
import forked_ranks
import quantised_models
import tidemill
from engine import shard_jobs as jobs
from engine.shard_jobs import MODELS, SMALL
from engine.tiny import VOCABULARY, assert_same_bits, plain, tiny_config, tiny_model, values
from released import over_a_base
from released import version_1 as v1
from tidemill._state.reader import form_of
from tidemill._storage.location import locate

forked.preload("engine.shard_jobs")
pytestmark = pytest.mark.filterwarnings("ignore:the embeddings grow")
# Whose checkpoint two ranks resume from.
FOR_TWO = dict(zip(MODELS, cycle(["three", "one"]), strict=False))


def write_adapter(folder, rows, **settings):
    model = tiny_model(**SMALL)
    model.save_pretrained(folder / "base")
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    model.save_pretrained(folder / "adapter", save_embedding_layers=True)


def tuned(source, folder, file, name):
    tensors = load_file(shutil.copytree(source, folder) / file)
    tensors[name or min(tensors)] += 1
    save_file(tensors, folder / file)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    quantised_models.mxfp4(folder / "mxfp4", layer_types=["full_attention"] * 2, **SMALL)
    quantised_models.fp8(folder / "fp8", "deepseek_v3", block=(4, 8), **SMALL)
    tiny_model(**SMALL).half().save_pretrained(folder / "float16")
    write_adapter(folder / "peft", VOCABULARY + 5, modules_to_save=["embed_tokens", "lm_head"])
    write_adapter(folder / "copies", VOCABULARY)
    with chdir(folder):
        yield folder


@pytest.fixture(scope="module")
def losses(home):
    found = {"one": {name: jobs.begin(name, "one") for name in MODELS}}
    found["three"] = forked_ranks.run(3, jobs.begin_and_resume, home, list(MODELS))[0]
    found["two"] = forked_ranks.run(2, jobs.resume_from_others, home, FOR_TWO)[0]
    found["back"] = {name: jobs.resume(name, "three", "one-from-three") for name in MODELS}
    return found


def saved(folder):
    return tidemill.load(folder)["engine"]


def assert_same_state(first, second):
    first, second = saved(first), saved(second)
    assert_same_bits(first, second)
    assert first | {"model": 0, "optimizer": 0} == second | {"model": 0, "optimizer": 0}


def files(folder, *parts):
    found = {
        path.relative_to(folder): path.read_bytes() for part in parts for path in folder.glob(f"{part}/*")
    }
    assert any(path.suffix == ".safetensors" for path in found)
    return found


@pytest.mark.parametrize("name", MODELS)
def test_ranks_with_different_seeds_begin_as_one_process_with_the_first(name, losses):
    assert_same_state(f"three/{name}/0", f"one/{name}/0")


@pytest.mark.parametrize("name", MODELS)
def test_the_same_ranks_resume_bit_identically(name, losses):
    (_, second), resumed = losses["three"][name]
    assert resumed == second
    assert_same_state(f"three-again/{name}/2", f"three/{name}/2")


@pytest.mark.parametrize("name", MODELS)
def test_other_ranks_restore_and_export_the_same_bits_and_train_on(name, losses, home):
    for source, out in (("three", "one"), (FOR_TWO[name], "two")):
        out = f"{out}-from-{source}/{name}"
        assert_same_state(f"{out}/1", f"{source}/{name}/1")
        assert files(home / out, "model", "adapter") == files(home / source / name, "model", "adapter")
        if name != "on_disk":  # In bfloat16, gradients of about zero may differ in their sign.
            torch.testing.assert_close(
                saved(f"{out}/2")["model"], saved(f"one/{name}/2")["model"], rtol=0, atol=1e-4
            )
    expected = pytest.approx(losses["one"][name][1], rel=1e-2 if name == "on_disk" else 1e-5)
    assert [losses["two"][name], losses["back"][name], losses["three"][name][1]] == [expected] * 3


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["expanded_by_blocks", "lora"])
def test_the_commands_read_a_checkpoint_of_many_ranks(name, losses, home, tmp_path):
    source, alone = f"three/{name}/1", f"one-from-three/{name}/1"
    v1.command_json("verify", source)
    v1.command_json("export", source, tmp_path / "model")
    assert files(tmp_path, "model") == files(home / "three" / name, "model")
    v1.command_json("convert", source, tmp_path / "state.pt")
    assert_same_bits(torch.load(tmp_path / "state.pt")["engine"], saved(source))
    shared, whole = (
        v1.command_json("inspect", next(home.glob(f"{each}/*-step-1"))) for each in (source, alone)
    )
    assert (shared["ranks"], whole["ranks"]) == (3, 1)
    for part in ("weights", "moments"):
        assert shared["components"][part]["raw_bytes"] == whole["components"][part]["raw_bytes"] > 0


def test_released_states_restore_on_many_ranks(tmp_path):
    forked_ranks.run(3, jobs.restore_released, tmp_path)
    assert_same_bits(saved(tmp_path / "version-1"), saved(v1.FIXTURES / "engine"))
    for name in over_a_base.ENGINES:
        assert_same_bits(saved(tmp_path / name), tidemill.load(over_a_base.FIXTURES / name / "engine.tide"))


def test_older_checkpoints_are_thinned_stored_as_differences_and_mirrored(home):
    forked_ranks.run(2, jobs.keep_older, home)
    kept, plain_ones = tidemill.Checkpointer("kept"), tidemill.Checkpointer("plain")
    oldest = form_of(locate("kept").storage, str(next(home.glob("kept/*-step-1"))))
    assert oldest.thinned and oldest.base
    weights = [each.load(1, only=[("engine", "model")]) for each in (kept, plain_ones)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert_same_bits(saved("from-the-mirror"), plain_ones.load(2)["engine"])


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_rank_holds_and_reads_its_share(ranks, tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 384, "num_local_experts": 6, "num_hidden_layers": 1}
    tiny_model("mixtral", **sizes, vocab_size=960).save_pretrained(tmp_path / "wide")
    _engine = tidemill.Engine.from_pretrained(tmp_path / "wide", device="cpu", offload_dir=tmp_path, _tiers=4)
    whole = tidemill._core.state_file_bytes(str(tmp_path))
    for rank, (held, keys) in enumerate(forked_ranks.run(ranks, jobs.hold_a_share, tmp_path)):
        assert whole / ranks <= held <= 1.1 * whole / ranks
        experts = {int(key.split(".")[5]) for key in keys if ".experts." in key}
        assert experts == set(range(6 // ranks * rank, 6 // ranks * (rank + 1)))


def test_a_frozen_weight_that_one_rank_holds_inexactly_is_exact_on_all(home):
    engine = jobs.make("narrow")
    state = values(engine)
    state["model"]["model.layers.1.mlp.down_proj.weight"][-1, 0] = 2049.0
    tidemill.save(state, "inexact.tide")
    engine.load_state_dict(state)
    exact = engine.evaluate([plain()]).loss
    engine._state.inexact.clear()
    assert (
        forked_ranks.run(2, jobs.restore_inexact, home)
        == [exact] * 2
        != [engine.evaluate([plain()]).loss] * 2
    )


def test_a_rank_with_the_first_ones_seed_stays_in_step_and_another_keeps_its_own(home):
    first, same, other = forked_ranks.run(3, jobs.keep_own_seed, home, (0, 0, 1))
    torch.manual_seed(0)
    tidemill.Engine.from_config(tiny_config(**SMALL), device="cpu")
    assert first.equal(torch.get_rng_state()) and same.equal(first)
    assert other.equal(torch.manual_seed(1).get_state())


def test_ranks_may_keep_the_model_in_different_places_but_not_different_models(home):
    shutil.copytree("float16", "moved")
    tuned("float16", home / "tuned", "model.safetensors", "model.norm.weight")
    tuned("peft/adapter", home / "peft/tuned", "adapter_model.safetensors", None)
    forked_ranks.run(2, jobs.load_from_places, home)
    assert json.loads(tidemill.load("places", rank=1)["engine"]["base"])["name"] == str(home / "float16")


def test_a_share_is_never_saved_as_the_model(home):
    (home / "refused").mkdir()
    forked_ranks.run(3, jobs.refuse_shards, home)
    assert not list(home.glob("refused/**/*.tide"))


def test_one_ranks_damaged_state_stops_every_save_until_a_restore_repairs_it(home):
    forked_ranks.run(3, jobs.damage_one_share, home)
    assert tidemill.Checkpointer("damaged").steps() == [1]
    assert not list(home.glob("damaged-model/*"))


def test_one_ranks_failed_update_stops_all_from_committing(home):
    forked_ranks.run(2, jobs.fail_an_update, home)
    assert tidemill.Checkpointer("torn").steps() == [1]


def test_a_rank_killed_in_a_save_leaves_the_checkpoint_before(losses, home):
    forked_ranks.run_until_killed(3, 2, jobs.save_each_step, home)
    assert tidemill.Checkpointer("killed").steps() == [1]
    forked_ranks.run(3, jobs.save_each_step, home)
    assert_same_state("killed", "three/tied/2")
