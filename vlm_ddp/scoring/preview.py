"""`--preview`: the counts and lengths of a dataset, and a page that shows what the model would see."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers.decoders import DecodeStream

from vlm_ddp.dataset import splits
from vlm_ddp.dataset.index import Examples
from vlm_ddp.inputs.prompts import ImageInput, PromptEncoder, Tokens
from vlm_ddp.scoring import html
from vlm_ddp.util import console
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow

MEASURED_IMAGES, SHOWN_IMAGES = 200, 8


def write(
    path: Path, train_set: Examples, val_sets: dict[str, Examples], encoder: PromptEncoder
) -> None:
    sets = {"training": train_set} | {
        f"validation on {name}": examples for name, examples in val_sets.items()
    }
    sections = [section(name, examples, encoder) for name, examples in sets.items()]
    for part in sections:
        log.info("\n  ".join([f"{part['name']}:", *part["facts"]]))
    html.write(path, "preview.html", title="What the model sees", sets=sections)
    log.info(f"Examples are in {path}.")


def spread(values: Any) -> str:
    low, median, high = np.percentile(values, [0, 50, 100]) if len(values) else (0, 0, 0)
    return f"{low:,.0f} to {high:,.0f}, median {median:,.0f}"


def section(name: str, examples: Examples, encoder: PromptEncoder) -> dict[str, Any]:
    sample = examples.select(splits.drawn_order(examples))
    groups = itertools.groupby(range(len(sample)), key=lambda number: sample.groups[number])
    measured: list[tuple[int, list[tuple[str, Tokens]]]] = []
    cut = []
    for _, members in console.progress(
        itertools.islice(groups, MEASURED_IMAGES), desc="Measuring", unit="image"
    ):
        numbers = list(members)
        try:
            own = [encoder.open(picture) for picture in sample.example(numbers[0]).images]
            own = [ImageInput("", page.tokens, page.grid) for page in own]
            pairs = []
            for number in numbers:
                example = sample.example(number)
                encoded = encoder.encode(example, own)
                pairs += [(example.where, sequence) for sequence in encoded]
                if sum(len(sequence.answer_ends) for sequence in encoded) < example.trained_turns:
                    cut.append(example.where)
            measured.append((numbers[0], pairs))
        except BadRow:  # the check has listed it
            continue
    sequences = [pair for _, pairs in measured for pair in pairs]
    facts = [
        examples.describe(),
        f"questions per image: {spread(np.unique(examples.groups, return_counts=True)[1])}",
        f"tokens in {len(sequences):,} of them: {spread([len(s.ids) for _, s in sequences])}",
        f"the length limit: {encoder.max_length:,}",
        f"image tokens: {spread([sum(len(page.tokens) for page in s.pages) for _, s in sequences])}",
        f"answer tokens: {spread([s.trains.sum() for _, s in sequences])}",
        f"examples that would be shortened by whole turns: {len(cut):,}"
        + (f", such as {cut[0]}" if cut else ""),
    ]
    shown = sorted(measured, key=lambda pair: not any(sequence.cut for _, sequence in pair[1]))[
        :SHOWN_IMAGES
    ]
    images = [
        (
            [
                html.embedded(tile)
                for p in sample.example(first).images
                for tile in tiles(encoder.open(p), encoder)
            ],
            [
                (Path(where).name, sequence.cut, pieces(sequence, encoder))
                for where, sequence in pairs[:8]
            ],
        )
        for first, pairs in shown
    ]
    return {"name": name, "facts": facts, "images": images}


def tiles(page: ImageInput, encoder: PromptEncoder) -> list[Image.Image]:
    """Undo the normalisation of the very tensor that the vision tower takes."""
    settings, pixels = encoder.processor.image_processor, page.pixels
    assert pixels is not None
    if page.grid:  # Qwen2-VL's come as a list of patches
        (depth, rows, columns), merge, patch = page.grid, settings.merge_size, settings.patch_size
        pixels = pixels.view(
            depth, rows // merge, columns // merge, merge, merge, 3, -1, patch, patch
        )[..., 0, :, :]
        pixels = pixels.permute(0, 5, 1, 3, 6, 2, 4, 7).reshape(
            depth, 3, rows * patch, columns * patch
        )
    values = pixels.movedim(1, -1) * torch.tensor(settings.image_std) + torch.tensor(
        settings.image_mean
    )
    return [Image.fromarray(tile) for tile in (values * 255).round().clamp(0, 255).byte().numpy()]


def pieces(sequence: Tokens, encoder: PromptEncoder) -> list[tuple[list[str], str]]:
    """Runs of tokens of one kind, each token as its own text."""
    kinds = np.select(
        [sequence.ids == encoder.image_token, sequence.trains], ["image", "trains"], "read"
    )
    stream = DecodeStream(
        skip_special_tokens=False
    )  # knows that a character may take several tokens
    texts = [
        stream.step(encoder.tokenizer.backend_tokenizer, token) or ""
        for token in sequence.ids.tolist()
    ]
    found = []
    for kind, run in itertools.groupby(
        zip(texts, kinds.tolist(), strict=True), key=lambda pair: pair[1]
    ):
        tokens = [text for text, _ in run]
        found.append(([f"[{len(tokens)} image tokens]"] if kind == "image" else tokens, kind))
    return found
