"""Signals, deaths, bad numbers and full disks, with the real command and real processes."""

import json
import os
import resource
import shlex
import shutil
import signal
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    NO_DROPOUT,
    after_each_step,
    argv,
    assert_same_weights,
    finish,
    metrics,
    read_rows,
    run,
    saved_weights,
    script,
    start,
    train,
    without,
    write_rows,
)
from transformers import AutoTokenizer

import models
import tasks
import train_ddp
from vlm_ddp.parallel import launch
from vlm_ddp.util import checkpoint_format


@contextmanager
def running(tiny, docs, output, *more, named=True):
    """Two ranks with a loader worker each, in an epoch that is too long to end."""
    (mixture := output.parent / "long.yaml").write_text(
        f"sources: [{{dataset: {docs}, size: 100000}}]"
    )
    words = argv(
        tiny("smolvlm"), mixture, output, "--nproc", 2, "--num-workers", 1, "--no-validation", *more
    )
    words = words if named else without(words, "--run-name")
    process, family = script("train_ddp.py", *words, start_new_session=True), []
    try:
        deadline = time.time() + 600
        while not any(
            file.read_text().count("\n") > 3 for file in output.parent.glob("*/metrics.jsonl")
        ):
            assert process.poll() is None, process.communicate()[0]
            assert time.time() < deadline
            time.sleep(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        ranks = [child for child in family if child.children()]
        yield process, sorted(ranks, key=lambda rank: rank.pid)
        deadline = time.time() + 300
        while any(alive(child) for child in family):
            assert time.time() < deadline, "a process stayed behind"
            time.sleep(0.1)
    finally:
        process.kill()
        for child in family:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    "ask",
    [lambda pid: os.kill(pid, signal.SIGTERM), lambda pid: os.killpg(pid, signal.SIGINT)],
    ids=["SIGTERM", "Ctrl-C"],
)
def test_a_signal_makes_all_ranks_save_and_the_printed_command_resumes(tiny, docs, tmp_path, ask):
    with running(tiny, docs, tmp_path / "unnamed", named=False) as (process, _):
        ask(process.pid)
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 75 and "Traceback" not in output, output
    (folder,) = (path for path in tmp_path.iterdir() if path.is_dir())
    step = metrics(folder)[-1]["step"]
    assert checkpoint_format.newest(folder).name == f"step_{step}"
    command = shlex.split(output.splitlines()[-1])
    assert command[-2:] == ["--run-name", folder.name]
    assert train_ddp.main([*command[2:], "--nproc", "1", "--max-steps", str(step + 1)]) == 0
    assert [row["step"] for row in metrics(folder)] == list(range(step + 2))


@pytest.mark.parametrize(
    ("victim", "cause"),
    [("rank", "rank 1 was killed by SIGKILL"), ("worker", "DataLoader worker"), ("parent", None)],
)
def test_when_one_process_dies_all_end_with_the_cause_on_top(
    tiny, docs, tmp_path, capsys, victim, cause
):
    with running(tiny, docs, tmp_path / "run") as (process, ranks):
        if victim == "parent":
            train(tiny("smolvlm"), docs, tmp_path / "run", status=2)
            assert "another run is using" in capsys.readouterr().err
        {"rank": ranks[1], "worker": ranks[1].children()[0], "parent": process}[victim].kill()
        output = process.communicate(timeout=300)[0]
    if cause:
        (error,) = (line for line in output.splitlines() if "error: " in line)
        assert process.returncode == 1 and cause in error, output


def test_exit_after_minutes_stops_with_a_checkpoint(tiny, docs, tmp_path, monkeypatch):
    steps, clock = [], time.time
    after_each_step(monkeypatch, steps.append)
    monkeypatch.setattr(
        time, "time", lambda: clock() + 600 * len(steps)
    )  # each step takes ten minutes
    folder = train(
        tiny("smolvlm"),
        docs,
        tmp_path / "run",
        "--exit-after-minutes",
        25,
        "--max-steps",
        99,
        status=75,
    )
    assert checkpoint_format.newest(folder).name == "step_3"


@pytest.mark.parametrize("more", [(), ("--parallel", "zero"), ("--parallel", "fsdp")], ids=str)
@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_what_is_not_finite_reaches_neither_weights_nor_checkpoints(
    tiny, docs, tmp_path, monkeypatch, capsys, poison, more
):
    seen, real_loss = [], tasks.Task.loss

    def poisoned(self, model, batch):
        if not model.training:
            return real_loss(self, model, batch)
        seen.append(model.net.lm_head.weight.detach().clone())
        loss = real_loss(self, model, batch)["loss"]
        if len(seen) == 3 and poison == "gradient":
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return {"loss": loss + (torch.inf if len(seen) == 3 and poison == "loss" else 0)}

    monkeypatch.setattr(tasks.Task, "loss", poisoned)
    folder = train(
        tiny("smolvlm"),
        docs,
        tmp_path / "run",
        "--save-steps",
        2,
        "--log-steps",
        9,
        *more,
        status=1,
    )
    assert "of step 3 is not finite, and no single row" in capsys.readouterr().err
    assert torch.equal(seen[3], seen[2]) and not torch.equal(seen[2], seen[1])
    assert checkpoint_format.newest(folder).name == "step_2"
    assert all(tensor.isfinite().all() for tensor in saved_weights(folder / "step_2").values())


@pytest.mark.parametrize(
    ("ranks", "more"),
    [(1, ()), (2, ()), (2, ("--parallel", "zero")), (2, ("--parallel", "fsdp"))],
    ids=str,
)
def test_a_row_whose_loss_is_not_finite_is_named_and_can_be_skipped(
    tiny, docs, tmp_path, ranks, more
):
    """Only the word "~" reaches the broken embedding, and only one rank has it."""
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    tensors, word = (
        load_file(model / "model.safetensors"),
        AutoTokenizer.from_pretrained(model).vocab["~"],
    )
    tensors["model.text_model.embed_tokens.weight"][word] = torch.inf
    save_file(tensors, model / "model.safetensors")
    rows = [
        {"image": str(docs / f"images/{n}.png"), "question": "Who?", "answer": "x"}
        for n in range(4)
    ]
    more = ("--use-lora", "--no-validation", "--global-batch-size", 5, *NO_DROPOUT, *more)
    clean = train(
        model,
        write_rows(tmp_path / "clean.jsonl", rows),
        tmp_path / "clean",
        *more,
        "--parallel",
        "ddp",
    )
    words = argv(
        model,
        write_rows(tmp_path / "r.jsonl", [*rows, rows[0] | {"question": "~"}]),
        tmp_path / "run",
        *more,
    )
    with launch.meeting_point():
        assert finish(start(words, ranks, log=tmp_path / "log")) == [1] * ranks
    assert "r.jsonl, row 5. No weight" in (tmp_path / "log").read_text()
    run([*words, "--skip-bad-rows"], ranks)
    assert "2 bad rows were skipped" in (tmp_path / "run/train.log").read_text()
    assert_same_weights(tmp_path / "run/epoch_2", clean / "epoch_2", 1e-4)


@pytest.mark.parametrize(
    "more", [(), ("--parallel", "fsdp"), ("--parallel", "fsdp", "--use-lora")], ids=str
)
def test_a_stop_does_not_wait_for_a_long_batch_of_validation(tiny, docs, tmp_path, more):
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 10**6
    (model / "config.json").write_text(json.dumps(config))
    tensors = load_file(model / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[101] = -head[100]  # one of these two always wins, so no answer ends
    head[:100] = head[102:] = 0
    save_file(tensors, model / "model.safetensors")
    words = argv(model, docs, folder := tmp_path / "run", *more, "--lr", 1e-30)
    run([*words, "--max-steps", "1"], ranks=2)
    with launch.meeting_point():
        processes = start([*words, "--max-steps", "2", "--max-new-tokens", "900000"], 2)
        while "Resuming" not in (folder / "train.log").read_text():
            assert processes[0].is_alive()
            time.sleep(0.1)
        time.sleep(2)
        for process in processes:
            process.terminate()
        assert finish(processes) == [75, 75]
    run([*words, "--max-steps", "2"], ranks=2)
    assert [row["step"] for row in metrics(folder)] == [0, 1, 2]


def test_a_write_that_fails_leaves_earlier_checkpoints_whole(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    whole = train(tiny("smolvlm"), docs, tmp_path / "whole")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(step):
        if step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))

    with monkeypatch.context() as patch:
        after_each_step(patch, fill_the_disk)
        try:
            folder = train(
                tiny("smolvlm"),
                docs,
                tmp_path / "run",
                "--save-steps",
                1,
                "--keep-checkpoints",
                1,
                status=1,
            )
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "Earlier checkpoints are whole" in capsys.readouterr().err
    assert [path.name for path in folder.glob("step_*")] == ["step_2"] and not list(
        folder.glob(".draft*")
    )
    assert_same_weights(train(tiny("smolvlm"), docs, folder) / "epoch_2", whole / "epoch_2")


def test_running_out_of_memory_names_the_flags_that_help(tiny, docs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(models.VLM, "forward", lambda *_: torch.empty(2**58))
    train(tiny("smolvlm"), docs, tmp_path / "run", status=1)
    message = capsys.readouterr().err
    assert (
        "out of memory" in message
        and "--batch-size" in message
        and "--activation-checkpointing" in message
    )


def test_an_image_that_goes_bad_mid_run_is_named_after_a_save_and_can_be_skipped(
    tiny, docs, tmp_path, monkeypatch, capsys
):
    dataset = shutil.copytree(docs, tmp_path / "docs")

    def damage(step):
        if step == 4:
            (dataset / "images/2.png").write_bytes(b"nothing")

    after_each_step(monkeypatch, damage)
    folder = train(tiny("smolvlm"), dataset, tmp_path / "run", status=2)
    message = capsys.readouterr().err
    assert "train.jsonl, row" in message and "2.png" in message
    assert (
        checkpoint_format.read_state(checkpoint_format.newest(folder))["progress"]["step"]
        == metrics(folder)[-1]["step"]
    )
    train(tiny("smolvlm"), dataset, folder, "--skip-bad-rows")
    assert "1 bad rows were skipped" in capsys.readouterr().out and metrics(folder)[-1]["step"] == 8


def test_trackers_that_fail_do_not_stop_training(tiny, docs, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "not/a:name")
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    folder = train(tiny("smolvlm"), docs, tmp_path / "run", "--report-to", "wandb", "tensorboard")
    log = (folder / "train.log").read_text()
    assert "wandb failed" in log and "tensorboard failed" in log
    assert len(read_rows(folder / "metrics.jsonl")) == 9
