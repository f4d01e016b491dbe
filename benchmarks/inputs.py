"""Write a job's data and model, off every clock, and say what all its trainers are told."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf
from huggingface_hub import snapshot_download
from PIL import Image

import tasks
from benchmarks import real_sizes
from benchmarks.jobs import Job, Setup, Sizes
from benchmarks.scripts import read_lines
from vlm_ddp import flags
from vlm_ddp.dataset import mixture
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.nets import random_models
from vlm_ddp.run import Run
from vlm_ddp.synthetic import demo, shapes

type Settings = dict[str, Any]  # the peers read them from a JSON file

WORDINGS = ("{}", "Look at the page. {}", "{} Copy it exactly.", "Answer briefly: {}")
DRAWN_SIZES = ((768, 1024), (512, 1024))
TINY_SIZES = ((128, 160),)
PREFERENCE_LR = 1e-5


def prepare(name: str, job: Job, setup: Setup, seed: int = 0) -> Settings:
    hf.logging.disable_progress_bar()
    if job.kind == "recipe":
        return describe_recipe(name, job, setup, seed)
    data = setup.work / "data" / name
    source = write_data(job, setup, data)

    lr = flags.LORA_LR if job.lora else flags.FULL_LR
    if job.kind in ("dpo", "grpo"):
        lr = PREFERENCE_LR
    return {
        "kind": job.kind,
        "model": str(model_folder(job, source, setup)),
        "data": str(data),
        "lr": lr,
        "seed": seed,
        "lora": job.lora,
        "epochs": job.epochs,
        "batch": job.batch,
        "precision": setup.precision,
        "checkpointing": setup.checkpointing,
        "max_new_tokens": 32 if job.kind == "grpo" else 128,
    }


# The data.


def drawn_pages(sizes: Sizes, setup: Setup) -> Path:
    """As many as the largest job needs."""
    size_names = "-".join(f"{width}x{height}" for width, height in sizes)
    folder = setup.work / "drawn" / f"{size_names}-{setup.scale}"
    if not (folder / "validation.jsonl").exists():  # which is written last
        shutil.rmtree(folder, ignore_errors=True)
        demo.write(folder, {"train": 48 * setup.scale, "validation": 30 * setup.scale}, sizes)
    return folder


def pairs_by_image(file: Path) -> dict[str, list[tuple[str, str]]]:
    """Each image's questions, with their answers."""
    pairs = defaultdict(list)
    for row in read_lines(file):
        answer = row.get("answer") or row["answers"][0]
        pairs[row["image"]].append((row["question"], answer))
    return pairs


def write_data(job: Job, setup: Setup, folder: Path) -> Path:
    """The first images of each split, with an image's rows far apart. Returns their source."""
    sizes = TINY_SIZES if setup.tiny else job.sizes
    source = setup.data or drawn_pages(sizes or DRAWN_SIZES, setup)
    shutil.rmtree(folder, ignore_errors=True)
    train_count = job.images * setup.scale
    counts = {"train": train_count, "validation": max(1, train_count // 8)}
    for split, count in counts.items():
        pairs = pairs_by_image(source / f"{split}.jsonl")
        images = list(pairs)[:count]
        for number, image in enumerate(images):
            size = sizes[number % len(sizes)] if sizes else None
            copy_image(source / image, folder / image, size)

        rows = []
        for turn in range(job.questions):
            rows += [row_for(job, image, pairs[image], turn) for image in images]
        if job.kind == "dpo" and split == "train":
            rows = with_rejected(rows, source / "validation.jsonl")
        shapes.write_rows(folder / f"{split}.jsonl", rows)
    return source


def copy_image(source: Path, target: Path, size: tuple[int, int] | None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(source) as image:
        if size is None or image.size == size:
            shutil.copyfile(source, target)
        else:
            image.resize(size).save(target)


def row_for(job: Job, image: str, pairs: list[tuple[str, str]], turn: int) -> dict[str, Any]:
    """After an image's four questions come the same four in other words."""
    question, answer = pairs[turn % len(pairs)]
    if job.long_answers:
        everything = " ".join(f"{asked} {said}." for asked, said in pairs)
        answer = f"{answer}. {everything} {everything}"
    return {"image": image, "question": WORDINGS[turn // 4].format(question), "answers": [answer]}


def with_rejected(rows: list[dict[str, Any]], other_pages: Path) -> list[dict[str, Any]]:
    """The rejected answer is that of another page."""
    answers_to = defaultdict(list)
    for pairs in pairs_by_image(other_pages).values():
        for question, answer in pairs:
            answers_to[question].append(answer)
    preferences = []
    for row in rows:
        image, question, (chosen,) = row["image"], row["question"], row["answers"]
        rejected = next(answer for answer in answers_to[question] if answer != chosen)
        preferences.append(
            {"image": image, "question": question, "chosen": chosen, "rejected": rejected}
        )
    return preferences


# The model.


def model_folder(job: Job, source: Path, setup: Setup) -> Path:
    """It is written once, and serves every job with that model."""
    is_pretrained = job.family == "smolvlm" and not setup.offline
    if setup.tiny:
        name = f"{job.family}-tiny"
    elif is_pretrained:
        name = f"{Path(job.weights).name}-{job.image_size}"
    else:
        name = f"{job.family}-{'large' if job.large else job.image_size}"
    folder = setup.work / "models" / name
    if folder.exists():
        return folder

    draft = folder.with_name("draft")  # so that an interruption leaves no half of a model
    shutil.rmtree(draft, ignore_errors=True)
    corpus = (source / "train.jsonl").read_text().splitlines()
    if setup.tiny:
        random_models.write(job.family, draft, corpus)
    elif is_pretrained:
        shutil.copytree(snapshot_download(job.weights, ignore_patterns="*/*"), draft)
    else:
        write_random_model(job, corpus, draft)
    if not setup.tiny:
        set_image_size(job, draft)
    return draft.rename(folder)


def write_random_model(job: Job, corpus: list[str], folder: Path) -> None:
    config, processor = real_sizes.build(job.family, corpus, job.large)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        net = hf.AutoModelForImageTextToText.from_config(config)
    net.to("cpu", torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    torch.cuda.empty_cache()


def set_image_size(job: Job, model: Path) -> None:
    """It goes into the processor's file, where every trainer finds it."""
    if job.family != "smolvlm":
        return
    for file in model.glob("*processor_config.json"):
        settings = json.loads(file.read_text())
        images = settings.get("image_processor", settings)
        if "size" in images:
            images["size"] = {"longest_edge": job.image_size}
            file.write_text(json.dumps(settings))


# A recipe names its own data and model.


def describe_recipe(name: str, job: Job, setup: Setup, seed: int) -> Settings:
    """Our flags, and the run that they make, as recipe_peer.py needs it."""
    words = ["--config", f"{name}_small", "--val-metrics", "loss"]
    words += ["--precision", setup.precision, "--seed", str(seed)]
    if job.epochs:
        words += ["--epochs", str(job.epochs)]
    cache = setup.work / "cache"  # the drawn data and a new model go here, and stay
    os.environ["VLM_DDP_CACHE"] = str(cache)

    task_class = tasks.find(flags.task_named(words))
    args = flags.parse_train(words, task=task_class)
    task = task_class(args)
    files, train_set, val_sets = tasks.load_data(task, Run(args))
    files.download()
    cpu: Any = SimpleNamespace(dtype=torch.bfloat16, device=torch.device("cpu"))
    weights = task.load_model(files, cpu, training=True).net.named_parameters()
    processor = setup.work / "processors" / name
    processor.mkdir(parents=True, exist_ok=True)
    task.processor.save_pretrained(processor)

    first_epoch = mixture.draw(train_set, seed, 0)[0].tolist()
    validation = {}
    for set_name, examples in val_sets.items():
        validation[set_name] = recipe_rows(examples, range(len(examples)), args.task)
    return flags.settings(args) | {
        "kind": "recipe",
        "words": words,
        "cache": str(cache),
        "model": str(files.folder),
        "processor": str(processor),
        "trained": [weight_name for weight_name, weight in weights if weight.requires_grad],
        "train": recipe_rows(train_set, first_epoch, args.task),
        "validation": validation,
    }


def recipe_rows(
    examples: Examples, numbers: Iterable[int], task: str | None
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for number in numbers:
        if task == "text_to_video":
            row = int(examples.index["row"][number])
            rows.append({"tokens": examples.source(number).rows[row].tolist()})
            continue
        example = examples.example(number)
        files = []
        for media in example.images:
            frames = media.files if isinstance(media, Clip) else [media]
            files += [frame.path for frame in frames]
        rows.append({"images": files, "question": example.question, "answers": example.answers})
    return rows
