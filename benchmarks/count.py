"""Count the work of a job's training step on a GPU, ours and a plain loop's, without a GPU.

    python -m benchmarks.count                      # Florence-2-large and Qwen3-VL-2B
    python -m benchmarks.count --jobs lora-1 full

It counts the forward and the backward pass over 8 questions, on the fake tensors of fake_gpu.py.
The TFLOP are those of the matrix products outside attention, so their ratio suits any hardware.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf

import data
import models
import tasks
from benchmarks import fake_gpu, inputs, peers, real_sizes
from benchmarks.jobs import JOBS, Job, Setup
from benchmarks.probe import Counts
from benchmarks.scripts import print_header, print_row
from vlm_ddp import flags
from vlm_ddp.nets import random_models, speed
from vlm_ddp.nets.loading import placement
from vlm_ddp.run import Run
from vlm_ddp.util import console

QUESTIONS = 8


def count(loss: Callable[[], torch.Tensor]) -> Counts:
    with fake_gpu.running(), Counts("cuda") as counts:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss()
        fake_gpu.backward(value)
    return counts


def without_weights(folder: Path, job: Job) -> Any:
    config = hf.AutoConfig.from_pretrained(folder)
    dtype = torch.bfloat16 if job.lora else torch.float32
    with torch.device("meta"):
        return hf.AutoModelForImageTextToText.from_config(config, dtype=dtype)


def plain(job: Job, folder: Path, dataset: Path) -> Counts:
    settings = SimpleNamespace(data=dataset, lora=job.lora)
    net = peers.with_lora(settings, without_weights(folder, job)).train()
    fake_gpu.move(net)
    processor = hf.AutoProcessor.from_pretrained(folder)
    batch = peers.collate(processor, peers.rows(settings, "train"))

    def loss() -> torch.Tensor:
        moved = {name: tensor.to(fake_gpu.GPU) for name, tensor in batch.items()}
        return net(**moved, use_cache=False).loss

    return count(loss)


def ours(job: Job, folder: Path, dataset: Path) -> tuple[Counts, Counts]:
    """In the first epoch, and in a later one, when a frozen tower's features are there."""
    words = ["--dataset", str(dataset), "--model", str(folder), "--no-validation"]
    words += ["--batch-size", str(QUESTIONS)]
    if job.lora:
        words.append("--use-lora")
    args = flags.parse_train(words)
    task = tasks.Task(args)
    _, examples, _ = tasks.load_data(task, Run(args))

    model = models.VLM(without_weights(folder, job), torch.bfloat16)
    models.choose_what_trains(model, args)
    placement.place(model.train(), torch.device("meta"))
    model.set_level(model.family.highest_level)
    sampler = data.GroupedSampler(
        examples, QUESTIONS, QUESTIONS, num_replicas=1, rank=0, questions_per_image=4
    )
    (batch,) = task.collator(examples, model, training=True)[next(iter(sampler))]
    fake_gpu.move(model)
    speed.speed_up(model)

    def loss() -> torch.Tensor:
        return model(batch.to(fake_gpu.GPU), task.loss)["loss"]

    first = count(loss)
    with model.remembering({}):  # in place of the cache, since fake tensors can't be saved
        count(loss)
        return first, count(loss)


def steps(job: Job, work: Path, tiny: bool) -> dict[str, Counts]:
    folder, dataset = work / "model", work / "data"
    questions = min(job.questions, QUESTIONS)
    one_step = replace(job, images=QUESTIONS // questions, questions=questions)
    source = inputs.write_data(one_step, Setup(work, tiny=tiny), dataset)

    corpus = (source / "train.jsonl").read_text().splitlines()
    if tiny:
        config, processor = random_models.BUILDERS[job.family](corpus)
    else:
        config, processor = real_sizes.build(job.family, corpus, job.large)
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    if not tiny:
        inputs.set_image_size(job, folder)

    first, later = ours(job, folder, dataset)
    return {"ours, first epoch": first, "ours, later": later, "plain": plain(job, folder, dataset)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [name for name, job in JOBS.items() if job.kind == "sft" and not job.needs_download]
    parser.add_argument(
        "--jobs", nargs="+", choices=names, default=["gpu-florence", "gpu-qwen3-vl"]
    )
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    console.setup(speaks=False)
    print_header("job", "step", "operations", "GB moved", "TFLOP", "plain's TFLOP over these")
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as work:
            counted = steps(JOBS[name], Path(work), args.tiny)
        for step, counts in counted.items():
            sizes = (f"{counts.bytes / 1e9:.3g}", f"{counts.flops / 1e12:.3g}")
            ratio = counted["plain"].flops / counts.flops
            print_row(name, step, counts.operations.total(), *sizes, f"{ratio:.1f}x")


if __name__ == "__main__":
    main()
