"""Every command that `plan` or `train` advises is run, and must fit."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
from transformers import LlamaConfig

from tidemill._cli.command_line import quoted

GPU = ("--gpu", "4090")
LONG_ROWS = ("--seq-len", 32768, "--batch-size", 4)


@pytest.fixture
def plan(command, tmp_path, monkeypatch):
    """For 2.3B parameters, which take 30 GiB. Few layers keep the planning quick."""
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 6144, "intermediate_size": 24576, "num_hidden_layers": 3, "vocab_size": 40000}
    LlamaConfig(**sizes, max_position_embeddings=32768, dtype="bfloat16").save_pretrained("it's a model")
    return lambda *flags: command("plan", "--model", "it's a model", *flags)


def printed_commands(text):
    return [line.strip() for line in text.splitlines() if line.startswith("  tidemill ")]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--host-memory", "16GiB"), [["--offload-dir"], ["--lora-rank"]]),
        (("--host-memory", "40GiB", "--staging-memory=20GiB"), [["--staging-memory"]]),
        (("--host-memory", "64GiB", "--seq-len", 8192, "--micro-batch-size", 8), [["--micro-batch-size"]]),
        (
            ("--host-memory", "64GiB", "--dtype", "float32", "--device-memory", "16GiB"),
            [
                ["--dtype"],
                ["--lora-rank"],
                ["--freeze", "--micro-batch-size"],
                ["--batch-size", "--micro-batch-size"],
            ],
        ),
        (("--host-memory", "64GiB", *LONG_ROWS), [["--lora-rank"], ["--batch-size"]]),
        (
            ("--host-memory", "64GiB", "--device-memory", "6GiB", *LONG_ROWS),
            [["--lora-rank", "--batch-size", "--seq-len"]],
        ),
        (("--host-memory", "64GiB", "--device-memory", "1GiB"), []),
    ],
    ids=["disk", "staging", "rows", "dtype", "batch", "several", "nothing"],
)
def test_each_advised_plan_fits_and_so_does_the_advised_machine(plan, command, flags, expected):
    refused = plan(*GPU, *flags, "--json")
    figures = json.loads(refused.out)
    assert refused.code == 1 and [list(each["flags"]) for each in figures["advice"]] == expected
    for each in figures["advice"]:
        followed = json.loads(command(*shlex.split(each["command"])[1:]).out)
        assert followed["fits"] and followed["step_seconds"] == each["step_seconds"]
        keeps = each["flags"].keys() <= {"--offload-dir", "--staging-memory", "--micro-batch-size"}
        assert each["same_result"] == keeps
    host, device = (figures["machine"][name] for name in ("host_memory", "device_memory"))
    assert plan("--device", "cuda", *flags, "--host-memory", host, "--device-memory", device).code == 0
    assert os.listdir() == ["it's a model"]


def test_advice_overrides_a_config_file_and_replaces_what_was_typed(plan, command, tmp_path):
    (tmp_path / "run.yaml").write_text("max-grad-norm: 2\nout: my run\n")
    needed = json.loads(plan(*GPU, "--host-memory", "1TiB", "--json").out)["host_bytes"]
    refused = plan("--update", "deferred", *GPU, "--config", "run.yaml", "--host-memory", needed - (1 << 28))
    on_disk, streaming, _ = commands = printed_commands(refused.out)
    assert on_disk.endswith(" --offload-dir 'my run/offload'")
    assert streaming.endswith(" --update streaming --max-grad-norm 0") and "deferred" not in streaming
    assert [command(*shlex.split(each)[1:]).code for each in commands] == [0, 0, 0]


def test_where_no_flag_helps_it_names_a_machine(plan):
    refused = plan(*GPU, "--host-memory", "1MiB", "--lora-rank", 4)
    assert refused.code == 1 and not printed_commands(refused.out)
    assert "No other flags make it fit. It would fit a machine with" in refused.out


def test_train_refuses_with_commands_that_train(train, command, model, out):
    flags = ("--device", "cpu", "--tflops", 1, "--seq-len", 64, "--batch-size", 1, "--json")
    needed = json.loads(command("plan", "--model", model, *flags).out)["device_bytes"]
    refused = train(1, device_memory=needed, steps=1)
    assert refused.err.count("error: cannot train") == 1 and "of device memory" in refused.err
    commands = printed_commands(refused.err)
    assert commands
    for number, each in enumerate(commands):
        assert command(*shlex.split(each)[1:], "--out", f"{out}{number}").code == 0


def test_a_resumed_run_is_advised_only_what_it_can_go_on_with(train, command, model, out):
    flags = {"seq_len": 32, "batch_size": 64, "micro_batch_size": 1}
    planned = ("--model", model, "--device", "cpu", "--tflops", 1, "--seq-len", 32, "--batch-size", 1)
    least = json.loads(command("plan", *planned, "--json").out)["device_bytes"]
    fresh = printed_commands(train(1, **flags, device_memory=least - 1, steps=2).err)
    assert any("--lora-rank" in each for each in fresh) and "--accept-changes" not in "".join(fresh)
    train(**flags, steps=1)
    assert "--lora-rank" not in train(1, **flags, device_memory=least - 1, steps=2).err
    smaller = printed_commands(train(1, **flags, device_memory=least, steps=2).err)
    assert any("--accept-changes" in each for each in smaller)
    for number, each in enumerate(smaller):
        copy = shutil.copytree(out, f"{out}{number}")
        assert "resuming from step 1" in command(*shlex.split(each)[1:], "--out", copy).err


@pytest.mark.parametrize(("limit", "kind"), [("host_memory", "host"), ("device_memory", "device")])
def test_train_refuses_a_hopeless_run_before_it_writes_anything(train, out, limit, kind):
    first, *_, last = train(1, **{limit: "1KiB"}).err.splitlines()
    assert first.startswith("error: ") and f"of {kind} memory and has 1 KiB" in first
    assert "would fit a machine with" in last and not out.exists()


def test_any_word_comes_back_from_a_shell_as_it_was():
    words = [
        "a b",
        "it's",
        "$(echo)",
        "*",
        "",
        "two\nlines' \\n!",
        "\x1b[2J",
        os.fsdecode(b"\xff"),
        "é\u202e",
    ]
    line = " ".join(map(quoted, words))
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert line.isprintable() and os.fsdecode(printed).split("\0")[:-1] == words
