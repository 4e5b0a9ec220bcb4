import json
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import tidemill
from cli_support import weights
from tidemill._archive.safetensors_format import DTYPES


@pytest.fixture
def export(command, tmp_path):
    def run(source, *flags):
        result = command("export", source, tmp_path / "out.safetensors", "--force", *flags)
        assert result.code == 0, result.err
        run.err = result.err
        return load_file(tmp_path / "out.safetensors")

    return run


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_the_model_is_found_and_tied_tensors_have_both_names(export, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(9)).sum().backward()
    state = {"net": model, "opt": optimizer, "rng": tidemill.RngState(), "g": tidemill.Gradients(model)}
    expected = {}
    with tidemill.Checkpointer(tmp_path / "run") as checkpointer:
        for step in (0, 1):
            optimizer.step()
            checkpointer.save(step, state | {"best": torch.ones(1)})
            expected[step] = {name: value.clone() for name, value in model.state_dict().items()}
    assert_same(export(tmp_path / "run"), expected[1])
    assert_same(export(tmp_path / "run", "--step", 0), expected[0])
    cast = {
        name: value.bfloat16() if value.is_floating_point() else value for name, value in expected[1].items()
    }
    assert_same(export(tmp_path / "run", "--dtype", "bf16"), cast)


@pytest.mark.parametrize("compiled", ["model", "layers", "both"])
def test_names_lose_what_torch_compile_added(export, tmp_path, compiled):
    def make():
        blocks = [torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)) for _ in range(2)]
        return torch.nn.ModuleDict({"not_orig_mod": torch.nn.Sequential(*blocks)})

    def wrap(model):
        for index in range(2) if compiled != "model" else ():
            model.not_orig_mod[index] = torch.compile(model.not_orig_mod[index], backend="eager")
        return torch.compile(model, backend="eager") if compiled != "layers" else model

    expected = (model := make()).state_dict()
    with tidemill.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, {"model": wrap(model)})
        checkpointer.wait()
        assert_same(export(tmp_path / "run"), expected)
        checkpointer.restore({"model": (plain := make())})
        assert_same(plain.state_dict(), expected)
        checkpointer.save(2, {"model": plain})
        other = (fresh := make()).state_dict()
        checkpointer.restore({"model": wrap(fresh)})
        assert_same(other, expected)


def test_names_that_differ_only_by_torch_compile_are_refused(command, tmp_path):
    tidemill.save({"_orig_mod.w": torch.ones(1), "w": torch.zeros(1)}, tmp_path / "a.tide")
    result = command("export", tmp_path / "a.tide", tmp_path / "a.safetensors")
    assert result.code == 1 and "two tensors would have that name" in result.err


def test_the_name_of_another_format_is_refused(command, train, out, tmp_path):
    train(steps=1)
    tidemill.save({"w": torch.ones(1)}, tmp_path / "a.tide")
    for source in (out, tmp_path / "a.tide"):
        for name in ("out.pt", "out.PTH", "out.bin", "out.ckpt", "out.q4.gguf", "out.tar.gz"):
            result = command("export", source, target := tmp_path / name)
            assert result.code == 1 and f"give {target.with_suffix('.safetensors')}" in result.err
            assert not target.exists()
    for name in ("llama-3.1-8b", "qwen2.5", "model.final", "on-purpose.ckpt/"):
        assert command("export", out, f"{tmp_path}/{name}").code == 0
        assert weights(tmp_path / name) == weights(out / "model")


def test_every_dtype_keeps_its_bits(export, tmp_path):
    # The safetensors package cannot load this one into PyTorch.
    dtypes = [getattr(torch, name) for name in DTYPES.values() if name != "float8_e8m0fnu"]
    state = {str(dtype): torch.randint(2, (3, 5 * dtype.itemsize)).byte().view(dtype) for dtype in dtypes}
    state |= {"empty": torch.empty(0, 2), "scalar": torch.tensor(3.0)}
    tidemill.save(state, tmp_path / "a.tide")
    found = export(tmp_path / "a.tide")
    assert found.keys() == state.keys()
    for name, tensor in state.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        assert found[name].flatten().view(torch.uint8).equal(tensor.flatten().view(torch.uint8))


def test_doubt_is_an_error_that_lists_the_choices(command, export, tmp_path):
    models = {"generator": torch.nn.Linear(2, 3), "critic": torch.nn.Linear(3, 1)}
    tidemill.save({"gan": models, "odd": {"z": torch.ones(1, dtype=torch.complex128)}}, tmp_path / "a.tide")
    for flags, cause in (
        ((), "several models; choose with --key, from: gan/generator, gan/critic"),
        (("--key", "typo"), "no part 'typo'"),
        (("--key", "odd"), "no dtype complex128"),
        (("--key", "gan", "--step", 3), "no checkpoint of step 3"),
        (("--key", "gan", "--rank", 1), "no rank 1"),
    ):
        result = command("export", tmp_path / "a.tide", tmp_path / "out", *flags)
        assert result.code == 1 and cause in result.err
        assert os.listdir(tmp_path) == ["a.tide"]
    assert_same(export(tmp_path / "a.tide", "--key", "gan/critic"), models["critic"].state_dict())
    assert_same(export(tmp_path / "a.tide", "--key", "gan"), torch.nn.ModuleDict(models).state_dict())
    assert (
        "--force" in command("export", tmp_path / "a.tide", tmp_path / "out.safetensors", "--key", "gan").err
    )


def test_a_run_becomes_the_folder_that_training_wrote(command, export, train, make_model, out, tmp_path):
    model = make_model(tie_word_embeddings=True)
    train(model=model, steps=2)
    result = command("export", out, tmp_path / "hf", "--tokenizer", model, "--json")
    assert json.loads(result.out)["format"] == "transformers", result.err
    assert weights(tmp_path / "hf") == weights(out / "model")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").vocab == AutoTokenizer.from_pretrained(model).vocab
    assert export(out)["model.norm.weight"].equal(loaded.model.norm.weight)

    components = json.loads(command("inspect", out, "--json").out)["components"]
    assert components["weights"]["raw_bytes"] == 4 * loaded.num_parameters()
    assert components["moments"]["raw_bytes"] == 8 * loaded.num_parameters()


WHOLE = torch.arange(7 * 300.0).view(7, 300)


def save_as_rank(rank, folder):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model = {
        "sharded": distribute_tensor(WHOLE, init_device_mesh("cpu", (2,)), [Shard(0)]),
        "replicated": tidemill.Replicated(torch.ones(3)),
        f"stage{rank}": torch.full((2,), rank),
        "own": torch.tensor(rank),
    }
    with tidemill.Checkpointer(folder / "run", group=dist.group.WORLD) as checkpointer:
        checkpointer.save(1, {"model": model})
    dist.destroy_process_group()


def test_many_ranks(command, export, tmp_path):
    torch.multiprocessing.start_processes(save_as_rank, (tmp_path,), nprocs=2, start_method="fork")
    run = tmp_path / "run"
    shared = {"sharded": WHOLE, "replicated": torch.ones(3)}
    stages = [{f"stage{rank}": torch.full((2,), rank), "own": torch.tensor(rank)} for rank in (0, 1)]
    assert_same(export(run), shared | stages[1] | stages[0])
    assert "several ranks saved their own own;" in export.err
    assert_same(export(run, "--rank", 1), shared | stages[1])

    facts = json.loads(command("inspect", run, "--json").out)
    raw = {each["name"]: each["raw_bytes"] for each in facts["tensors"]}
    assert (facts["ranks"], raw["model/sharded"], raw["model/replicated"]) == (2, WHOLE.nbytes, 12)

    assert command("verify", run).code == 0
    (run / "000001-step-1" / "rank-0.tide").unlink()
    with (run / "000001-step-1" / "rank-1.tide").open("r+b") as file:
        file.seek(20)
        file.write(b"damage")
    result = command("verify", run)
    assert result.code == 1
    assert "rank-0.tide: the file is missing" in result.out and "rank-1.tide: chunk 0 of" in result.out
