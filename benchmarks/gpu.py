"""Every CUDA check and the GPU benchmark, with no download. The figures go to one JSON file.

    python -m benchmarks.gpu                    # all parts
    python -m benchmarks.gpu checks florence    # some; results add up in the file
    python -m benchmarks.gpu --tiny             # a rehearsal with tiny models, also on a CPU

A job is LoRA at rank 8 on drawn pages with four questions each, in steps of 8 questions. The models
have their real sizes and random weights. It needs pytest and pytest-xdist, and TRL if it is there.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
import transformers

from benchmarks import inputs, trainers
from benchmarks.inputs import Settings
from benchmarks.jobs import GPU_JOBS, JOBS, Setup
from benchmarks.scripts import ROOT, WORK, emptied, environment, hardware, print_header, print_row

PARTS = {name.removeprefix("gpu-"): JOBS[name] for name in GPU_JOBS}
FIRST, LATER = "ms a step, first epoch", "ms a step, later epochs"
# An epoch has 24 steps. A peer's are all alike, and ours find their images in the cache later on.
OUR_WINDOWS = {FIRST: (5, 23), LATER: (26, 42)}
PEER_WINDOWS = {FIRST: (4, 14)}
PEER_WORKERS = 8
PEERS = ("plain", "trl")


@dataclass
class Trial:
    job: str
    trainer: str
    folder: Path
    process: subprocess.Popen[bytes]

    def wait_until_ready(self) -> None:
        while self.process.poll() is None and not (self.folder / "ready").exists():
            time.sleep(0.2)

    def figures(self) -> dict[str, Any]:
        """Gives it its turn."""
        self.process.communicate(b"\n")
        file = self.folder / "figures.json"
        if not file.exists():
            return {"error": (self.folder / "log").read_text()[-3000:]}
        return dict(json.loads(file.read_text()))


def trainers_for(name: str, setup: Setup, wanted: list[str] | None) -> list[str]:
    able = ["ours", "ours --compile"]
    able += [peer for peer in trainers.peers_for(PARTS[name], setup) if peer in PEERS]
    if setup.checkout:
        able.append("checkout")
    return [trainer for trainer in able if not wanted or trainer in wanted]


def start(name: str, trainer: str, settings: Settings, setup: Setup) -> Trial:
    folder = emptied(setup.work / "runs" / f"{name}-{''.join(trainer.split())}")
    is_peer = trainers.is_peer(trainer)
    plan = {
        "folder": str(folder),
        "windows": PEER_WINDOWS if is_peer else OUR_WINDOWS,
        "warms_up_first": not is_peer,
        "settling_steps": 4,
        "imports": ["peft", "trl.trainer.sft_trainer"] if trainer == "trl" else ["peft"],
        "compiled": "--compile" in trainer,
    }
    (folder / "plan.json").write_text(json.dumps(plan))

    python, *script = trainers.command(trainer, settings, folder, setup)
    command = [python, str(ROOT / "benchmarks" / "probe.py"), str(folder / "plan.json"), *script]
    with (folder / "log").open("w") as log:
        variables = environment(folder / "cache")
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables
        )
    return Trial(name, trainer, folder, process)


def start_checks(args: argparse.Namespace) -> subprocess.Popen[bytes]:
    workers = max(1, (os.cpu_count() or 2) // 2)
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(workers), "tests/test_cuda.py"]
    command.append(f"--junitxml={args.work / 'checks.xml'}")
    with (args.work / "checks.log").open("w") as log:
        variables = os.environ | {"VLM_DDP_TEST_CUDA": "1"}
        return subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, env=variables)


def outcomes(report: Path) -> dict[str, Any]:
    found: dict[str, Any] = {"passed": 0, "skipped": {}, "failed": {}}
    for case in ElementTree.parse(report).iter("testcase"):
        notes = [note for note in case if note.tag in ("skipped", "failure", "error")]
        if not notes:
            found["passed"] += 1
            continue
        kind = "skipped" if notes[0].tag == "skipped" else "failed"
        found[kind][case.get("name")] = notes[0].get("message", "")[-600:]
    return found


def add_ratios(job: dict[str, dict[str, Any]]) -> None:
    """The times as fast as each peer, over the steps of three epochs."""
    for trainer, figures in job.items():
        if trainer in PEERS or LATER not in figures:
            continue
        mean = (figures[FIRST] + 2 * figures[LATER]) / 3
        for peer in PEERS:
            if FIRST in job.get(peer, {}):
                figures[f"ratio to {peer}"] = job[peer][FIRST] / mean


def show(results: dict[str, Any]) -> None:
    columns = [FIRST, LATER, "busy", "peak GB", "operations", "GB moved", "TFLOP"]
    columns += ["ratio to plain", "ratio to trl"]
    print_header("job", "trainer", *columns)
    for name in PARTS:
        for trainer, figures in results.get(name, {}).items():
            cells = [f"{figures[column]:.4g}" if column in figures else "" for column in columns]
            print_row(name, trainer, *(["failed"] if "error" in figures else cells))
    if "checks" in results:
        checks = results["checks"]
        counts = f"{len(checks['failed'])} failed and {len(checks['skipped'])} were skipped"
        print(f"\nOf the CUDA checks, {checks['passed']} passed, {counts}.")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of checks, {', '.join(PARTS)}")
    parser.add_argument("--trainers", nargs="+", help="of ours, 'ours --compile', plain, trl")
    parser.add_argument("--checkout", type=Path, help="another copy of this project, to time too")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--work", type=Path, default=WORK / "gpu")
    parser.add_argument("--output", type=Path, help="default: results.json in --work")
    args = parser.parse_args()
    parts = args.parts or ["checks", *PARTS]
    if set(parts) - {"checks", *PARTS}:
        parser.error(f"the parts are checks, {', '.join(PARTS)}")
    if not torch.cuda.is_available() and not args.tiny:
        parser.error("there is no GPU; --tiny rehearses on the CPU")
    if args.checkout and not (args.checkout / "train_ddp.py").exists():
        parser.error(f"--checkout {args.checkout} has no train_ddp.py")
    args.work = args.work.resolve()
    setup = Setup(
        args.work,
        offline=True,
        tiny=args.tiny,
        precision="bf16" if torch.cuda.is_available() else "fp32",
        checkout=args.checkout.resolve() if args.checkout else None,
        peer_workers=PEER_WORKERS,
    )
    args.work.mkdir(parents=True, exist_ok=True)
    output = args.output or args.work / "results.json"
    results = json.loads(output.read_text()) if output.exists() else {}
    results["hardware"] = hardware()
    results["versions"] = {"torch": torch.__version__, "transformers": transformers.__version__}

    # What takes long needs no quiet machine: the checks, imports, and compiling.
    checks = start_checks(args) if "checks" in parts else None
    trials = []
    for name, job in PARTS.items():
        if name in parts:
            settings = inputs.prepare(name, job, setup)
            for trainer in trainers_for(name, setup, args.trainers):
                trials.append(start(name, trainer, settings, setup))
    if checks:
        checks.wait()
        results["checks"] = outcomes(args.work / "checks.xml")
        output.write_text(json.dumps(results, indent=1))
    for trial in trials:
        trial.wait_until_ready()

    trials.sort(key=lambda trial: trial.trainer in PEERS)  # they need all the memory
    for trial in trials:
        results.setdefault(trial.job, {})[trial.trainer] = trial.figures()
        add_ratios(results[trial.job])
        output.write_text(json.dumps(results, indent=1))
    show(results)
    failed = any("error" in results[trial.job][trial.trainer] for trial in trials)
    return int(failed or bool(checks and checks.returncode))


if __name__ == "__main__":
    sys.exit(main())
