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
from contextlib import contextmanager
from itertools import pairwise
from multiprocessing import connection
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

# Processes that the tests start share this one's settings. Libraries read them when imported.
if "VLM_DDP_TEST_OWNER" not in os.environ:
    HOME = tempfile.mkdtemp(prefix="vlm-ddp-tests-")
    os.environ.update(VLM_DDP_TEST_OWNER="1", HF_HOME=HOME, HF_HUB_OFFLINE="1")
    os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)  # one of over 24 days overflows in httpcore2
    os.environ["OMP_NUM_THREADS"] = "1"  # threads gain nothing here, and spin on shared cores
    atexit.register(shutil.rmtree, HOME, ignore_errors=True)
if not os.environ.get("VLM_DDP_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

from vlm_ddp.util import remote_code

remote_code.block_hub_kernels()  # as every command does

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

import evaluate
import tasks
import train_ddp
from vlm_ddp import flags
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.inputs.packing import common_length
from vlm_ddp.nets import detaching, random_models, speed
from vlm_ddp.nets.check.gradients import Comparison, set_up
from vlm_ddp.nets.loading import downloads, placement
from vlm_ddp.nets.sharing import attention
from vlm_ddp.parallel import launch
from vlm_ddp.run import Run
from vlm_ddp.util import checkpoint_format, lazy

lazy.import_all()  # so that the forked ranks have them

ROOT = Path(__file__).resolve().parents[1]
FAMILIES = ["florence2", "smolvlm", "llava", "qwen2_vl"]
MAIN_FAMILIES = FAMILIES[:2]
ALL_FAMILIES = [name for name in random_models.BUILDERS if name != "smolvlm2"]
CHAT_FAMILIES = [name for name in ALL_FAMILIES if name not in ("florence2", "paligemma")]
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


def write_chats(docs, folder):
    """A system prompt, several turns, images in every place, and text alone."""

    def chat(*texts, images=(), system=None):
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
        ]
        return {
            "messages": messages,
            "images": [str(docs / f"images/{n}.png") for n in images],
            "system": system,
        }

    rows = [
        chat(
            "<image>Who sent it?",
            "Amber Works",
            "And when?",
            "1/2/2018",
            images=[0],
            system="Be brief.",
        ),
        chat("<image>Who sent it?", "Birch", images=[0]),
        chat("Is<image>like<image>at all?", "no", images=[0, 1]),
        chat("<image>First?", "x", "<image>Second?", "y", images=[2, 1]),
        chat("<image><image>Which is older?", "the first", images=[0, 1]),
        chat("What is two and two?", "4"),
    ]
    return write_rows(folder / "chats.jsonl", rows)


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
    try:
        while alive := [process for process in processes if process.is_alive()]:
            connection.wait([process.sentinel for process in alive], timeout=1)
            seconds = [cpu_seconds(process.pid) for process in processes]
            if abs(sum(seconds) - worked) > 5:  # threads that only wait use a little too
                worked, last_progress = sum(seconds), time.monotonic()
            if time.monotonic() - last_progress > timeout or max(seconds) > timeout:
                break
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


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


def score(model, output, *more):
    """The lines of `evaluate.py`'s predictions."""
    words = ["--model", model, "--output", output, "--precision", "fp32", "--nproc", 1, *more]
    run(list(map(str, words)), main=evaluate.main)
    return read_rows(output / "predictions.jsonl")


def load_data(model, dataset, *more):
    """(the task, the model's files, the training set), as a new run has them."""
    words = argv(model, dataset, "unused", *more)
    args = flags.parse_train(words, task=tasks.find(flags.task_named(words)))
    task = tasks.find(args.task)(args)
    files, examples, _ = tasks.load_data(task, Run(args))
    return task, files, examples


def trained_examples(model, dataset, *more):
    _, _, examples = load_data(model, dataset, *more)
    return list(map(examples.example, range(len(examples))))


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
    """The folder that a kill would leave with later rows, but not their checkpoints."""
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

    def __init__(self, model, dataset, *more, dtype=torch.float32, generate=False, speed_up=True):
        loaded = load_data(model, dataset, "--no-validation", *NO_DROPOUT, *more)
        self.task, files, self.examples = loaded
        self.args = args = self.task.args
        self.encoder = getattr(self.task, "encoder", None)
        self.ranks = SimpleNamespace(dtype=dtype, device=CPU, sharded=False)
        torch.manual_seed(0)
        self.model = self.task.load_model(files, self.ranks, training=True)
        placement.place(self.model, CPU)
        if args.prefix != "trained":
            from_base = args.use_lora and files.base is None
            detaching.detach_prefix(self.model, args.prefix, self.encoder, from_base, False)
        if self.task.has_prompts:
            level = self.model.family.highest_level if args.sharing == "auto" else args.sharing
            self.model.set_level(level)
        if speed_up:
            speed.speed_up(self.model, args.attention)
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


ENDS_OF_TURN = ("<|im_end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>")


def plain_inputs(processor, example, answered=True, frames=8):
    """One example through the processor alone, with labels on each answer and its end token."""
    tokenizer = processor.tokenizer
    if not processor.chat_template:
        images = [picture.open() for picture in example.images] or None
        if "PaliGemma" in type(processor).__name__:
            text = "<image>" * len(images) + example.question
            suffix = example.answers[0] if answered else None
            inputs = processor(text=[text], images=[images], suffix=suffix, return_tensors="pt")
            return {k: v for k, v in inputs.items() if answered or k != "labels"}
        inputs = processor(text="<VQA>" + example.question, images=images, return_tensors="pt")
        if answered:
            inputs["labels"] = tokenizer(example.answers[0], return_tensors="pt").input_ids
        return dict(inputs)

    def encode(text, media):
        images = [picture.open() for picture in media if not isinstance(picture, Clip)]
        clips = [clip.sample(frames) for clip in media if isinstance(clip, Clip)]
        options = {"images": [images]} if images else {}
        if clips:
            options["videos"] = [clip.images for clip in clips]
            options["video_metadata"] = [video_notes(clip) for clip in clips]
            options["do_sample_frames"] = False
        if tokenizer.bos_token and text.startswith(tokenizer.bos_token):
            options["add_special_tokens"] = False  # as `apply_chat_template` does
        return dict(processor(text=[text], **options, return_tensors="pt"))

    def render(messages, **options):
        if "enable_thinking" in processor.chat_template:
            options["enable_thinking"] = False
        return processor.apply_chat_template(messages, **options)

    messages, prompts, seen = [], [], []

    def say(role, text):
        content = []
        for number, words in enumerate(text.split(IMAGE)):
            if number:
                seen.append(example.images[len(seen)])
                content.append({"type": "video" if isinstance(seen[-1], Clip) else "image"})
            if words:
                content.append({"type": "text", "text": words})
        messages.append({"role": role, "content": content})

    if example.system:
        say("system", example.system)
    for question, answer in example.turns:
        say("user", question)
        prompts.append((render(messages, add_generation_prompt=True), list(seen)))
        say("assistant", answer)
    if not answered:
        return encode(*prompts[-1])

    whole, spans = render(messages), []
    image_token = tokenizer.convert_tokens_to_ids(str(processor.image_token))
    for turn, (prompt, media) in enumerate(prompts):
        answer = example.turns[turn][1]
        start = whole.index(answer, common_length(*(np.array(list(t)) for t in (prompt, whole))))
        end = start + len(answer)
        ends = [word for word in ENDS_OF_TURN if whole.startswith(word, end)]
        end_token = "<|user|>" if "[gMASK]" in whole else (*ends, tokenizer.eos_token)[0]
        if not whole.startswith(end_token, end):
            whole = whole[:end] + end_token + whole[end:]
        end += len(end_token)
        before = prompt if whole.startswith(prompt) else whole[:start].rstrip(" ")
        ids = [encode(text, media)["input_ids"][0].numpy() for text in (before, whole[:end])]
        if turn not in example.untrained:
            is_text = ids[1] != image_token  # an image's length may depend on later images
            spans.append((is_text[: common_length(*ids)].sum(), is_text.sum()))
    inputs = encode(whole[:end], example.images)
    text_places = (inputs["input_ids"][0] != image_token).nonzero()[:, 0]
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    for start, end in spans:
        places = text_places[start:end]
        inputs["labels"][0, places] = inputs["input_ids"][0, places]
    return inputs


def video_notes(clip):
    ticks = [round(1000 * second) for second in clip.seconds]
    count = {"total_num_frames": len(ticks), "duration": clip.duration}
    return count | {"fps": 1000, "frames_indices": ticks}


@contextmanager
def plain_net(model):
    """The same weights, with the library's own attention and layers."""
    level = model.level
    were_on = [speed_up.name for speed_up in model.speed_ups if speed_up.is_on]
    set_up(model, "none")
    yield model.net
    set_up(model, level, were_on)


def plain_loss_and_gradients(parts):
    """The library's own forward pass and loss, one example at a time."""
    total, count = 0, 0
    with plain_net(parts.model) as net:
        net.zero_grad()
        for number in range(len(parts.examples)):
            inputs = plain_inputs(parts.encoder.processor, parts.examples.example(number))
            tokens = int((inputs["labels"] != -100).sum())
            total, count = total + net(**inputs, use_cache=False).loss * tokens, count + tokens
        (total / count).backward()
    return (total / count).detach(), gradients(net)


def assert_equals_plain(parts):
    ours, plain = parts.loss_and_gradients(), plain_loss_and_gradients(parts)
    assert sum(gradient.abs().sum() for gradient in plain[1].values()) > 0
    # Tiny Gemma 4 magnifies rounding: a change in its weights' last bit moves a gradient by 6e-4.
    atol = 1e-4 if parts.model.net.config.model_type == "gemma4" else 1e-5
    torch.testing.assert_close(ours, plain, atol=atol, rtol=1e-4)


def flash_attention(query, key, value, query_starts, key_starts, *_, scale):
    """What the GPU's operation computes: in each run, the queries are the last tokens."""
    outputs = []
    for queries, keys in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        q, k, v = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        by_head = [part.transpose(0, 1) for part in (q, k, v)]
        output = F.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return (torch.cat(outputs),)


def as_on_a_gpu(monkeypatch):
    """Packed rows attend in runs. Returns the stand-in for the operation, to count its calls."""
    flash = mock.Mock(wraps=flash_attention)
    monkeypatch.setattr(attention, "flash_suits", lambda *_: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    return flash


def fail_all_but_single_examples(monkeypatch):
    """As in a model whose results change with padding."""

    def compare(comparison, way):
        return ("", "exact") if way.one_at_a_time else ("padding changes it", "")

    monkeypatch.setattr(Comparison, "compare", compare)


def after_the_check(monkeypatch, action):
    check_model = tasks.check_model

    def check_and_act(*arguments):
        verdict = check_model(*arguments)
        action()
        return verdict

    monkeypatch.setattr(tasks, "check_model", check_and_act)
