"""Draws mask.png from a row that the real packing has made: `python -m docs.draw_mask`."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from vlm_ddp.inputs import packing
from vlm_ddp.inputs.tokens import ANSWER, MEDIA, PROMPT, ImageInput, Tokens

WORDS = ["", "Total", "Date", "Who", "?", "9", ".00", "May", "Amber", "</s>"]
# The image, the question and the answer.
ASKED = [("A", "Total ?", "9 .00 </s>"), ("A", "Date ?", "May </s>"), ("B", "Who ?", "Amber </s>")]
IMAGE_TOKENS = 3  # for each image


def sequence(image: str, question: str, answer: str) -> Tokens:
    prompt = [0] * IMAGE_TOKENS + [WORDS.index(word) for word in question.split()]
    ids = np.array(prompt + [WORDS.index(word) for word in answer.split()])
    lengths = [IMAGE_TOKENS, len(prompt) - IMAGE_TOKENS, len(ids) - len(prompt)]
    kinds = np.repeat([MEDIA, PROMPT, ANSWER], lengths)
    return Tokens(ids, kinds, [ImageInput(image, [0] * IMAGE_TOKENS, placed=IMAGE_TOKENS)])


if __name__ == "__main__":
    sequences = [sequence(*asked) for asked in ASKED]
    row = packing.pack(sequences, packing.distinct_images(sequences))
    mask = packing.sees(torch.arange(len(row.ids)), row.ends)
    image_names = iter(np.repeat(["image A", "image B"], IMAGE_TOKENS))
    names = [WORDS[token] or next(image_names) for token in row.ids.tolist()]
    # 0: hidden, 1: text that is seen, 2: an image that is seen.
    cells = mask.numpy() * np.where(row.ids == 0, 2, 1)

    figure = Figure(figsize=(6.4, 6), layout="constrained")
    axes = figure.subplots()
    middles = np.arange(len(names)) + 0.5
    colours = ListedColormap(["#f1f3f7", "#2456c9", "#d1600f"])
    axes.pcolormesh(cells, cmap=colours, edgecolors="white")
    axes.set_xticks(middles, names, rotation=90)
    axes.set_yticks(
        middles,
        [f"{name}  {place}" for name, place in zip(names, row.depths.tolist(), strict=True)],
    )
    axes.set(ylabel="this token, at this position...", xlabel="...sees these", aspect=1)
    axes.invert_yaxis()
    figure.savefig(Path(__file__).with_name("mask.png"), dpi=90)
