"""The lessons print what the docs say, and the worked changes apply and run."""

import math
import os
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf
from pytest import approx
from support import CORPUS, NO_DROPOUT, ROOT, argv, metrics, script, train
from samples import png

from vlm_ddp.nets import random_models
from vlm_ddp.util import scripts_folder

LESSONS = {
    "mean_of_means": [(approx(2, abs=1.5), 0)],
    "padded_sampler": [(8, 7), (2 / 8, approx(1 / 7, abs=1e-3))],
    "set_epoch": [(5, 50), (25, approx(95, abs=5))],
    "padded_labels": [(approx(0.5, abs=0.1), approx(math.log(10), abs=0.05))],
    "no_sync": [(8, 1), (approx(1, abs=1),) * 2],
}


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_prints_the_wrong_number_beside_the_right_one(name):
    output = script(f"lessons.{name}").communicate()[0]
    rows = [
        tuple(map(float, pair))
        for pair in re.findall(r" {2,}([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    ]
    assert rows == LESSONS[name], output
    assert name != "no_sync" or rows[1][0] == rows[1][1]


def changed(name, folder):
    """A copy of the scripts with the change applied, and a way to run Python there."""
    scripts_folder.copy(folder)
    subprocess.run(["git", "apply", ROOT / f"docs/changes/{name}.diff"], cwd=folder, check=True)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return lambda *words: subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, check=True
    )


def test_a_new_dataset(tiny, tmp_path):
    (folder := tmp_path / "ChartQA/data").mkdir(parents=True)
    for n, split in enumerate(("train", "val", "test")):
        rows = [
            {"image": png(n), "query": f"Bar {k}?", "label": [str(k)], "human_or_machine": 0}
            for k in range(4 - n)
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}-00000-of-00001.parquet")
    python = changed("new_dataset", tmp_path / "copy")
    python(
        "train_ddp.py", *argv(tiny("smolvlm"), "chartqa", tmp_path / "run", "--data-dir", tmp_path)
    )
    assert metrics(tmp_path / "run")[-1]["chartqa_val_count"] == 3
    assert "4 questions on 1 images" in (tmp_path / "run/train.log").read_text()


def test_a_new_loss(tiny, docs, tmp_path):
    python, more = changed("new_loss", tmp_path / "copy"), (*NO_DROPOUT, "--max-steps", 2)
    for share in (0, 0.5):
        python(
            "train_ddp.py",
            *argv(
                tiny("smolvlm"),
                docs,
                tmp_path / str(share),
                *more,
                "--task",
                "smoothed",
                "--smoothing",
                share,
            ),
        )
    plain, none, half = map(
        metrics,
        (train(tiny("smolvlm"), docs, tmp_path / "plain", *more), tmp_path / "0", tmp_path / "0.5"),
    )
    torch.testing.assert_close(none, plain)
    assert half[0] == plain[0] and half[1]["train_loss"] != approx(plain[1]["train_loss"], abs=1e-3)


def test_a_new_model_family(docs, tmp_path):
    named = {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    }
    words = random_models.tokenizer(
        CORPUS, [*named.values()], extra_special_tokens={f"{k}_token": v for k, v in named.items()}
    )
    template = random_models.turns(
        "User:{}</s>\n", "Assistant: {}</s>\n", "<IMG_CONTEXT>\n", "Assistant:"
    )
    pictures = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=2)
    processor = hf.InternVLProcessor(
        pictures, words, hf.InternVLVideoProcessor(), 4, chat_template=template
    )
    sizes = {
        "vision_config": random_models.vit(tiny=True),
        "text_config": random_models.llama(words, tiny=True),
    }
    config = hf.InternVLConfig(**sizes, image_token_id=words.context_image_token_id)
    for part in (processor, hf.AutoModelForImageTextToText.from_config(config)):
        part.save_pretrained(model := tmp_path / "internvl")
    python = changed("new_family", tmp_path / "copy")
    python(
        "-c",
        f"import support; support.assert_equals_plain(support.Parts({str(model)!r}, {str(docs)!r}))",
    )
    python("train_ddp.py", *argv(model, docs, tmp_path / "run", "--use-lora", "--lr", 1e-2))
    assert (
        metrics(tmp_path / "run")[-1]["epoch_train_loss"]
        < metrics(tmp_path / "run")[4]["epoch_train_loss"]
    )
