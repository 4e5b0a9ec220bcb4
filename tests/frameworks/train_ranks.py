"""Runs `tidemill train` as forked ranks, each with the environment that torchrun gives it."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig

import forked
from cli_support import as_flags, metrics, run_in_child
from tiny_tokenizer import tiny_tokenizer
from train_support import put_all_on_disk

SIZES = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 52, "num_hidden_layers": 2}


def make_model(folder, kind=LlamaConfig, *, seed=0, **changes):
    torch.manual_seed(seed)
    config = kind(num_attention_heads=2, num_key_value_heads=2, **SIZES | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def usual_flags(folder):
    """Nine examples of uneven length are trained on, so the third step has one, and leaves ranks idle."""
    rows = [{"prompt": f"{n}?", "completion": "the tide turns " * (n % 5 + 1)} for n in range(12)]
    flags = {"model": make_model(folder / "model", tie_word_embeddings=True), "device": "cpu"}
    flags |= {"data": write_rows(folder / "data.jsonl", rows), "eval_fraction": 0.25, "eval_every": 2}
    # A large epsilon keeps AdamW from magnifying the rounding of tiny gradients.
    return flags | {"steps": 4, "batch_size": 4, "seq_len": 64, "lr": 0.01, "eps": 1e-4, "save_every": 2}


@cache
def _store():
    """Like torchrun's, it outlives the ranks. So each job finds what those before left, as in a restart."""
    return torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def train(ranks, flags, *, differ=None, faults=None, prepare=None, codes=None, frozen=None):
    """`differ` has the last rank's own flags. `faults` has arguments of `_inject`, by rank.

    Each rank first calls `prepare` with an ExitStack. `frozen` is a rank that will never end by itself.
    Returns what each rank printed.
    """
    logs = [Path(f"{flags['out']}.log{rank}") for rank in range(ranks)]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _store().port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "OMP_NUM_THREADS": 1}
    shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": "test"}
    processes = []
    for rank, log in enumerate(logs):
        log.unlink(missing_ok=True)
        own = as_flags(flags | ((differ or {}) if rank == ranks - 1 else {}))
        environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
        mine = (faults or {}).get(rank)
        processes.append(forked.launch(_rank, environment, ["train", *own], log, mine, prepare))
    try:
        for rank, process in enumerate(processes):
            process.join(0 if rank == frozen else 120)
        found = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    printed = [log.read_text() for log in logs]
    assert found == (codes or [0] * ranks), "\n----\n".join(printed)
    return printed


def _rank(environment, arguments, log, fault, prepare):
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    if fault:
        _inject(*fault)
    with ExitStack() as stack:
        if prepare:
            prepare(stack)
        run_in_child(arguments, log)


def _inject(method, nth_call, what):
    """Before that call of `module.Class.method`: a signal to this rank, an error, or some seconds' delay."""
    module, kind, name = method.rsplit(".", 2)
    owner = getattr(sys.modules[f"tidemill._finetune.{module}"], kind)
    real, seen = getattr(owner, name), SimpleNamespace(calls=0)

    def troubled(*arguments, **named):
        seen.calls += 1
        if seen.calls == nth_call:
            if isinstance(what, signal.Signals):
                os.kill(os.getpid(), what)
            elif isinstance(what, Exception):
                raise what
            else:
                time.sleep(what)
        return real(*arguments, **named)

    setattr(owner, name, troubled)


def with_state_on_disk(stack):
    put_all_on_disk(stack.enter_context(pytest.MonkeyPatch.context()))


def assert_alike(out, expected, weights="model/model.safetensors", *, unevaluated=None):
    """Equal but for rounding."""
    lines = [metrics(each) for each in (out, expected)]
    for line in (*lines[0], *lines[1]):
        for name in ("seconds", "tokens_per_second", "timings"):
            del line[name]
        if line["step"] == unevaluated:
            line.pop("eval_loss", None)
    torch.testing.assert_close(*lines, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(*(load_file(each / weights) for each in (out, expected)), rtol=0, atol=2e-5)
