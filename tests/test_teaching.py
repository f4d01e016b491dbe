"""The worked changes of docs/extending.md apply, train on two ranks, and resume."""

import importlib
import subprocess
import sys
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny_types
import torch
from pytest import approx
from samples import png
from support import (
    NO_DROPOUT,
    ROOT,
    argv,
    assert_same_metrics,
    assert_same_weights,
    cut_back,
    finish,
    metrics,
    saved_weights,
    start,
    train,
)

from vlm_ddp.parallel import launch
from vlm_ddp.util import checkpoint_format, scripts_folder

EVERY_STEP = ("--use-lora", "--global-batch-size", 4, "--save-steps", 1, "--keep-checkpoints", 99)


def main_of_copy(folder, words):
    """Runs in a rank, which has imported the unchanged scripts."""
    for name in list(sys.modules):
        if name.partition(".")[0] in (
            "train_ddp",
            "evaluate",
            "tasks",
            "data",
            "models",
            "vlm_ddp",
        ):
            del sys.modules[name]
    sys.path.insert(0, str(folder))
    script = importlib.import_module("train_ddp")
    assert script.__file__ == str(folder / "train_ddp.py")
    return script.main(words)


def changed(name, folder):
    """Applies the change to a copy of the scripts. Returns a `train` that runs it on two ranks."""
    scripts_folder.copy(folder)
    subprocess.run(["git", "apply", ROOT / f"docs/changes/{name}.diff"], cwd=folder, check=True)

    def train_copy(model, dataset, output, *more, ranks=2):
        with launch.meeting_point():  # one rank too needs a process of its own
            processes = start(
                argv(model, dataset, output, *more), ranks, partial(main_of_copy, folder)
            )
            assert finish(processes) == [0] * ranks
        return output

    return train_copy


@pytest.fixture
def edited(tiny, docs, tmp_path):
    """edited(name) is the folder of a run with that change. A resume from step 3 must equal it."""

    def train_and_resume(name, *more):
        train_copy, more = changed(name, tmp_path / "copy"), (*EVERY_STEP, *more)
        whole = train_copy(tiny("smolvlm"), docs, tmp_path / "whole", *more)
        resumed = train_copy(tiny("smolvlm"), docs, cut_back(whole, tmp_path / "resumed", 3), *more)
        assert "at step 3" in (resumed / "train.log").read_text()
        assert_same_weights(checkpoint_format.newest(whole), checkpoint_format.newest(resumed))
        assert metrics(resumed) == metrics(whole)
        return whole

    return train_and_resume


@pytest.fixture(scope="module")
def unchanged(tiny, docs, tmp_path_factory):
    return train(
        tiny("smolvlm"), docs, tmp_path_factory.mktemp("runs") / "run", *EVERY_STEP, ranks=2
    )


@pytest.mark.parametrize(
    ("name", "more"),
    [("sgd", ("--parallel", "zero")), ("muon", ("--precision", "fp16"))],
    ids=["sgd", "muon"],
)
def test_another_optimizer(tiny, docs, edited, capsys, name, more):
    folder = edited(name, "--lr", 0.01, *more)
    assert metrics(folder)[-1]["docs_val_loss"] < metrics(folder)[0]["docs_val_loss"]
    train(tiny("smolvlm"), docs, folder, *EVERY_STEP, "--epochs", 3, status=2)
    assert f"the optimizer was {name} and is adamw" in capsys.readouterr().err.lower()


def test_another_scheduler_is_logged_as_it_runs(edited):
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    scheduler, rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 8), []
    for _ in range(8):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [row["lr"] for row in metrics(edited("scheduler"))[1:]] == rates


def test_one_more_logged_number(edited):
    first_epoch = metrics(edited("logged_number"))[1:5]
    summed = sum(row["train_loss"] * row["answer_tokens"] for row in first_epoch)
    tokens = sum(row["answer_tokens"] for row in first_epoch)
    assert summed / tokens == approx(first_epoch[-1]["epoch_train_loss"])


def test_early_stopping(edited):
    too_high = ("--lr", 0.3, "--schedule", "constant")  # so that the loss soon stops falling
    folder = edited(
        "early_stopping", *too_high, "--epochs", 9, "--eval-steps", 2, "--val-metrics", "loss"
    )
    best = checkpoint_format.read_state(checkpoint_format.best(folder))["progress"]["step"]
    assert metrics(folder)[-1]["step"] == best + 4 < 36
    assert "Finished. The best model" in (folder / "train.log").read_text()


def test_an_average_of_the_weights(edited, unchanged):
    steps = [saved_weights(folder) for folder, _ in checkpoint_format.listed(unchanged)]
    averaged = saved_weights(edited("weight_average") / "epoch_2")
    for name in [name for name in averaged if "lora_B" in name]:  # which start at zero
        expected = sum(0.1 * 0.9**age * step[name] for age, step in enumerate(reversed(steps)))
        torch.testing.assert_close(averaged[name], expected, atol=1e-7, rtol=1e-4)


def test_a_custom_metric_picks_the_best_checkpoint(edited):
    folder = edited("custom_metric", "--eval-steps", 1, "--lr", 0.01)
    errors = {row["step"]: row["docs_val_length_error"] for row in metrics(folder)[1:]}
    best = checkpoint_format.read_state(checkpoint_format.best(folder))["progress"]["step"]
    assert errors[best] == min(errors.values()) < errors[8]


def test_a_new_dataset(tiny, tmp_path):
    (folder := tmp_path / "ChartQA/data").mkdir(parents=True)
    for n, split in enumerate(("train", "val", "test")):
        rows = [
            {"image": png(n), "query": f"Bar {k}?", "label": [str(k)], "human_or_machine": 0}
            for k in range(4 - n)
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}-00000-of-00001.parquet")
    train_copy = changed("new_dataset", tmp_path / "copy")
    train_copy(tiny("smolvlm"), "chartqa", tmp_path / "run", "--data-dir", tmp_path)
    assert metrics(tmp_path / "run")[-1]["chartqa_val_count"] == 3
    assert "4 questions on 1 images" in (tmp_path / "run/train.log").read_text()


def test_a_new_loss(tiny, docs, tmp_path):
    train_copy = changed("new_loss", tmp_path / "copy")
    more = (*NO_DROPOUT, "--max-steps", 2, "--global-batch-size", 4)
    plain = metrics(train(tiny("smolvlm"), docs, tmp_path / "plain", *more))
    more = (*more, "--task", "smoothed", "--smoothing")
    none = metrics(train_copy(tiny("smolvlm"), docs, tmp_path / "none", *more, 0))
    half = metrics(train_copy(tiny("smolvlm"), docs, tmp_path / "half", *more, 0.5))
    assert all(0 <= row.pop("train_accuracy") <= 1 for row in none[1:])
    torch.testing.assert_close(none, plain, atol=1e-5, rtol=1e-5)
    assert half[0] == none[0] and half[1]["train_loss"] != approx(plain[1]["train_loss"], abs=1e-3)


def test_an_exception_for_a_model(docs, tmp_path, capsys):
    model = tiny_types.write("fuyu", tmp_path / "fuyu")
    train(model, docs, tmp_path / "before", "--use-lora", "--max-steps", 1)
    assert "Sharing: none, checked" in capsys.readouterr().out
    train_copy = changed("model_exception", tmp_path / "copy")
    folder = train_copy(model, docs, tmp_path / "run", "--use-lora", "--lr", 1e-2)
    assert "Sharing: prefix, checked" in (folder / "train.log").read_text()
    assert metrics(folder)[-1]["docs_val_loss"] < metrics(folder)[0]["docs_val_loss"]


@pytest.mark.parametrize("name", ["merge_tokens", "attention", "distillation", "neftune"])
def test_a_change_to_the_model_takes_effect_and_agrees_at_every_level_and_on_two_ranks(
    tiny, docs, tmp_path, name
):
    model = tiny("smolvlm")
    more = ("--use-lora", *NO_DROPOUT, "--global-batch-size", 5, "--max-steps", 2, "--lr", 1e-4)
    plain = metrics(train(model, docs, tmp_path / "plain", *more))
    if name == "distillation":
        teacher = train(model, docs, tmp_path / "teacher", "--no-validation", "--lr", 0.01)
        more += ("--task", name, "--teacher", teacher)
    if name == "neftune":
        more += ("--task", name)

    train_copy = changed(name, tmp_path / "copy")
    shared = train_copy(model, docs, tmp_path / "two ranks", *more)
    assert "Sharing: prefix, checked" in (shared / "train.log").read_text()
    assert metrics(shared)[1]["grad_norm"] != approx(plain[1]["grad_norm"], rel=1e-3)
    for level in ("prefix", "features", "none"):
        alone = train_copy(model, docs, tmp_path / level, *more, "--sharing", level, ranks=1)
        assert_same_metrics(alone, shared)
        assert_same_weights(alone / "step_2", shared / "step_2", 1e-5)
