"""Who can do a job, and the command that makes each do it.

A trainer is "ours", "checkout" (another copy of this project), or a peer. Flags may follow the
first two, as in "ours --compile", and an attention kernel a peer, as in "plain:eager".
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.inputs import Settings
from benchmarks.jobs import Job, Setup
from benchmarks.scripts import ROOT

PEERS = ("plain", "trainer", "trl", "swift", "generate")
PACKAGES = {"trl": ["trl", "peft"], "swift": ["ms-swift"]}  # the other peers need only what we need
PEER_SCRIPT = ROOT / "benchmarks" / "peers.py"


def is_peer(trainer: str) -> bool:
    return trainer.partition(":")[0] in PEERS


def is_installed(peer: str) -> bool:
    return peer not in PACKAGES or importlib.util.find_spec(peer) is not None


def peers_for(job: Job, setup: Setup) -> list[str]:
    if job.kind == "evaluate":
        able = ["generate"]
    elif job.kind == "recipe":
        able = ["trainer"]
    elif job.kind in ("dpo", "grpo"):
        able = ["trl"]
    else:
        able = ["plain", "trainer"]
        if job.family != "florence2":  # TRL trains no encoder-decoder
            able.append("trl")
        if job.family == "smolvlm" and not setup.offline:  # peers.py has a template for it alone
            able.append("swift")
    return [peer for peer in able if is_installed(peer) or not setup.offline]


def python_for(peer: str, environments: Path) -> str:
    """A peer that is not installed here gets an environment of its own, with our torch."""
    if is_installed(peer):
        return sys.executable
    python = environments / peer / "bin" / "python"
    done = environments / peer / "installed"
    if not done.exists():
        subprocess.run([sys.executable, "-m", "venv", environments / peer], check=True)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        packages = [same_torch, "torchvision", *PACKAGES[peer]]
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        done.touch()
    return str(python)


def command(trainer: str, settings: Settings, output: Path, setup: Setup) -> list[str]:
    """An interpreter, a script and its arguments. The trainer writes into `output`."""
    if is_peer(trainer):
        return peer_command(trainer, settings, output, setup)
    name, *own_flags = trainer.split()
    root = setup.checkout if name == "checkout" else ROOT
    assert root is not None
    if settings["kind"] == "evaluate":
        words = [root / "evaluate.py", *evaluation_flags(settings), "--output", output]
    else:
        words = [root / "train_ddp.py", *training_flags(settings), "--output-dir", output]
        words += ["--run-name", "run", "--report-to", "none", "--benchmark"]
    return [sys.executable, *map(str, words), *own_flags]


def evaluation_flags(settings: Settings) -> list[Any]:
    words = ["--model", settings["model"], "--dataset", settings["data"]]
    words += ["--precision", settings["precision"]]
    return [*words, "--max-new-tokens", settings["max_new_tokens"]]


def training_flags(settings: Settings) -> list[Any]:
    kind = settings["kind"]
    if kind == "recipe":
        return list(settings["words"])
    words = []
    for name in ("model", "epochs", "lr", "seed", "precision"):
        words += [f"--{name}", settings[name]]
    if settings["lora"]:
        words.append("--use-lora")
    if settings["checkpointing"]:
        words.append("--activation-checkpointing")

    if kind == "sft":
        words += ["--dataset", settings["data"], "--val-metrics", "loss"]
        # Memory limits a micro-batch by its images, and our four questions have only one.
        words += ["--batch-size", max(settings["batch"], 4), "--global-batch-size", 8]
    else:
        words += ["--task", kind, "--dataset", Path(settings["data"], "train.jsonl")]
        words += ["--batch-size", settings["batch"], "--no-validation"]
    if kind == "grpo":
        words += ["--reward", f"{PEER_SCRIPT}:checksum"]
        words += ["--max-new-tokens", settings["max_new_tokens"]]
    return words


def peer_command(trainer: str, settings: Settings, output: Path, setup: Setup) -> list[str]:
    peer, _, attention = trainer.partition(":")
    spare_cores = max(0, (os.cpu_count() or 2) - 2)
    own_settings = {
        "output": str(output),
        "attention": attention or "sdpa",
        "workers": min(setup.peer_workers, spare_cores),
    }
    file = output / "job.json"
    file.write_text(json.dumps(settings | own_settings))
    if settings["kind"] == "recipe":
        return [sys.executable, str(ROOT / "benchmarks" / "recipe_peer.py"), str(file)]
    return [python_for(peer, setup.environments), str(PEER_SCRIPT), peer, str(file)]
