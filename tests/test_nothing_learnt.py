"""A run that makes no update fails early with the cause, and its advice leads to a run."""

import re
from functools import partial

import pytest
import torch
from samples import write_reward
from support import argv, metrics, run, train

import tasks
from vlm_ddp.nets.loading import model_files
from vlm_ddp.parallel import machine
from vlm_ddp.run.logger import PATIENCE

LONG = ("--use-lora", "--no-validation", "--max-steps", 500, "--log-steps", 1000)


def overflow(monkeypatch, when=lambda: True):
    """In the backward pass alone, and only in fp16."""
    loss = tasks.Task.loss

    def overflowing(task, model, batch):
        sums = loss(task, model, batch)
        if model.dtype == torch.float16 and when():
            sums["loss"].register_hook(lambda gradient: gradient * torch.inf)
        return sums

    monkeypatch.setattr(tasks.Task, "loss", overflowing)


def test_a_run_whose_gradients_always_overflow_fails_early(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    overflow(monkeypatch)
    monkeypatch.setattr(machine, "has_bf16", lambda device: False)  # as on a T4
    words = (tiny("smolvlm"), docs, tmp_path / "run", *LONG, "--precision", "fp16")
    train(*words, status=1)
    said = capsys.readouterr()
    assert f"no weight has changed in {PATIENCE} steps" in said.err and "Finished" not in said.out
    advice = re.search(r"Resume with (--precision fp32)", said.err)[1]
    train(*words, *advice.split(), "--max-steps", PATIENCE + 1)


def test_skipped_updates_are_counted_also_across_a_resume(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    overflows = iter([True, False, False, True, False])
    overflow(monkeypatch, lambda: next(overflows))
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=8.0))
    words = (tiny("smolvlm"), docs, tmp_path / "run", "--use-lora", "--no-validation")
    for steps in (2, 5):
        folder = train(*words, "--precision", "fp16", "--max-steps", steps)
    assert [row["skipped_updates"] for row in metrics(folder)[1:]] == [1, 1, 1, 2, 2]
    assert "2 of 5 updates were skipped" in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("raise KeyError('total')", "every row was skipped, such as .*KeyError: 'total'"),
        ("return 1", "got the same reward"),
    ],
)
def test_grpo_without_a_signal_fails_with_the_cause(
    tiny, docs, tmp_path, capfd, reward, cause, ranks
):
    words = ("--task", "grpo", "--reward", write_reward(tmp_path, reward), "--skip-bad-rows")
    words = argv(tiny("smolvlm"), docs, tmp_path / "run", *LONG, *words, "--max-steps", 3)
    run(words, ranks, status=1, log=tmp_path / "log")
    said = capfd.readouterr().err if ranks == 1 else (tmp_path / "log").read_text()
    assert re.search(cause, said) and "Finished" not in said


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("smolvlm", "float16"), ("gemma3", "float32"), ("gemma4", "float32"), ("qwen3_5", "float32")],
)
def test_auto_never_picks_fp16_for_a_family_that_overflows(tiny, monkeypatch, family, dtype):
    precision, gpu = model_files.locate(str(tiny(family))).precision("auto"), torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert machine.compute_dtype(precision, gpu) == getattr(torch, dtype)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert machine.compute_dtype(precision, gpu) == torch.bfloat16


def test_a_rate_of_zero_is_refused_unless_a_part_has_its_own(tiny, docs, tmp_path, capsys):
    words = (tiny("smolvlm"), docs, tmp_path / "run", "--max-steps", 1, "--lr", 0)
    train(*words, status=2)
    assert "--lr 0 would change no weight" in capsys.readouterr().err
    train(*words, "--projector-lr", 1e-3)
