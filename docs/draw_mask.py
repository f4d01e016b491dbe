"""Draws mask.png from a row that the real packing has made: `python -m docs.draw_mask`."""

from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from vlm_ddp.inputs import packing
from vlm_ddp.inputs.prompts import ImageInput, Tokens

WORDS = ["", "Total", "Date", "Who", "?", "9", ".00", "May", "Amber", "</s>"]
ASKED = [("A", "Total ?", "9 .00 </s>"), ("A", "Date ?", "May </s>"), ("B", "Who ?", "Amber </s>")]


def sequence(image: str, question: str, answer: str) -> Tokens:
    prompt = [0] * 3 + [WORDS.index(word) for word in question.split()]
    ids = np.array(prompt + [WORDS.index(word) for word in answer.split()])
    return Tokens(ids, np.arange(len(ids)) >= len(prompt), [ImageInput(image, [0] * 3, [])])


if __name__ == "__main__":
    sequences = [sequence(*asked) for asked in ASKED]
    row = packing.pack(sequences, packing.distinct_images(sequences), image_token=0)
    (mask,) = packing.block_masks(row)
    names = [
        WORDS[token] if token >= 0 else f"image {'AB'[(-1 - token) // 3]}"
        for token in row.ids.tolist()
    ]
    figure = Figure(figsize=(6.4, 6), layout="constrained")
    axes, middles = figure.subplots(), np.arange(len(names)) + 0.5
    colours = ListedColormap(["#f1f3f7", "#2456c9", "#d1600f"])
    axes.pcolormesh((mask * (1 + (row.ids < 0))).numpy(), cmap=colours, edgecolors="white")
    axes.set_xticks(middles, names, rotation=90)
    axes.set_yticks(
        middles,
        [f"{name}  {place}" for name, place in zip(names, row.positions.tolist(), strict=True)],
    )
    axes.set(ylabel="this token, at this position...", xlabel="...sees these", aspect=1)
    axes.invert_yaxis()
    figure.savefig(Path(__file__).with_name("mask.png"), dpi=90)
