"""Draws mask.png from a row that the real packing has made: `python -m docs.draw_mask`."""

from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from vlm_ddp.inputs import packing
from vlm_ddp.inputs.prompts import ImageInput, Tokens

WORDS = ["", "Total", "Date", "Who", "?", "9", ".00", "May", "Amber", "</s>"]
# The image, the question and the answer.
ASKED = [("A", "Total ?", "9 .00 </s>"), ("A", "Date ?", "May </s>"), ("B", "Who ?", "Amber </s>")]
IMAGE_TOKENS = 3  # for each image


def sequence(image: str, question: str, answer: str) -> Tokens:
    prompt = [0] * IMAGE_TOKENS + [WORDS.index(word) for word in question.split()]
    ids = np.array(prompt + [WORDS.index(word) for word in answer.split()])
    is_answer = np.arange(len(ids)) >= len(prompt)
    return Tokens(ids, is_answer, [ImageInput(image, [0] * IMAGE_TOKENS, [])])


def token_name(token: int) -> str:
    """In a packed row, the ids -1, -2, ... stand for the images' features."""
    if token >= 0:
        return WORDS[token]
    feature = -1 - token
    return "image " + "AB"[feature // IMAGE_TOKENS]


if __name__ == "__main__":
    sequences = [sequence(*asked) for asked in ASKED]
    row = packing.pack(sequences, packing.distinct_images(sequences), image_token=0)
    (mask,) = packing.block_masks(row)
    names = [token_name(token) for token in row.ids.tolist()]
    # 0: hidden, 1: text that is seen, 2: an image that is seen.
    cells = mask.numpy() * np.where(row.ids < 0, 2, 1)

    figure = Figure(figsize=(6.4, 6), layout="constrained")
    axes = figure.subplots()
    middles = np.arange(len(names)) + 0.5
    colours = ListedColormap(["#f1f3f7", "#2456c9", "#d1600f"])
    axes.pcolormesh(cells, cmap=colours, edgecolors="white")
    axes.set_xticks(middles, names, rotation=90)
    axes.set_yticks(
        middles,
        [f"{name}  {place}" for name, place in zip(names, row.positions.tolist(), strict=True)],
    )
    axes.set(ylabel="this token, at this position...", xlabel="...sees these", aspect=1)
    axes.invert_yaxis()
    figure.savefig(Path(__file__).with_name("mask.png"), dpi=90)
