"""`make test-cuda`: what only a GPU can show.

Nothing is downloaded, and without a GPU every test is skipped.
"""

import os
from unittest import mock

import pytest
import torch
from samples import task_words
from support import (
    ALL_FAMILIES,
    FAMILIES,
    MAIN_FAMILIES,
    NO_DROPOUT,
    ROOT,
    Parts,
    argv,
    assert_same_metrics,
    assert_same_weights,
    cut_back,
    finish,
    gradients,
    metrics,
    start,
)
from test_speed import test_a_fused_lora_layer_has_the_output_and_gradients_of_peft  # noqa: F401
from torch.profiler import ProfilerActivity, profile

from vlm_ddp.nets import generation, speed
from vlm_ddp.nets.check.gradients import Result, distance
from vlm_ddp.nets.loading import placement
from vlm_ddp.nets.sharing import towers
from vlm_ddp.parallel import launch

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU, and VLM_DDP_TEST_CUDA=1")
SAME = (*NO_DROPOUT, "--global-batch-size", 4, "--lr", 1e-4, "--val-metrics", "loss")
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
GPU = torch.device("cuda")
TASKS = sorted(file.stem for file in (ROOT / "tasks").glob("[!_]*.py"))


def train(model, dataset, output, *more, ranks=1, **environment):
    """Always in processes of their own, which pick their backend and kernels as a user's would."""
    log = output.with_suffix(".log")
    words = argv(model, dataset, output, "--num-workers", 1, *more)
    with (
        mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": VISIBLE} | environment),
        launch.meeting_point(),
    ):
        statuses = finish(start(words, ranks, log=log), timeout=300)
    said = log.read_text()
    assert statuses == [0] * ranks and ("(cuda" in said) != bool(environment), said
    assert "is not exact" not in said
    return output


@pytest.fixture(scope="module", autouse=True)
def warm_server():
    """The processes are forked from one, which must not have started with the GPUs hidden."""
    finish(start([], 0))


def on_gpu(parts, dtype):
    parts.model.dtype = dtype
    placement.place(parts.model, GPU)
    speed.speed_up(parts.model)
    return parts.model


def step(parts, batch):
    with torch.autocast("cuda", parts.model.dtype):
        loss = parts.loss(batch.to(GPU)) / batch.count
    loss.backward()
    return loss


@pytest.mark.parametrize("family", ALL_FAMILIES)
@pytest.mark.parametrize("more", [(), ("--use-lora", "--compile")], ids=["full", "lora in buckets"])
def test_half_precision_on_the_gpu_has_the_gradients_of_float32_on_the_cpu(
    tiny, docs, family, more
):
    loss, expected = Parts(tiny(family), docs, *more).loss_and_gradients()
    parts = Parts(tiny(family), docs, *more, speed_up=False)
    model, (batch,) = on_gpu(parts, torch.float16), parts.batches()
    assert step(parts, batch).item() == pytest.approx(loss.item(), abs=0.01)
    found = {name: gradient.cpu() for name, gradient in gradients(model.net).items()}
    limit = 0.1 if family.endswith("moe") else 0.05  # rounding sends a few tokens to other experts
    assert distance(Result(0, expected), Result(0, found)) < limit


@pytest.mark.parametrize("family", ["florence2", "qwen3_vl"])
def test_a_step_on_cached_features_never_waits_for_the_gpu(tiny, docs, family, empty_cache):
    parts = Parts(tiny(family), docs, "--use-lora", speed_up=False)
    model = on_gpu(parts, torch.bfloat16)
    towers.use_cache(model, parts.encoder.test_image, None, 1)
    parts.collator.last_epoch = 1
    batch = parts.batches()[0].pin_memory()
    step(parts, batch)
    model.close()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            step(parts, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    operations = {event.name for event in profiler.events()}
    if family != "florence2":
        assert "aten::_flash_attention_forward" in operations
        assert "aten::scaled_dot_product_attention" not in operations


def test_decoding_reads_back_once_in_eight_tokens(tiny, docs):
    parts = Parts(
        tiny("qwen3_vl"), docs, "--use-lora", "--max-new-tokens", 32, generate=True, speed_up=False
    )
    model, batch = on_gpu(parts, torch.bfloat16).eval(), parts.batches()[0].to(GPU)
    with torch.autocast("cuda", torch.bfloat16), torch.no_grad(), model.remembering({}):
        model.encode_images(batch.images)
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning) as caught:
            answers = generation.generate(model, batch, set())
        torch.cuda.set_sync_debug_mode("default")
    reads = [f"{w.filename}:{w.lineno}" for w in caught if "called a synch" in str(w.message)]
    assert {len(answer.ids) for answer in answers} == {32} and len(reads) == 4, reads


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


@pytest.mark.parametrize("mode", ["detached", "frozen"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4"])
def test_a_prefix_without_gradient_learns_in_bf16_as_on_the_cpu(tiny, docs, tmp_path, family, mode):
    words = (*SAME, "--use-lora", "--lr", 3e-3, "--prefix", mode)
    on_cpu = train(tiny(family), docs, tmp_path / "cpu", *words, CUDA_VISIBLE_DEVICES="")
    on_gpu = train(tiny(family), docs, tmp_path / "gpu", *words, "--precision", "bf16")
    losses = [metrics(run)[-1]["docs_val_loss"] for run in (on_gpu, on_cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert "left out" not in (on_gpu / "train.log").read_text()


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize(
    "more",
    [
        ("--precision", "bf16"),
        ("--precision", "fp16"),
        ("--precision", "tf32"),
        ("--precision", "bf16", "--compile", "--batch-size", 2),
        ("--precision", "bf16", "--qlora", "--dora"),
    ],
    ids=str,
)
def test_each_precision_compile_and_qlora_stay_close_to_float32(tiny, docs, tmp_path, family, more):
    if "--qlora" in more:
        pytest.importorskip("bitsandbytes")
    exact = metrics(
        train(tiny(family), docs, tmp_path / "exact", *SAME, "--use-lora", "--lr", 3e-3)
    )
    other = metrics(
        train(tiny(family), docs, tmp_path / "other", *SAME, "--use-lora", "--lr", 3e-3, *more)
    )
    assert other[-1]["docs_val_loss"] < other[0]["docs_val_loss"]
    assert other[-1]["docs_val_loss"] == pytest.approx(exact[-1]["docs_val_loss"], rel=0.1)
    if "--qlora" not in more:  # what it has learnt is a small part of the loss
        gains = [rows[0]["docs_val_loss"] - rows[-1]["docs_val_loss"] for rows in (other, exact)]
        assert gains[0] == pytest.approx(gains[1], rel=0.1)
    assert "left out" not in (tmp_path / "other/train.log").read_text()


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
    many = train(tiny("florence2"), docs, tmp_path / "many", *SAME, *mode, *more, ranks=gpus)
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
        "--global-batch-size",
        4,
    )
    whole = train(tiny(family), docs, tmp_path / "whole", *words, ranks=min(GPUS, 2))
    resumed = train(
        tiny(family), docs, cut_back(whole, tmp_path / "resumed", 5), *words, ranks=min(GPUS, 2)
    )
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
        metrics(on_cpu)[1]["train_loss"], rel=0.02, abs=1e-5
    )
