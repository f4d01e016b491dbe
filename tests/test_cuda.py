"""`make test-cuda`: what only a GPU can show.

Nothing is downloaded, and without a GPU every test is skipped.
"""

import os

import pytest
import torch
from samples import TASKS, task_words
from support import (
    FAMILIES,
    MAIN_FAMILIES,
    NO_DROPOUT,
    argv,
    assert_same_metrics,
    assert_same_weights,
    cut_back,
    metrics,
    script,
)

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU, and VLM_DDP_TEST_CUDA=1")
SAME = (*NO_DROPOUT, "--global-batch-size", 4, "--lr", 1e-4, "--val-metrics", "loss")


def train(model, dataset, output, *more, **environment):
    """Always as a process of its own, which picks its backend and kernels as a user's would."""
    process = script(
        "train_ddp.py", *argv(model, dataset, output, *more), env=os.environ | environment
    )
    log = process.communicate()[0]
    assert process.returncode == 0 and ("(cuda" in log) != bool(environment), log
    return output


def needs(gpus):
    if gpus > GPUS:
        pytest.skip(f"needs {gpus} GPUs")


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_on_the_gpu_matches_the_cpu_with_generation(tiny, docs, tmp_path, family):
    words = (*SAME, "--val-metrics", "all")
    on_cpu = train(tiny(family), docs, tmp_path / "cpu", *words, CUDA_VISIBLE_DEVICES="")
    on_gpu = train(tiny(family), docs, tmp_path / "gpu", *words)
    assert_same_weights(on_cpu / "epoch_2", on_gpu / "epoch_2", 1e-5)
    assert_same_metrics(on_cpu, on_gpu, 1e-4)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize(
    "more",
    [
        ("--precision", "bf16"),
        ("--precision", "fp16"),
        ("--precision", "tf32"),
        ("--precision", "bf16", "--compile"),
        ("--precision", "bf16", "--qlora", "--dora"),
    ],
    ids=str,
)
def test_each_precision_compile_and_qlora_stay_close_to_float32(tiny, docs, tmp_path, family, more):
    exact = metrics(
        train(tiny(family), docs, tmp_path / "exact", *SAME, "--use-lora", "--lr", 3e-3)
    )
    other = metrics(
        train(tiny(family), docs, tmp_path / "other", *SAME, "--use-lora", "--lr", 3e-3, *more)
    )
    assert other[-1]["docs_val_loss"] < other[0]["docs_val_loss"]
    assert other[-1]["docs_val_loss"] == pytest.approx(exact[-1]["docs_val_loss"], rel=0.1)


@pytest.mark.parametrize("mode", [(), ("--use-lora",)], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("gpus", "more"),
    [
        (1, ("--batch-size", 1)),
        (1, ("--parallel", "fsdp")),
        (2, ()),
        (2, ("--parallel", "zero")),
        (2, ("--parallel", "fsdp")),
        (2, ("--tensor-parallel", 2)),
        (4, ("--parallel", "fsdp", "--tensor-parallel", 2)),
    ],
    ids=str,
)
def test_every_layout_on_nccl_matches_one_gpu(tiny, docs, tmp_path, gpus, more, mode):
    needs(gpus)
    one = train(tiny("florence2"), docs, tmp_path / "one", *SAME, *mode)
    many = train(tiny("florence2"), docs, tmp_path / "many", *SAME, *mode, *more, "--nproc", gpus)
    assert_same_weights(one / "epoch_2", many / "epoch_2", 1e-5)
    assert_same_metrics(one, many)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_with_deterministic_kernels_a_resume_is_bit_for_bit(tiny, docs, tmp_path, family):
    words = (
        "--deterministic",
        "--precision",
        "bf16",
        "--use-lora",
        "--save-steps",
        5,
        "--nproc",
        min(GPUS, 2),
        "--global-batch-size",
        4,
    )
    whole = train(tiny(family), docs, tmp_path / "whole", *words)
    resumed = train(tiny(family), docs, cut_back(whole, tmp_path / "resumed", 5), *words)
    assert_same_weights(whole / "epoch_2", resumed / "epoch_2")


@pytest.mark.parametrize("task", TASKS)
def test_each_task_on_the_gpu_matches_the_cpu_and_runs_in_half_precision(
    tiny, docs, tmp_path, task
):
    model, dataset, *words = task_words(task, tmp_path, tiny, docs)
    on_cpu = train(model, dataset, tmp_path / "cpu", *words, *SAME, CUDA_VISIBLE_DEVICES="")
    assert_same_metrics(on_cpu, train(model, dataset, tmp_path / "gpu", *words, *SAME), 1e-4)
    half = train(model, dataset, tmp_path / "half", *words, *NO_DROPOUT, "--precision", "fp16")
    assert metrics(half)[1]["train_loss"] == pytest.approx(
        metrics(on_cpu)[1]["train_loss"], rel=0.02
    )
