"""Restoring an Engine from another model of equal shapes, and through a state_dict() that was kept."""

import json

import pytest

import tidemill
from engine.tiny import assert_same_bits, plain, tiny_config, tiny_engine, values
from tidemill import Checkpointer, Error
from tidemill._engine.hf.changes import changed_settings
from tidemill._engine.hf.skeleton import Skeleton

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10.0}}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


def text(config):
    return config.to_json_string(use_diff=False)


def changed(stored, live):
    return list(changed_settings(stored, text(live), live, Skeleton(live).model))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    engine = tiny_engine()
    for _ in range(2):
        engine.step([plain()])
    with Checkpointer(tmp_path_factory.mktemp("run")) as ckpt:
        ckpt.save(2, {"engine": engine})
    return engine, ckpt


@pytest.mark.parametrize(
    ("family", "settings", "names"),
    [
        ("llama", ROPE, ["rope_parameters.rope_theta"]),
        ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.1}, ["hidden_act", "rms_norm_eps"]),
        ("llama", {"tie_word_embeddings": True}, ["tie_word_embeddings"]),
        ("llama", {"is_causal": False}, ["is_causal"]),
        ("gpt2", {"num_attention_heads": 2}, ["n_head"]),
        ("mistral", {"sliding_window": None}, ["sliding_window"]),
        ("gemma2", {"layer_types": ["full_attention"] * 4}, ["layer_types"]),
        ("mixtral", {"num_experts_per_tok": 1}, ["num_experts_per_tok"]),
        ("llama", {"name_or_path": "/x", "dtype": "bfloat16", "use_cache": False, "eos_token_id": 5}, []),
        ("llama", {"architectures": ["A"], "initializer_range": 1.0, "unsloth_fixed": True}, []),
        ("llama", {"max_position_embeddings": 128, "is_causal": True}, []),
    ],
)
def test_only_settings_that_change_the_computation_count(family, settings, names):
    first, second = tiny_config(family), tiny_config(family, **settings)
    assert changed(text(first), second) == changed(text(second), first) == names


def test_the_model_type_a_nested_config_and_a_length_that_the_rope_reads_count():
    assert "model_type" in changed(text(tiny_config("mistral", sliding_window=None)), tiny_config())
    short, long = (tiny_config(**DYNAMIC, max_position_embeddings=length) for length in (64, 128))
    assert changed(text(short), long) == ["max_position_embeddings"]
    inner = tiny_config("gemma3_text").to_dict()
    live = tiny_config("gemma3", text_config=inner, vision_config={"num_hidden_layers": 1})
    stored = json.loads(text(live))
    stored["text_config"]["use_cache"] = False
    stored["text_config"]["rope_parameters"]["full_attention"]["rope_theta"] = 5.0
    assert changed(json.dumps(stored), live) == ["text_config.rope_parameters.full_attention.rope_theta"]


def test_another_versions_spelling_of_the_same_model_is_no_change():
    live = tiny_config(**ROPE)
    stored = json.loads(text(live)) | {"transformers_version": "4.50.0", "added_since": 1}
    del stored["rope_parameters"], stored["mlp_bias"]
    assert changed(json.dumps(stored | {"rope_theta": 10, "rope_scaling": None}), live) == []
    assert changed(json.dumps(stored | {"rope_theta": 20}), live) == ["rope_parameters.rope_theta"]
    assert changed("[", live) == changed(None, live) == ["config"]


def test_changes_are_listed_before_anything_is_overwritten_and_can_be_accepted(saved):
    engine, ckpt = saved
    other = tiny_engine(config={**ROPE, "hidden_act": "gelu"})
    before, tree = values(other), ckpt.load()["engine"]
    for load in (
        lambda **options: ckpt.restore({"engine": other}, **options),
        lambda **options: ckpt.restore({"engine": other.state_dict()}, **options),
        lambda **options: other.load_state_dict(tree, **options),
    ):
        with pytest.raises(Error, match=r"(?s)hidden_act is .gelu. here.*theta is 10.0 here, 10000.0 in the"):
            load()
        with pytest.raises(Error, match=r"pass accept_changes=\['rope_theta', 'hidden_act'\]"):
            load(accept_changes="rope_theta")
        with pytest.raises(Error, match="accept_changes must be"):
            load(accept_changes=[1])
        assert_same_bits(other, before)
        for accepted in (True, ["rope_parameters", "hidden_act"]):
            load(accept_changes=accepted)
            assert_same_bits(other, engine)
            assert json.loads(other.state_dict()["config"])["hidden_act"] == "gelu"
            other.load_state_dict(before)


def test_a_kept_state_dict_saves_the_present_step_but_loads_nowhere(tmp_path):
    engine = tiny_engine()
    kept = engine.state_dict()
    for _ in range(3):
        engine.step([plain()])
    tidemill.save({"all": kept | {"epoch": 1}, "part": dict(kept["optimizer"])}, tmp_path / "f")
    stored = tidemill.load(tmp_path / "f")
    assert_same_bits(stored["all"], engine)
    assert stored["part"]["step"] == 3
    for target in (engine, tiny_engine()):
        with pytest.raises(Error, match="has changed"):
            target.load_state_dict(kept)


class App:
    def __init__(self, engine):
        self.state_dict, self.load_state_dict = engine.state_dict, engine.load_state_dict


@pytest.mark.parametrize("hold", [lambda engine: engine.state_dict(), App])
def test_an_engine_is_restored_through_its_state_dict(saved, hold):
    engine, ckpt = saved
    through, direct = tiny_engine(dtype="bfloat16"), tiny_engine(dtype="bfloat16")
    ckpt.restore({"engine": hold(through)})
    ckpt.restore({"engine": direct})
    assert_same_bits(through, engine)
    assert through.step([plain()]).loss == direct.step([plain()]).loss


def test_the_weights_alone_are_restored_through_their_handles(saved, tmp_path):
    engine, fresh = saved[0], tiny_engine(dtype="bfloat16")
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"model": engine.state_dict()["model"], "step": 9})
    ckpt.restore({"model": fresh.state_dict()["model"], "step": 0})
    assert fresh.steps == 0
    assert fresh.evaluate([plain()]).loss == pytest.approx(engine.evaluate([plain()]).loss, rel=0.01)
