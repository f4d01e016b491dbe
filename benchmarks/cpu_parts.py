"""What each part of vlm_ddp/nets/speed/cpu.py gains: all parts on, against that one part off.

    python -m benchmarks.cpu_parts

The models have their real sizes, random weights and LoRA. A step is the forward and backward pass
of one fixed micro-batch, whose images are encoded beforehand. The tower is timed on one image.
Each side lives in a process of its own, and the sides take turns.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn

import tasks
from benchmarks.compare import hardware
from benchmarks.scripts import print_header, print_row
from vlm_ddp import flags
from vlm_ddp.nets import random_models
from vlm_ddp.nets.sharing import attention
from vlm_ddp.nets.speed import cpu
from vlm_ddp.parallel import Ranks, machine
from vlm_ddp.run import Run
from vlm_ddp.synthetic import demo
from vlm_ddp.util import console

TITLES = {"smolvlm": "SmolVLM-256M", "florence2": "Florence-2-base"}
QUESTIONS = {"smolvlm": 8, "florence2": 2}  # in the micro-batch; an image has four
ALL_ON = "all on"

# A part is turned off by replacing its name in cpu.py with this, before `speed_up` runs.
PLAIN: dict[str, Any] = {
    "Dropout": nn.Dropout,  # in LoRA layers that are not fused
    "use_in_bart": lambda layer: None,  # the fast dropout in BART layers
    "attention_by_products": attention.sdpa,
}
IN_TOWER = ("attention_by_products",)  # a frozen tower has no dropout

works: dict[str, Callable[[], object]] = {}  # what this process can time; `set_up` fills it


def set_up(words: list[str], part_off: str) -> None:
    """Build the model as train_ddp.py does, but for one part, and run each work once."""
    console.setup(speaks=False)
    if part_off != ALL_ON:
        assert hasattr(cpu, part_off), f"cpu.py has no {part_off}"
        setattr(cpu, part_off, PLAIN[part_off])
    args = flags.parse_train(words)
    task = tasks.Task(args)
    files, examples, _ = tasks.load_data(task, Run(args))
    ranks = Ranks(0, 1, args.precision)
    torch.manual_seed(0)
    model = task.load_model(files, ranks, training=True).place(ranks.device)
    model.set_level(model.family.highest_level)
    task.speed_up(model, ranks, cache=False)

    by_image = examples.groups.argsort(kind="stable").tolist()
    collator = task.collator(examples, model, training=True)
    (batch,) = collator[0, by_image[: args.batch_size]]
    with torch.no_grad(), ranks.autocast():
        model.encode_images(batch)  # the batch keeps the features

    def step() -> None:
        model.zero_grad()
        with ranks.autocast():
            loss = model(batch, task.loss)["loss"]
        loss.backward()

    def tower() -> None:
        with ranks.autocast():
            model.run_frozen_parts(batch.images[:1])

    step()
    works.update(step=step, tower=tower)


def seconds(work: str) -> float:
    start = time.perf_counter()
    works[work]()
    return time.perf_counter() - start


def take_turns(sides: dict[str, ProcessPoolExecutor], work: str, rounds: int) -> dict[str, float]:
    """Each side's median. Only one side runs at a time."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    order = list(sides)
    for _ in range(rounds):
        for name in order:
            times[name].append(sides[name].submit(seconds, work).result())
        order.reverse()  # so that a drift in the machine's speed favours no side
    return {name: median(values) for name, values in times.items()}


def measure(family: str, words: list[str], dtype: torch.dtype, rounds: int) -> None:
    parts = ["Dropout"]
    if family == "florence2":
        parts.append("use_in_bart")
    if dtype == torch.bfloat16:
        parts.append("attention_by_products")

    context = multiprocessing.get_context("forkserver")
    with ExitStack() as stack:
        sides = {}
        for name in [ALL_ON, *parts]:
            sides[name] = stack.enter_context(ProcessPoolExecutor(1, context))
            sides[name].submit(set_up, words, name).result()
        tower_sides = {name: sides[name] for name in sides if name in (ALL_ON, *IN_TOWER)}

        for work, taking_part in (("step", sides), ("tower", tower_sides)):
            medians = take_turns(taking_part, work, rounds)
            on = medians.pop(ALL_ON)
            for part, off in medians.items():
                figures = [f"{on:.3f}", f"{off:.3f}", f"{off / on:.2f}x"]
                print_row(TITLES[family], work, f"`{part}`", *figures)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, help="timings of each side")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to see that this runs")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    console.setup()
    multiprocessing.set_forkserver_preload(["tasks"])  # import once for all sides
    dtype = machine.compute_dtype("auto", torch.device("cpu"))

    print(f"On {hardware()}, in {dtype}, medians of {args.rounds}:\n")
    print_header("model", "work", "part", "all on, s", "part off, s", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        dataset = demo.write(Path(folder, "data"), {"train": 2})
        corpus = (dataset / "train.jsonl").read_text().splitlines()
        for family, questions in QUESTIONS.items():
            model = random_models.write(family, Path(folder, family), corpus, tiny=args.tiny)
            words = ["--dataset", str(dataset), "--model", str(model), "--use-lora"]
            words += ["--batch-size", str(questions), "--no-validation"]
            if family == "smolvlm" and not args.tiny:
                words += ["--image-size", "512"]
            measure(family, words, dtype, args.rounds)


if __name__ == "__main__":
    main()
