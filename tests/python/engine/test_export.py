"""`Engine.save_pretrained` starts from the source's own files."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import source_models as models
import tidemill
from engine.tiny import assert_same_bits, plain, tiny_model, values
from source_models import edit_json, load_whole, read_json, tensors, write_files
from tidemill import Engine, Error
from tidemill._engine.hf import side_files, source, tokenizer_files
from tiny_tokenizer import CHATML, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*Its only check", "ignore:the weight files hold")


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path / "in")
    tiny_tokenizer().save_pretrained(tmp_path / "in")
    models.in_old_layout(tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def trained(folder):
    engine = Engine.from_pretrained(folder, device="cpu", lr=0.01)
    engine.step([plain()])
    return engine


def assert_loads_as(engine, folder):
    loaded = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert all(torch.equal(loaded[name], value) for name, value in values(engine)["model"].items())


def test_the_config_changes_only_in_its_dtype(folder, out):
    trained(folder).save_pretrained(out)
    assert read_json(out / "config.json") == read_json(folder / "config.json") | {"torch_dtype": "float32"}


def test_changes_to_the_engines_config_are_written_in_the_sources_layout(folder, out):
    engine = trained(folder)
    engine.config.eos_token_id = 7
    engine.config.rope_parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    engine.save_pretrained(out)
    changes = {"eos_token_id": 7, "rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    assert read_json(out / "config.json") == read_json(folder / "config.json") | changes | {
        "torch_dtype": "float32"
    }
    assert AutoConfig.from_pretrained(out).rope_parameters == engine.config.rope_parameters


def test_only_the_models_own_files_are_copied_even_once_the_source_has_gone(folder, out):
    wanted = {"tokenizer.model": "pieces", "LICENSE": "terms", "processor_config.json": "{}"}
    stale = [
        "pytorch_model.bin",
        "consolidated.safetensors",
        "optimizer.pt",
        "adapter_config.json",
        "README.md",
    ]
    stale += ["trainer_state.json", "train.py", "data.jsonl", ".env", "checkpoint-5/tokenizer.json"]
    write_files(folder, wanted | dict.fromkeys(stale, "{}"))
    engine = trained(folder)
    shutil.rmtree(folder)
    engine.save_pretrained(out)
    usual = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in out.iterdir()} == {
        *wanted,
        *usual,
        "chat_template.jinja",
        "model.safetensors",
    }
    assert {name: (out / name).read_text() for name in wanted} == wanted
    assert_loads_as(engine, out)


def test_code_that_the_config_names_is_copied_and_not_run(folder, out):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    write_files(folder, {"modeling.py": "raise SystemExit"})
    trained(folder).save_pretrained(out)
    assert (out / "modeling.py").read_text() == "raise SystemExit"


@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("gpt2", lambda key: key.removeprefix("transformer.")),
        ("mixtral", lambda key: key.removeprefix("model.")),
        ("qwen2", lambda key: key.replace("model.embed_tokens", "lm_head")),
    ],
)
def test_tensors_keep_the_sources_names(family, rename, tmp_path, out):
    tiny_model(family).save_pretrained(folder := tmp_path / "in")
    stored = {rename(key): value.clone() for key, value in tensors(folder).items()}
    save_file(stored, folder / "model.safetensors")
    Engine.from_pretrained(folder, device="cpu").save_pretrained(out)
    torch.testing.assert_close(tensors(out), stored, rtol=0, atol=0)
    (engine := trained(folder)).save_pretrained(out)
    assert_loads_as(engine, out)


def test_experts_that_the_source_has_fused_stay_fused(tmp_path, out):
    tiny_model("mixtral").save_pretrained(tmp_path / "in", save_original_format=False)
    (engine := trained(tmp_path / "in")).save_pretrained(out)
    torch.testing.assert_close(tensors(out), values(engine)["model"], rtol=0, atol=0)


def test_a_tied_head_that_the_source_stores_is_the_trained_one(tmp_path, out):
    (model := tiny_model("qwen2")).save_pretrained(tmp_path / "in")
    models.add_tensors(tmp_path / "in", {"lm_head.weight": model.lm_head.weight.detach()})
    (engine := trained(tmp_path / "in")).save_pretrained(out)
    assert tensors(out)["lm_head.weight"].equal(values(engine)["model"]["model.embed_tokens.weight"])


def test_a_multimodal_model_keeps_its_vision_tower_until_that_has_gone(tmp_path, out):
    models.save_qwen3_5(folder := tmp_path / "in", max_shard_size="100KB")
    edit_json(
        folder / "config.json",
        text_config=read_json(folder / "config.json")["text_config"] | {"dtype": "half"},
    )
    before = {key: value.clone() for key, value in tensors(folder).items()}
    (engine := trained(folder)).save_pretrained(out)
    assert {key for key, value in tensors(out).items() if value.equal(before[key])} == {
        key for key in before if "visual" in key
    }
    assert read_json(out / "config.json")["text_config"]["dtype"] == "float32"
    assert (out / "preprocessor_config.json").exists()
    load_whole(AutoModelForImageTextToText, out)
    assert_loads_as(engine, out)

    shutil.rmtree(folder)
    with pytest.warns(UserWarning, match="no longer holds .* the language model alone"):
        engine.save_pretrained(text := tmp_path / "text")
    config = read_json(text / "config.json")
    assert (config["model_type"], config["architectures"]) == ("qwen3_5_text", ["Qwen3_5ForCausalLM"])
    assert config["mtp_num_hidden_layers"] == 0 and not (text / "preprocessor_config.json").exists()
    load_whole(AutoModelForCausalLM, text)
    assert_loads_as(engine, text)


def test_unused_tensors_are_never_taken_from_another_model(folder, out):
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    models.add_tensors(folder, {"mtp.weight": torch.ones(3).half(), "mtp.scale": torch.tensor(2)})
    engine = trained(folder)
    engine.save_pretrained(out, dtype="bfloat16")
    torch.testing.assert_close(tensors(out)["mtp.weight"], torch.ones(3).half())
    assert read_json(out / "config.json")["num_nextn_predict_layers"] == 1
    models.add_tensors(folder, {"mtp.weight": torch.zeros(3).half()})
    with pytest.warns(UserWarning, match="no longer holds the 2 tensors"):
        engine.save_pretrained(out)
    assert (
        "mtp.weight" not in tensors(out) and read_json(out / "config.json")["num_nextn_predict_layers"] == 0
    )


def test_saving_into_the_source_twice_replaces_its_shards_and_nothing_else(folder):
    models.add_tensors(folder, {"mtp.weight": torch.ones(3)})
    index = {"weight_map": dict.fromkeys(tensors(folder), shard := "model.safetensors-1-of-1.safetensors")}
    (folder / "model.safetensors").rename(folder / shard)
    write_files(folder, {"model.safetensors.index.json": json.dumps(index), "notes.txt": "mine"})
    before, engine = models.side_files(folder), trained(folder)
    for _ in range(2):
        engine.step([plain()])
        engine.save_pretrained(folder)
    assert [path.name for path in folder.glob("*.safetensors*")] == ["model.safetensors"]
    after = models.side_files(folder)
    assert {name for name in before | after if before.get(name) != after.get(name)} <= {"config.json"}
    assert tensors(folder)["mtp.weight"].equal(torch.ones(3))
    assert_loads_as(engine, folder)


def described(tokenizer):
    return tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template


@pytest.mark.parametrize("order", ["before", "after", "never"])
@pytest.mark.parametrize("template", [None, "{{ messages }}"])
def test_the_users_tokenizer_is_never_mixed_with_the_sources(folder, out, order, template):
    older = {"special_tokens_map.json": '{"eos_token": "<|end|>", "pad_token": {"content": "<s>"}}'}
    write_files(folder, older | {"additional_chat_templates/tool_use.jinja": "tools"})
    theirs, engine = tiny_tokenizer(template), trained(folder)
    theirs.add_special_tokens({"eos_token": "<|stop|>"})
    if order == "before":
        theirs.save_pretrained(out)
    engine.save_pretrained(out)
    if order == "after":
        theirs.save_pretrained(out)
    expected = AutoTokenizer.from_pretrained(folder) if order == "never" else theirs
    assert described(AutoTokenizer.from_pretrained(out)) == described(expected)


def test_extra_special_tokens_get_the_name_that_every_version_reads(folder, out):
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=["<|start|>"])
    trained(folder).save_pretrained(out)
    assert "extra_special_tokens" not in read_json(out / "tokenizer_config.json")
    assert AutoTokenizer.from_pretrained(out).all_special_tokens == ["<|end|>", "<|start|>"]


def test_a_tokenizer_left_by_another_model_gets_a_warning(folder, out):
    out.mkdir()
    write_files(out, {"tokenizer.json": '{"model": {"vocab": {"a": 0}}}'})
    with pytest.warns(UserWarning, match="another vocabulary"):
        trained(folder).save_pretrained(out)
    assert not (out / "tokenizer_config.json").exists()


def test_a_template_is_replaced_wherever_the_source_kept_one():
    old = json.dumps({"chat_template": "old", "other": 1}).encode()
    listed = json.dumps({"chat_template": [{"name": "tool_use", "template": "old"}]}).encode()
    in_json = ["chat_template.json", "processor_config.json"]
    files = dict.fromkeys(in_json, old) | {"tokenizer_config.json": listed}
    found = tokenizer_files.with_template(files, "new")
    assert found.keys() == files.keys()
    assert [json.loads(found[name]) for name in in_json] == [{"chat_template": "new", "other": 1}] * 2
    assert json.loads(found["tokenizer_config.json"])["chat_template"] == [
        {"name": name, "template": "new"} for name in ("default", "tool_use")
    ]
    named = "additional_chat_templates/rag.jinja"
    assert tokenizer_files.with_template({named: b"old"}, "new") == {
        named: b"new",
        "chat_template.jinja": b"new",
    }


@pytest.fixture
def snapshot(folder, tmp_path, monkeypatch):
    """The model a/b in a Hub cache of links, with the Hub's client offline."""
    repository, commit = tmp_path / "cache/models--a--b", "c" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    write_files(repository, {"refs/main": commit})
    for file in folder.iterdir():
        (snapshot / file.name).symlink_to(file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return snapshot


def test_offline_a_cached_model_exports_real_files_and_says_so(snapshot, out):
    with pytest.warns(UserWarning, match="the Hub could not be reached"):
        trained("a/b").save_pretrained(out)
    assert not any(path.is_symlink() for path in out.iterdir())
    assert AutoTokenizer.from_pretrained(out).chat_template == CHATML


def test_side_files_are_fetched_from_the_weights_commit(snapshot, out, monkeypatch):
    def download(name, file, revision):
        write_files(snapshot, {file: f"{name} at {revision}"})

    listing = ["tokenizer.model", "pytorch_model.bin", "onnx/tokenizer.json"]
    monkeypatch.setattr(side_files, "list_repo_files", lambda name, revision: listing)
    monkeypatch.setattr(side_files, "hf_hub_download", download)
    trained("a/b").save_pretrained(out)
    assert (out / "tokenizer.model").read_text() == f"a/b at {snapshot.name}"
    assert [name for name in listing if (snapshot / name).exists()] == ["tokenizer.model"]


def test_an_engine_without_weights_is_unusable_until_restored(folder, out, tmp_path):
    first, empty = trained(folder), Engine._for_restore(source.resolve(folder), device="cpu")
    uses = (empty.state_dict, lambda: empty.step([plain()]), lambda: empty.save_pretrained(out))
    with tidemill.Checkpointer(tmp_path / "run") as checkpointer:
        partial = values(first)
        del partial["model"]["model.norm.weight"]
        with pytest.raises(Error, match=r"lacks model\.norm"):
            empty.load_state_dict(partial)
        checkpointer.save(0, {"engine": partial})
        with pytest.raises(Error, match=r"model\.norm"):
            checkpointer.restore({"engine": empty}, partial=True)
        for use in uses:
            with pytest.raises(Error, match="restore a checkpoint first"):
                use()
        checkpointer.save(1, {"engine": first})
        checkpointer.restore({"engine": empty})
    assert_same_bits(first, empty)
