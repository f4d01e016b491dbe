"""Small clips, token rows and towers for the tests of tasks."""

import io

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from support import ANSWERS, CORPUS, noise, read_rows, write_rows

from tasks.text_to_video import tokenizing
from tasks.text_to_video.video_tokenizer import Layout
from vlm_ddp.nets import random_models
from vlm_ddp.synthetic import shapes

TASKS = ["video_score", "llava_pretrain", "text_to_video", "dpo", "grpo"]
SMALL_TRANSFORMER = (
    *("--task", "text_to_video"),
    *("--layout", 8, 24, 56),
    *("--layers", 2, "--width", 32, "--heads", 4),
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + '[/INST]' if m.role == 'user' "
    "else ' ' + m.content | trim + eos_token }}{% endfor %}"
)


def write_clip(path, frames=12, codec="libx264", seed=0, rotation=0, index_first=False):
    """Noise that drifts sideways at 25 frames a second, with key frames 10 apart and B-frames."""
    av = pytest.importorskip("av")  # the CUDA checks run without the extras
    options = {"movflags": "faststart"} if index_first else {}
    with av.open(str(path), "w", options=options) as container:
        track = container.add_stream(codec, 25, options={"g": "10", "bf": "2"})
        track.cctx.width, track.cctx.height = 64, 48
        track.set_display_rotation(rotation)
        for n in range(frames):
            pixels = np.roll(noise(seed), n, axis=1)
            container.mux(track.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(track.encode())
    return path


def write_scored_clips(folder):
    folder.mkdir()
    for split, numbers in {"train": range(5), "validation": range(5, 8)}.items():
        rows = [
            {"video": f"{n}.mp4", "prompt": "x " * n, "sharp": 1 + n % 4, "steady": 4 - n // 2}
            for n in numbers
        ]
        write_rows(folder / f"{split}.jsonl", rows)
        for n in numbers:
            write_clip(folder / f"{n}.mp4", frames=3 + n, seed=n)
    return folder


def write_token_rows(folder):
    """Twelve clips of three frames, as 4 by 4 tokens. The frames and rows lie beside `folder`."""
    rows = []
    for n, (way, (dx, dy)) in enumerate(3 * list(shapes.DIRECTIONS.items())):
        frames = [Image.new("RGB", (16, 16), "white") for _ in range(3)]
        colour = list(shapes.COLOURS)[n // 4]
        for step, frame in enumerate(frames, start=-1):
            shapes.draw(frame, "square", colour, 4 + 4 * dx * step, 4 + 4 * dy * step, 4)
        video = shapes.save_frames(frames, folder.parent / str(n))
        rows.append({"video": video, "caption": f"a square moves {way}"})
    file = write_rows(folder.parent / "clips.jsonl", rows)
    tokenizing.tokenize([file], folder, Layout(8, 24, 56), codes=16, patch=4)
    return folder


def write_tower(name, folder):
    """As their makers store them: CLIP and SigLIP with text halves, and ViT as a classifier."""
    if folder.exists():
        return folder
    torch.manual_seed(0)
    vit = random_models.vit()
    tokenizer = random_models.tokenizer(CORPUS, [])
    text = random_models.llama(tokenizer)
    del text["model_type"]
    if name in ("clip", "siglip"):
        net = hf.AutoModel.from_config(
            hf.AutoConfig.for_model(name, vision_config=vit, text_config=vit)
        )
    elif name in ("dinov2", "vit"):
        net = hf.AutoModelForImageClassification.from_config(hf.AutoConfig.for_model(name, **vit))
    else:
        net = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **text, head_dim=8))
        tokenizer.chat_template = MISTRAL if name == "mistral" else None

    square = {"height": 32, "width": 32}
    if name in ("clip", "dinov2"):
        preprocessor = hf.CLIPImageProcessor(size={"shortest_edge": 36}, crop_size=square)
    elif name == "siglip":
        preprocessor = hf.SiglipImageProcessor(size=square)
    elif name == "vit":
        preprocessor = hf.ViTImageProcessor(size=square)
    else:
        preprocessor = tokenizer
    preprocessor.save_pretrained(folder)
    net.save_pretrained(folder)
    return folder


def png(seed):
    noise(seed).save(buffer := io.BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def write_pairs(folder, docs):
    """The questions of `docs`, with another of its answers as the rejected one."""
    for split in ("train", "validation"):
        rows = read_rows(docs / f"{split}.jsonl")
        for row in rows:
            row["image"] = str(docs / row["image"])
            row["chosen"] = row.pop("answer")
            row["rejected"] = ANSWERS[ANSWERS.index(row["chosen"]) - 1]
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


def write_reward(folder, body="return len(prediction) % 3"):
    """The value of --reward. A random model would get nothing from a metric."""
    (folder / "reward.py").write_text(f"def reward(prediction, row):\n    {body}\n")
    return f"{folder / 'reward.py'}:reward"


def task_words(task, folder, tiny, docs):
    """(model, dataset, flags)."""
    if task == "dpo":
        return tiny("smolvlm"), write_pairs(folder / "pairs", docs), "--task", task
    if task == "grpo":
        words = ("--task", task, "--candidates", 3, "--beta", 0.1, "--reward", write_reward(folder))
        return tiny("smolvlm"), docs, *words
    if task == "video_score":
        return (
            tiny("qwen2_vl"),
            write_scored_clips(folder / "clips"),
            "--task",
            task,
            "--scores",
            "sharp",
            "steady",
        )
    if task == "text_to_video":
        return None, write_token_rows(folder / "tokens"), *SMALL_TRANSFORMER
    vision, language = (write_tower(name, folder / name) for name in ("clip", "mistral"))
    return (
        None,
        docs,
        "--task",
        task,
        "--vision-encoder",
        vision,
        "--language-model",
        language,
        "--temperature",
        1,
    )
