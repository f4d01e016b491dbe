"""Count the work of a step of gpu.py's jobs, ours and a plain loop's, without a GPU.

    python -m benchmarks.gpu_counts

It counts the forward and the backward pass, at the real sizes. A step's time is estimated as the
longer of two: the host's, to launch the operations, and the GPU's, to run them.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf

import data
import models
import tasks
from benchmarks import fake_gpu, peers
from benchmarks.gpu import JOBS
from benchmarks.probe import Counts
from benchmarks.scripts import print_header, print_row
from vlm_ddp import flags
from vlm_ddp.nets import random_models
from vlm_ddp.nets.speed import fused_lora, gpu
from vlm_ddp.run import Run
from vlm_ddp.synthetic import demo
from vlm_ddp.util import console

# Fitted to our own steps on an H200, which docs/performance.md has.
MS_AN_OPERATION = 0.048
MS_A_TFLOP = 3.0
MS_A_GIGABYTE = 0.33


def count(loss: Callable[[], torch.Tensor]) -> Counts:
    with fake_gpu.running(), Counts("cuda") as counts:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss()
        fake_gpu.backward(value)
    return counts


def without_weights(config: Any) -> Any:
    with torch.device("meta"):
        return hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


def plain(folder: Path) -> Counts:
    processor = hf.AutoProcessor.from_pretrained(folder)
    job = SimpleNamespace(data=folder / "data", lora=True)
    net = peers.with_lora(job, without_weights(hf.AutoConfig.from_pretrained(folder))).train()
    fake_gpu.move(net)
    batch = peers.collate(processor, peers.rows(job, "train"))

    def loss() -> torch.Tensor:
        inputs = {name: tensor.to(fake_gpu.GPU) for name, tensor in batch.items()}
        return net(**inputs, use_cache=False).loss

    return count(loss)


def ours(folder: Path) -> tuple[Counts, Counts]:
    """In the first epoch, and with cached features."""
    words = ["--dataset", str(folder / "data"), "--model", str(folder), "--no-validation"]
    args = flags.parse_train([*words, "--use-lora", "--batch-size", "8"])
    task = tasks.Task(args)
    files, examples, _ = tasks.load_data(task, Run(args))
    model = models.VLM(without_weights(files.config()), torch.bfloat16)
    models.choose_what_trains(model, args)
    model.train().place(torch.device("meta"))
    model.set_level(model.family.highest_level)
    sampler = data.GroupedSampler(examples, 8, 8, num_replicas=1, rank=0, questions_per_image=4)
    (batch,) = task.collator(examples, model, training=True)[next(iter(sampler))]
    gpu.speed_up(model)
    fused_lora.use_in(model)
    fake_gpu.move(model)
    computed: dict[str, Any] = {}

    def loss() -> torch.Tensor:
        moved = batch.to(fake_gpu.GPU)
        if not computed:
            computed["features"] = model.encode_images(moved)
        moved.computed = computed
        return model(moved, task.loss)["loss"]

    return count(loss), count(loss)


def milliseconds(counts: Counts) -> tuple[float, float]:
    """The host's and the GPU's."""
    on_gpu = MS_A_TFLOP * counts.flops / 1e12 + MS_A_GIGABYTE * counts.bytes / 1e9
    return MS_AN_OPERATION * counts.operations.total(), on_gpu


def write_inputs(family: str, folder: Path, tiny: bool) -> None:
    page = (128, 160) if tiny else (896, 1152)
    rows = demo.write(folder / "data", {"train": 2}, sizes=(page,)) / "train.jsonl"
    options = {"large": True} if family == "florence2" else {}
    parts = random_models.BUILDERS[family](rows.read_text().splitlines(), tiny, **options)
    for part in parts:  # the config and the processor
        part.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    console.setup(speaks=False)
    print_header("job", "step", "operations", "GB moved", "TFLOP", "host ms", "GPU ms")
    for name in ("florence", "qwen3-vl"):
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(JOBS[name].family, Path(folder), args.tiny)
            first, later = ours(Path(folder))
            steps = {"ours, first epoch": first, "ours, later": later, "plain": plain(Path(folder))}
        for step, counts in steps.items():
            sizes = (f"{counts.bytes / 1e9:.0f}", f"{counts.flops / 1e12:.1f}")
            times = (f"{time:.0f}" for time in milliseconds(counts))
            print_row(JOBS[name].title, step, counts.operations.total(), *sizes, *times)


if __name__ == "__main__":
    main()
