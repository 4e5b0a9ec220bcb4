import json

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from cli_support import as_flags, everything
from tiny_tokenizer import tiny_tokenizer


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    def make(config=None, *, seed=0, template=True, **changes):
        folder = tmp_path_factory.mktemp("model")
        sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        config = config or LlamaConfig(num_attention_heads=2, max_position_embeddings=128, **sizes | changes)
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        (tiny_tokenizer() if template else tiny_tokenizer(None)).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def model(make_model):
    return make_model(attention_dropout=0.2)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Ten pairs of uneven length, so three steps of four make an epoch."""
    path = tmp_path_factory.mktemp("data") / "pairs.jsonl"
    rows = [{"prompt": f"{n}?", "completion": "the tide turns " * (n % 4 + 1)} for n in range(10)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def train_flags(model, data):
    usual = {"model": model, "data": data, "steps": 4, "batch_size": 4, "seq_len": 64, "lr": 0.01}
    return lambda **changes: ["train", *as_flags(usual | {"device": "cpu"} | changes)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(command, train_flags, out):
    """Runs `tidemill train` in this process, and checks its exit code."""

    def run(code=0, **changes):
        result = command(*train_flags(**{"out": out} | changes))
        assert result.code == code, result.err
        return result

    return run


@pytest.fixture
def refused(command, tmp_path):
    """Checks that a command fails with one line and changes nothing, and returns that line."""

    def run(*arguments):
        before = everything(tmp_path)
        result = command(*arguments)
        assert (result.code, result.err.count("\n")) == (1, 1), result.err
        assert everything(tmp_path) == before
        return result.err

    return run
