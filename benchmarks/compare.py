"""Time vlm-ddp beside other trainers, as whole processes, taking turns. jobs.py has the jobs.

    python -m benchmarks.compare --data RECEIPTS      # pretrained SmolVLM; installs missing peers
    python -m benchmarks.compare --offline --scale 8  # for a GPU: random weights, drawn pages
    python -m benchmarks.compare --data RECEIPTS --checkout ../old --no-peers --seeds 0 1 2
    python -m benchmarks.compare --tiny --jobs lora-1 grpo    # a rehearsal

RECEIPTS is a folder with train.jsonl and validation.jsonl, and four questions for each image.
"""

import argparse
import json
import math
import multiprocessing
import shutil
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import inputs, trainers
from benchmarks.inputs import Settings
from benchmarks.jobs import GPU_JOBS, JOBS, Job, Setup
from benchmarks.scripts import (
    WORK,
    Timed,
    emptied,
    hardware,
    in_turns,
    print_header,
    print_row,
    read_lines,
    timed,
)

type Result = dict[str, Any]  # a line of results.jsonl

FIGURES = {
    "seconds": "seconds",
    "cpu_seconds": "CPU seconds",
    "loop_seconds": "seconds in the loop",
    "peak_gb": "peak GB",
}


def prepared(trainer: str, job: Job, settings: Settings, output: Path, setup: Setup) -> Timed:
    """One trainer's run, with no features in its cache."""
    cache = output / "cache"
    if job.kind == "recipe" and not trainers.is_peer(trainer):
        cache = Path(settings["cache"])
        if trainer == "checkout":  # off the clock it too draws its data, and makes its model
            one_step = trainers.command("checkout --max-steps 1", settings, emptied(output), setup)
            cache = cache.with_name("cache-of-checkout")
            timed(one_step, output / "log", cache)
        shutil.rmtree(cache / "features", ignore_errors=True)
    return Timed(trainers.command(trainer, settings, emptied(output), setup), output / "log", cache)


def figures_of(run: Timed, job: Job, was_paused: bool) -> dict[str, float]:
    output, figures = run.log_file.parent, run.figures
    for file in output.rglob("benchmark.json"):
        reported = json.loads(file.read_text())
        if reported.get("peak_memory_gb"):  # on a GPU, its memory is what counts
            figures["peak_gb"] = round(reported["peak_memory_gb"], 2)
        if "seconds" in reported and not was_paused:  # its own clock runs on in a pause
            figures["loop_seconds"] = round(reported["seconds"], 1)

    shutil.rmtree(output / "cache", ignore_errors=True)
    if not job.lora:  # gigabytes that nobody reads
        for file in [*output.rglob("*.safetensors"), *output.rglob("*.pt")]:
            file.unlink()
    return figures


def agreement(job: Job, ours: Path, theirs: Path) -> str:
    """A sign that two trainers did the same work, where both leave one."""
    if job.kind == "evaluate":
        files = [ours / "predictions.jsonl", theirs / "predictions.jsonl"]
        pairs = list(zip(*map(read_lines, files), strict=True))
        same = sum(one["prediction"] == other["prediction"] for one, other in pairs)
        return f"{same} of {len(pairs)} answers are ours"
    their_file = theirs / "run" / "final_metrics.json"
    if not their_file.exists():
        return ""
    our_metrics = json.loads((ours / "run" / "final_metrics.json").read_text())
    losses = []
    for name, loss in json.loads(their_file.read_text()).items():
        if name.endswith("_val_loss") and name in our_metrics:
            losses.append(f"{name} is {loss:.3f}, and ours {our_metrics[name]:.3f}")
    return "; ".join(losses)


def trainers_for(job: Job, setup: Setup, args: argparse.Namespace) -> list[str]:
    names = ["ours"]
    if setup.checkout:
        names.append("checkout")
    if job.kind != "evaluate":
        names += [f"ours {variant.strip()}" for variant in args.variants]
    if not args.no_peers:
        able = trainers.peers_for(job, setup)
        names += [peer for peer in args.peers or able if peer.partition(":")[0] in able]
    return names


def one_round(name: str, seed: int, setup: Setup, args: argparse.Namespace) -> None:
    job = JOBS[name]
    if args.epochs:
        job = replace(job, epochs=args.epochs)
    # In a process of its own: Linux counts our peak memory as that of each trainer that we start.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        settings = process.submit(inputs.prepare, name, job, setup, seed).result()
    runs = setup.work / "runs" / name / f"seed-{seed}"
    outputs = {}
    for trainer in trainers_for(job, setup, args):
        outputs[trainer] = runs / "".join(trainer.split()).replace("/", "_")
    groups = [list(outputs)] if args.turn_seconds else [[trainer] for trainer in outputs]

    for group in groups:  # of trainers that are in memory at once
        timers = {one: prepared(one, job, settings, outputs[one], setup) for one in group}
        in_turns(list(timers.values()), args.turn_seconds or math.inf)
        for trainer, timer in timers.items():
            figures = figures_of(timer, job, was_paused=bool(args.turn_seconds))
            result = {"job": name, "trainer": trainer, "seed": seed}
            result |= {"output": str(outputs[trainer]), "conditions": conditions(args)}
            with (setup.work / "results.jsonl").open("a") as file:
                print(json.dumps(result | figures), file=file)

            line = f"{name}, {trainer}, seed {seed}: "
            line += f"{figures['seconds']} s, {figures['peak_gb']} GB"
            note = "" if trainer == "ours" else agreement(job, runs / "ours", outputs[trainer])
            print(f"{line}; {note}" if note else line, flush=True)


def conditions(args: argparse.Namespace) -> str:
    """Results are comparable if these are the same."""
    names = ["data", "offline", "tiny", "scale", "epochs", "precision"]
    names += ["activation_checkpointing", "turn_seconds"]
    return ", ".join([hardware(), *(f"{name}={getattr(args, name)}" for name in names)])


def medians(results: list[Result]) -> dict[str, dict[str, float]]:
    """Of one job, by trainer. Of the runs with one seed, the newest counts."""
    newest: dict[str, dict[int, Result]] = defaultdict(dict)
    for result in results:
        newest[result["trainer"]][result["seed"]] = result
    found = {}
    for trainer, by_seed in newest.items():
        runs = list(by_seed.values())
        names = [name for name in FIGURES if all(name in one for one in runs)]
        found[trainer] = {name: median(one[name] for one in runs) for name in names}
        found[trainer]["runs"] = len(runs)
    return found


def show(results: list[Result]) -> None:
    print_header("job", "trainer", "runs", *FIGURES.values(), "its seconds over ours")
    for name in JOBS:
        by_trainer = medians([result for result in results if result["job"] == name])
        for trainer, figures in by_trainer.items():
            cells = [f"{figures[key]:.1f}" if key in figures else "" for key in FIGURES]
            ratio = figures["seconds"] / by_trainer["ours"]["seconds"]
            print_row(name, trainer, figures["runs"], *cells, f"{ratio:.2f}x")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=[name for name in JOBS if name not in GPU_JOBS])
    add("--data", type=absolute, help="default: drawn pages")
    add("--offline", action="store_true", help="random weights, and only the installed peers")
    add("--tiny", action="store_true", help="the same with tiny models and pages")
    add("--checkout", type=absolute, help="another copy of this project, to time too")
    add("--variants", nargs="+", default=[], help="more runs of ours, as in ' --no-feature-cache'")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument(
        "--peers", nargs="+", help=f"of {', '.join(trainers.PEERS)}; NAME:eager picks that kernel"
    )
    peers.add_argument("--no-peers", action="store_true")
    add("--seeds", nargs="+", type=int, default=[0], help="one round of turns for each")
    add("--turn-seconds", type=float, help="short turns even out noise; all are in memory at once")
    add("--scale", type=int, default=1, help="multiplies the number of images, but not a recipe's")
    add("--epochs", type=int, help="default: each job's")
    add("--precision", choices=("bf16", "fp32"), default="bf16")
    add("--activation-checkpointing", action="store_true", help="in all trainers; not in recipes")
    add("--work", type=absolute, default=WORK, help="results add up here")
    add("--environments", type=absolute, default=WORK / "environments", help="of the peers")
    args = parser.parse_args(argv)

    args.offline = args.offline or args.tiny
    if args.checkout and not (args.checkout / "train_ddp.py").exists():
        parser.error(f"--checkout {args.checkout} has no train_ddp.py")
    for peer in args.peers or []:
        if not trainers.is_peer(peer):
            parser.error(f"there is no peer {peer}, only {', '.join(trainers.PEERS)}")
    return args


def absolute(path: str) -> Path:
    return Path(path).resolve()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    setup = Setup(
        args.work,
        args.data,
        offline=args.offline,
        tiny=args.tiny,
        scale=args.scale,
        precision=args.precision,
        checkpointing=args.activation_checkpointing,
        checkout=args.checkout,
        environments=args.environments,
    )
    setup.work.mkdir(parents=True, exist_ok=True)
    results_file = setup.work / "results.jsonl"
    results_file.touch()
    for name in args.jobs:
        if setup.offline and JOBS[name].needs_download:
            print(f"{name} is left out: it needs a download.")
            continue
        print(f"{JOBS[name].title}:", flush=True)
        for seed in args.seeds:
            one_round(name, seed, setup, args)

    these = conditions(args)
    print(f"\nMedians on {hardware()}, in {setup.precision}:\n")
    show([result for result in read_lines(results_file) if result.get("conditions") == these])


if __name__ == "__main__":
    main()
