"""Small data, ways to run the scripts, and the plain computation that ours must equal."""

import atexit
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from multiprocessing import connection, forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

if (
    "VLM_DDP_TEST_OWNER" not in os.environ
):  # processes that the tests start share this one's settings
    HOME = tempfile.mkdtemp(prefix="vlm-ddp-tests-")
    os.environ.update(
        VLM_DDP_TEST_OWNER="1", HF_HOME=HOME, HF_HUB_OFFLINE="1"
    )  # read when the libraries are imported
    os.environ["OMP_NUM_THREADS"] = (
        "1"  # tiny models gain nothing from threads, which spin when cores are shared
    )
    atexit.register(shutil.rmtree, HOME, ignore_errors=True)
if not os.environ.get("VLM_DDP_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np
import psutil
import torch
from PIL import Image
from safetensors.torch import load_file

import tasks
import train_ddp
from vlm_ddp import flags
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.nets import cpu, downloads
from vlm_ddp.parallel import launch
from vlm_ddp.run import Run
from vlm_ddp.util import checkpoint_format

ROOT = Path(__file__).resolve().parents[1]
FAMILIES = ["florence2", "smolvlm", "llava", "qwen2_vl"]
MAIN_FAMILIES = FAMILIES[:2]
QUESTIONS = [
    "What is the total?",
    "What is the date?",
    "Who sent it?",
    "Where is it from, and what is it about?",
]
ANSWERS = [
    "9.00",
    "1/2/2018",
    "Amber Works",
    "x",
    "a much longer answer that goes on for a good many tokens",
]
CORPUS = [*QUESTIONS, *ANSWERS, "User: Assistant: USER: ASSISTANT: user assistant <VQA>"] * 2
CPU = torch.device("cpu")


def noise(seed, size=(64, 48)):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
    )


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_documents(folder):
    """13 training questions, so that batches of 4 leave 1; 7 for validation.

    An image's rows are not adjacent.
    """
    (folder / "images").mkdir(parents=True)
    image = 0
    for split, counts in {"train": [4, 3, 1, 2, 3], "validation": [3, 2, 2], "test": [2]}.items():
        rows = []
        for count in counts:
            noise(image, [(64, 48), (30, 90), (100, 100)][image % 3]).save(
                folder / f"images/{image}.png"
            )
            for n in range(count):
                rows.append(
                    {
                        "image": f"images/{image}.png",
                        "question": QUESTIONS[n],
                        "answer": ANSWERS[(image + n) % 5],
                    }
                )
            image += 1
        write_rows(folder / f"{split}.jsonl", sorted(rows, key=lambda row: row["question"]))
    return folder


def argv(model, dataset, output, *more):
    """A short float32 run. Later flags win."""
    words = [
        "--dataset",
        dataset,
        "--output-dir",
        Path(output).parent,
        "--run-name",
        Path(output).name,
    ]
    words += ["--model", model] if model else []
    words += ["--precision", "fp32", "--report-to", "none", "--nproc", 1]
    words += ["--epochs", 2, "--batch-size", 4, "--lr", 1e-3]
    return [str(word) for word in (*words, "--log-steps", 1, "--max-new-tokens", 4, *more)]


def without(words, *flags):
    """Those flags and their values are left out."""
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if not {before, word} & set(flags)
    ]


NO_DROPOUT = ("--dropout", 0, "--lora-dropout", 0)
FORKS = multiprocessing.get_context("forkserver")
WARM = [
    "train_ddp",
    "support",
    "pandas",
    "peft.tuners.lora.bnb",
    "transformers.models.auto.processing_auto",
]
FORKS.set_forkserver_preload(WARM)


def as_torchrun_would(main, words, environment, log):
    os.environ.update(environment)
    os.setpgrp()
    if log:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    launch.leave(main(words))


def start(words, ranks, main=train_ddp.main, log=None):
    """Real processes, forked from one that has done the imports.

    Call this inside `launch.meeting_point`.
    """
    # In Python 3.11 the server ignores our sys.path and skips what it can't import, so that
    # every rank of every test would import it again.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    processes = []
    for rank in range(ranks):
        environment = dict(os.environ, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        processes.append(
            FORKS.Process(target=as_torchrun_would, args=(main, words, environment, log))
        )
        processes[-1].start()
    return processes


def finish(processes, timeout=120):
    """The exit statuses, with None for a process that hung. A busy machine may take any time, so
    hanging means `timeout` seconds without work, or that many seconds of work without an end."""
    worked, last_progress = 0, time.monotonic()
    while any(process.is_alive() for process in processes):
        connection.wait(
            [process.sentinel for process in processes if process.is_alive()], timeout=1
        )
        seconds = [cpu_seconds(process.pid) for process in processes]
        if abs(sum(seconds) - worked) > 1:  # threads that only wait use a little too
            worked, last_progress = sum(seconds), time.monotonic()
        if time.monotonic() - last_progress > timeout or max(seconds) > timeout:
            break
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses


def cpu_seconds(pid):
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.NoSuchProcess:
        return 0
    return times.user + times.system


def run(words, ranks=1, main=train_ddp.main, status=0, log=None):
    if ranks == 1:
        try:
            statuses = [main(words)]
        except SystemExit as end:
            statuses = [end.code]
    else:
        with launch.meeting_point():
            statuses = finish(start(words, ranks, main, log))
    assert statuses == [status] * ranks, statuses


def train(model, dataset, output, *more, ranks=1, status=0):
    run(argv(model, dataset, output, *more), ranks, status=status)
    return Path(output)


def script(name, *words, **options):
    """As a user runs it."""
    command = [
        sys.executable,
        *(["-m", name] if "." in name.removesuffix(".py") else [ROOT / name]),
        *map(str, words),
    ]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT, **options
    )


def cut_back(whole, copy, step):
    """The folder that a kill would leave after later rows were written, but not their
    checkpoints."""
    shutil.copytree(whole, copy)
    for folder, progress in checkpoint_format.listed(copy):
        if progress["step"] > step:
            shutil.rmtree(folder)
    return copy


def after_each_step(monkeypatch, action):
    """Calls `action(step)` in this process, once that step's update is done."""
    train_step = train_ddp.train_step

    def step_and_act(job, *others):
        result = train_step(job, *others)
        action(job.run.step + 1)
        return result

    monkeypatch.setattr(train_ddp, "train_step", step_and_act)


def saved_weights(checkpoint):
    return {
        name: tensor
        for file in downloads.weight_files(checkpoint)
        for name, tensor in load_file(file).items()
    }


def assert_same_weights(a, b, tolerance=0.0):
    first, second = saved_weights(a), saved_weights(b)
    assert first
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def metrics(run):
    return [
        {k: v for k, v in row.items() if k != "samples_per_second"}
        for row in read_rows(run / "metrics.jsonl")
    ]


def assert_same_metrics(a, b, tolerance=1e-5):
    first, second = metrics(a), metrics(b)
    assert [sorted(row) for row in first] == [sorted(row) for row in second]
    # A key bias's gradient is zero in theory, so rounding decides whether it is counted.
    zeros = [[float(row.pop("zero_grads", 0)) for row in rows] for rows in (first, second)]
    torch.testing.assert_close(*zeros, atol=32, rtol=0)
    torch.testing.assert_close(first, second, atol=tolerance, rtol=tolerance)


class Parts:
    """The model and the collator as a run builds them, for looking at single batches."""

    def __init__(self, model, dataset, *more, dtype=torch.float32, generate=False):
        words = argv(model, dataset, "unused", "--no-validation", *NO_DROPOUT, *more)
        self.args = args = flags.parse_train(words, task=tasks.find(flags.task_named(words)))
        self.task = tasks.find(args.task)(args)
        files, self.examples, _ = tasks.load_data(self.task, Run(args))
        self.encoder = getattr(self.task, "encoder", None)
        self.ranks = SimpleNamespace(dtype=dtype, device=CPU, sharded=False)
        torch.manual_seed(0)
        self.model = self.task.load_model(files, self.ranks, training=True).place(CPU)
        cpu.speed_up(self.model, args.attention)
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                if "lora_B" in name:  # zero at first, which would hide the gradients of lora_A
                    parameter.normal_(std=0.05)
        self.collator = self.task.collator(self.examples, self.model, not generate, True, generate)
        self.collator.batch_size = 100

    def batches(self, indices=None):
        if indices is None:
            indices = np.argsort(self.examples.groups, kind="stable").tolist()
        return self.collator[0, list(indices)]

    def loss(self, batch):
        return self.model(batch, self.task.loss)["loss"]

    def loss_and_gradients(self):
        self.model.zero_grad()
        batches = self.batches()
        loss = sum(map(self.loss, batches)) / sum(batch.count for batch in batches)
        loss.backward()
        return loss.detach(), gradients(self.model.net)


def gradients(net):
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in net.named_parameters()
        if parameter.requires_grad
    }


def plain_inputs(processor, example, answered=True, frames=8):
    """One example through the processor alone, with labels on each answer and its end token."""
    clips = [media.sample(frames) for media in example.images if isinstance(media, Clip)]
    images, tokenizer = [picture.open() for picture in example.images] or None, processor.tokenizer
    if not processor.chat_template:
        inputs = processor(text="<VQA>" + example.question, images=images, return_tensors="pt")
        return dict(inputs) | (
            {"labels": tokenizer(example.answers[0], return_tensors="pt").input_ids}
            if answered
            else {}
        )

    def encode(text):
        if clips:
            notes = [
                {
                    "total_num_frames": 99,
                    "fps": 1,
                    "frames_indices": c.seconds,
                    "duration": c.duration,
                }
                for c in clips
            ]
            videos = {
                "videos": [clip.images for clip in clips],
                "video_metadata": notes,
                "do_sample_frames": False,
            }
            return processor(text=[text], **videos, return_tensors="pt")
        return processor(
            text=[text],
            images=images and images[: text.count(processor.image_token)],
            return_tensors="pt",
        )

    def message(role, text):
        parts = [
            [{"type": "video" if clips else "image"}] * bool(n)
            + [{"type": "text", "text": t}] * bool(t)
            for n, t in enumerate(text.split(IMAGE))
        ]
        return {"role": role, "content": [part for pair in parts for part in pair]}

    messages, spans = [message("system", example.system)] if example.system else [], []
    for question, answer in example.turns:
        messages.append(message("user", question))
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        messages.append(message("assistant", answer))
        whole = processor.apply_chat_template(messages).rstrip()
        whole += "" if whole.endswith(tokenizer.eos_token) else tokenizer.eos_token
        spans.append((encode(prompt).input_ids.shape[1], encode(whole).input_ids.shape[1]))
    if not answered:
        return dict(encode(prompt))
    inputs = dict(encode(whole))
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    for turn, (start, end) in enumerate(spans):
        if turn not in example.untrained:
            inputs["labels"][0, start:end] = inputs["input_ids"][0, start:end]
    return inputs


def plain_loss_and_gradients(parts):
    """The same weights in the library's own forward pass with its own attention, one example at
    a time."""
    net, total, count = parts.model.net, 0, 0
    ours = net.config._attn_implementation
    net.set_attn_implementation("sdpa")
    net.zero_grad()
    for number in range(len(parts.examples)):
        inputs = plain_inputs(parts.encoder.processor, parts.examples.example(number))
        tokens = int((inputs["labels"] != -100).sum())
        total, count = total + net(**inputs).loss * tokens, count + tokens
    (total / count).backward()
    net.set_attn_implementation(ours)
    return (total / count).detach(), gradients(net)


def assert_equals_plain(parts):
    ours, plain = parts.loss_and_gradients(), plain_loss_and_gradients(parts)
    assert sum(gradient.abs().sum() for gradient in plain[1].values()) > 0
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)
