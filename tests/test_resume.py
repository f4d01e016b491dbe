"""A run that is stopped, killed or moved to other ranks ends where the unbroken run does."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from support import (
    NO_DROPOUT,
    ROOT,
    after_each_step,
    argv,
    assert_same_metrics,
    assert_same_weights,
    cut_back,
    metrics,
    read_rows,
    run,
    saved_weights,
    train,
    without,
)

import data
import evaluate
from vlm_ddp import export
from vlm_ddp.util import checkpoint_format, storage

EVERY_STEP = ("--save-steps", 1, "--keep-checkpoints", 9, "--global-batch-size", 4)


def names(folder):
    return [path.name for path, _ in checkpoint_format.listed(folder)]


@pytest.mark.parametrize(
    ("family", "ranks", "more"),
    [
        ("florence2", 1, ()),
        ("florence2", 2, ("--use-lora",)),
        (
            "florence2",
            1,
            (
                "--freeze",
                "vision",
                "--precision",
                "bf16",
                "--schedule",
                "cosine",
                "--warmup-ratio",
                0.3,
            ),
        ),
        ("smolvlm", 1, ("--use-lora", "--unfreeze", "projector", "--precision", "fp16")),
        ("smolvlm", 1, ("--dora", "--precision", "bf16")),
        ("smolvlm", 1, ("--qlora",)),
        (
            "smolvlm",
            2,
            (
                "--parallel",
                "fsdp",
                "--precision",
                "fp16",
                "--use-lora",
                "--activation-checkpointing",
            ),
        ),
        ("florence2", 3, ()),
        ("florence2", 2, ("--parallel", "zero")),
        ("qwen2_vl", 2, ("--parallel", "fsdp", "--dropout", 0.1)),
    ],
    ids=str,
)
def test_a_resume_in_the_second_epoch_is_bit_for_bit_with_dropout_on(
    tiny, docs, tmp_path, family, ranks, more
):
    whole = train(tiny(family), docs, tmp_path / "whole", *EVERY_STEP, *more, ranks=ranks)
    resumed = train(
        tiny(family),
        docs,
        cut_back(whole, tmp_path / "resumed", 5),
        *EVERY_STEP,
        *more,
        ranks=ranks,
    )
    assert "at step 5" in (resumed / "train.log").read_text()
    assert_same_weights(whole / "epoch_2", resumed / "epoch_2")
    assert metrics(resumed) == metrics(whole)
    scalers = [
        checkpoint_format.read_state(folder / "epoch_2")["progress"]["scaler"]
        for folder in (whole, resumed)
    ]
    assert scalers[0] == scalers[1] and bool(scalers[0]) == ("fp16" in more)


@pytest.mark.parametrize("mode", [(), ("--use-lora",)], ids=["full", "lora"])
def test_one_run_can_pass_through_every_layout(tiny, docs, tmp_path, mode):
    words = (
        *NO_DROPOUT,
        *mode,
        "--save-steps",
        1,
        "--keep-checkpoints",
        9,
        "--lr",
        1e-4,
        "--val-metrics",
        "loss",
    )
    folder = whole = train(tiny("florence2"), docs, tmp_path / "whole", *words)
    layouts = [
        (2, "--parallel", "fsdp"),
        (3, "--parallel", "zero"),
        (4, "--parallel", "fsdp", "--tensor-parallel", 2),
        (2,),
        (1,),
    ]
    for step, (ranks, *layout) in zip(
        (1, 2, 3, 5, 6), layouts, strict=True
    ):  # no flag repeats the global batch of 4
        folder = train(
            tiny("florence2"),
            docs,
            cut_back(folder, tmp_path / f"from{step}", step),
            *words,
            *layout,
            ranks=ranks,
        )
    assert_same_weights(whole / "epoch_2", folder / "epoch_2", 1e-5)
    assert_same_metrics(whole, folder)


def signal_at(monkeypatch, step):
    after_each_step(monkeypatch, lambda done: done == step and os.kill(os.getpid(), signal.SIGTERM))


@pytest.mark.parametrize(
    "step", [2, 4, 8], ids=["mid-epoch", "before a validation", "before the last validation"]
)
def test_a_stopped_run_saves_and_resumes_without_reading_earlier_data(
    tiny, docs, tmp_path, monkeypatch, step
):
    whole = train(tiny("florence2"), docs, tmp_path / "whole", "--log-steps", 3)
    with monkeypatch.context() as patch:
        signal_at(patch, step)
        folder = train(tiny("florence2"), docs, tmp_path / "run", "--log-steps", 3, status=75)
    assert names(folder)[-1] == f"step_{step}"
    loaded, load = [], data.Collator.__getitem__
    monkeypatch.setattr(
        data.Collator,
        "__getitem__",
        lambda c, r: loaded.append(len(r[1]) * (not c.generate)) or load(c, r),
    )
    train(tiny("florence2"), docs, folder, "--log-steps", 3)
    assert sum(loaded) == {2: 18, 4: 13, 8: 0}[step]
    assert_same_weights(whole / "epoch_2", folder / "epoch_2")
    assert metrics(folder) == metrics(whole)
    assert {"epoch_1", "epoch_2"} <= set(names(folder))


@pytest.fixture(scope="module")
def finished(tiny, docs, tmp_path_factory):
    return train(
        tiny("smolvlm"), docs, tmp_path_factory.mktemp("runs") / "run", *EVERY_STEP, "--use-lora"
    )


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (("--seed", 7), "--seed was 42 and is 7"),
        (("--no-use-lora",), "--use-lora was True and is False"),
        (("--lora-rank", 4), "--lora-rank was 8 and is 4"),
        (("--unfreeze", "projector"), "--unfreeze"),
        (("--max-rows", 9), "the dataset was 13 questions"),
    ],
)
def test_a_change_that_makes_another_run_is_refused_by_name(
    tiny, docs, finished, capsys, more, named
):
    before = metrics(finished)
    train(tiny("smolvlm"), docs, finished, *EVERY_STEP, "--use-lora", *more, status=2)
    assert named in capsys.readouterr().err
    assert metrics(finished) == before


def test_other_weights_or_an_edited_answer_are_refused_but_moved_folders_are_not(
    tiny, docs, finished, tmp_path, capsys
):
    folder, moved = (
        cut_back(finished, tmp_path / "run", 6),
        shutil.copytree(docs, tmp_path / "docs"),
    )
    train(tiny("llava"), docs, folder, "--use-lora", status=2)
    assert "--model was" in capsys.readouterr().err
    (moved / "train.jsonl").write_text((docs / "train.jsonl").read_text().replace("9.00", "8.00"))
    train(tiny("smolvlm"), moved, folder, "--use-lora", status=2)
    assert "--dataset was" in capsys.readouterr().err
    shutil.copy(docs / "train.jsonl", moved)
    train(shutil.copytree(tiny("smolvlm"), tmp_path / "model"), moved, folder, "--use-lora")
    assert_same_weights(folder / "epoch_2", finished / "epoch_2")


def test_rescue_flags_may_change_and_are_recorded(tiny, docs, finished, tmp_path):
    folder = cut_back(finished, tmp_path / "run", 5)
    more = (
        "--lr",
        1e-4,
        "--batch-size",
        1,
        "--global-batch-size",
        3,
        "--activation-checkpointing",
        "--skip-bad-rows",
    )
    train(tiny("smolvlm"), docs, folder, "--use-lora", *more)
    changes = read_rows(folder / "starts.jsonl")[-1]["changes"]
    assert {"--lr was 0.001 and is 0.0001", "--global-batch-size was 4 and is 3"} <= set(changes)
    assert [row["step"] for row in metrics(folder)] == list(
        range(9)
    )  # the 9 examples left take 3 steps
    assert metrics(folder)[6]["lr"] == pytest.approx(1e-4 * 3 / 8)


def test_a_finished_run_says_so_and_can_be_trained_longer(tiny, docs, finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    train(tiny("smolvlm"), docs, folder, "--use-lora")
    assert "has finished its 8 steps" in capsys.readouterr().out and metrics(folder) == metrics(
        finished
    )
    train(tiny("smolvlm"), docs, folder, "--use-lora", "--epochs", 3)
    assert "recomputed for 12 steps instead of 8" in capsys.readouterr().out
    assert metrics(folder)[9]["lr"] == pytest.approx(1e-3 * 4 / 12)


def test_a_resume_without_a_rate_keeps_that_of_the_run(tiny, docs, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    words = argv(tiny("smolvlm"), docs, folder, "--use-lora", "--epochs", 3)
    run(without(words, "--lr"))
    assert metrics(folder)[9]["lr"] == pytest.approx(1e-3 * 4 / 12)


def test_overwrite_moves_the_old_folder_aside(tiny, docs, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    train(tiny("smolvlm"), docs, folder, "--overwrite", "--max-steps", 1)
    (old,) = tmp_path.glob("run.old-*")
    assert names(old) == names(finished) and names(folder) == ["step_1"]


def test_resume_from_branches_into_a_new_run_or_rolls_back_and_loses_nothing(
    tiny, docs, finished, tmp_path, capsys
):
    branch = train(
        tiny("smolvlm"),
        docs,
        tmp_path / "branch",
        "--use-lora",
        "--resume-from",
        finished / "step_3",
    )
    assert_same_weights(branch / "epoch_2", finished / "epoch_2")
    assert metrics(branch) == metrics(finished)
    train(tiny("smolvlm"), docs, branch, "--use-lora", "--resume-from", finished / "step_3")
    assert "has finished" in capsys.readouterr().out
    train(
        tiny("smolvlm"), docs, branch, "--use-lora", "--resume-from", finished / "step_2", status=2
    )

    train(
        tiny("smolvlm"),
        docs,
        branch,
        "--use-lora",
        "--resume-from",
        branch / "epoch_1",
        "--max-steps",
        5,
    )
    (aside,) = branch.glob("superseded-*")
    assert names(branch) == ["epoch_1", "step_5"] and names(aside) == ["epoch_2"]
    assert [row["step"] for row in metrics(branch)] == list(range(6))


def test_a_save_that_was_killed_leaves_the_last_complete_checkpoint_in_charge(
    tiny, docs, finished, tmp_path
):
    folder = cut_back(finished, tmp_path / "run", 6)
    (folder / "step_6").rename(draft := folder / ".draft-killed")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "train_lo')
    train(tiny("smolvlm"), docs, folder, "--use-lora")
    assert "at step 5" in (folder / "train.log").read_text() and not draft.exists()
    assert_same_weights(folder / "epoch_2", finished / "epoch_2")


def test_a_full_fine_tune_resumes_from_its_checkpoint_alone_and_older_epochs_drop_their_optimizer(
    tiny, docs, tmp_path, capsys
):
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    folder = train(model, docs, tmp_path / "run", "--epochs", 1)
    shutil.rmtree(model)
    train(model, docs, folder)
    assert [(folder / f"epoch_{n}" / "optimizer").exists() for n in (1, 2)] == [False, True]
    train(model, docs, tmp_path / "other", "--resume-from", folder / "epoch_1", status=2)
    assert "no longer has its optimizer" in capsys.readouterr().err


def test_saving_also_goes_by_the_clock(tiny, docs, tmp_path):
    folder = train(
        tiny("smolvlm"),
        docs,
        tmp_path / "run",
        "--save-minutes",
        0,
        "--log-steps",
        50,
        "--epochs",
        1,
    )
    assert names(folder) == ["step_1", "step_2", "step_3", "epoch_1"]


def test_a_run_records_settings_versions_and_scripts_but_no_token_pickle_or_frozen_weight(
    tiny, docs, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_secret_value")
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", "--use-lora", "--epochs", 1)
    assert not any(
        b"hf_secret_value" in file.read_bytes() for file in folder.rglob("*") if file.is_file()
    )
    (start,) = read_rows(folder / "starts.jsonl")
    assert (folder / start["scripts"] / "train_ddp.py").read_text() == (
        ROOT / "train_ddp.py"
    ).read_text()
    assert (
        "torch" in start["versions"]
        and yaml.safe_load((folder / "config.yaml").read_text())["use_lora"] is True
    )
    assert {file.suffix for file in (folder / "epoch_1").rglob("*.*")} <= {
        ".json",
        ".safetensors",
        ".md",
        ".jinja",
    }
    assert all(".lora_" in name for name in saved_weights(folder / "epoch_1"))
    run(["--config", str(folder / "config.yaml"), "--run-name", "again"])
    assert_same_weights(folder / "epoch_1", tmp_path / "again" / "epoch_1")


def test_a_later_format_is_refused(tiny, docs, finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    storage.write_text(folder / "epoch_2" / "vlm_ddp.json", json.dumps({"format": 4}))
    train(tiny("smolvlm"), docs, folder, "--use-lora", status=2)
    assert "has format 4" in capsys.readouterr().err


def enter_stored_run(fixture, tmp_path, monkeypatch):
    """These files stand for what users have stored. They are never made again."""
    for name in ("format_1", fixture):  # the later ones have the same base model and data
        shutil.copytree(
            Path(__file__).parent / name,
            tmp_path / "copy",
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns(*(("full", "lora") if name != fixture else ())),
        )
    monkeypatch.chdir(tmp_path / "copy")


def assert_scores_as_stored(model, stored_run):
    words = ["--model", model, "--dataset", "data", "--precision", "fp32"]
    run([*words, "--loss", "--max-new-tokens", "2"], main=evaluate.main)
    stored = read_rows(f"{stored_run}/metrics.jsonl")[-1]["data_val_loss"]
    loss = json.loads(Path("evaluation/metrics.json").read_text())["loss"]
    assert loss == pytest.approx(stored, abs=1e-4)


@pytest.mark.parametrize("mode", ["full", "lora"])
@pytest.mark.parametrize("fixture", ["format_1", "format_2", "format_3"])
def test_a_stored_checkpoint_opens_and_resumes(tmp_path, monkeypatch, fixture, mode):
    enter_stored_run(fixture, tmp_path, monkeypatch)
    assert_scores_as_stored(mode, mode)
    run(["--config", f"{mode}/config.yaml", "--max-steps", "4"])
    expected = json.loads(Path("expected.json").read_text())[mode]
    assert read_rows(f"{mode}/metrics.jsonl")[-1]["data_val_loss"] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("mode", ["full", "lora"])
@pytest.mark.parametrize("fixture", ["format_1", "format_2", "format_3"])
def test_a_stored_checkpoint_exports_with_its_loss(tmp_path, monkeypatch, fixture, mode):
    enter_stored_run(fixture, tmp_path, monkeypatch)
    run([mode, "--output", "merged"], main=export.main)
    assert_scores_as_stored("merged", mode)
