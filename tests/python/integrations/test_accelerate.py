"""Without DeepSpeed and torchdata. tests/frameworks has the rest."""

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

from integration_support import assert_same, run_example, run_fragment


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_the_example_resumes(tmp_path, capsys):
    run_example("accelerate_loop.py", tmp_path / "whole", 2)
    expected = capsys.readouterr().out.splitlines()[-1]
    run_example("accelerate_loop.py", tmp_path / "resumed", 1)
    run_example("accelerate_loop.py", tmp_path / "resumed", 2)
    printed = capsys.readouterr().out
    assert "resuming after step 15" in printed and printed.splitlines()[-1] == expected


def test_the_manuals_fragments_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(4, 4)
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "step": 100}
    names = run_fragment("accelerate", 0, loader=torch.utils.data.DataLoader(range(4)), **names)
    expected = model.weight.detach().clone()
    model.reset_parameters()
    assert run_fragment("accelerate", 1, **names)["step"] == 100
    assert_same(model.weight.detach(), expected)
