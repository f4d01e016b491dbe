"""`--preview`: a dataset's counts and lengths, and a page that shows what the model would see."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers.decoders import DecodeStream

from vlm_ddp.dataset import Example, Examples, splits
from vlm_ddp.inputs import ImageInput, PromptEncoder, micro_batch
from vlm_ddp.inputs.tokens import MEDIA, Tokens
from vlm_ddp.scoring import html
from vlm_ddp.util import console
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow

MEASURED_IMAGES = 200
SHOWN_IMAGES = 8


@dataclass
class Group:
    """The examples about one image, encoded."""

    first: Example
    sequences: list[tuple[str, Tokens]]  # each with its file and row
    shortened: list[str]


def write(
    path: Path, train_set: Examples, val_sets: dict[str, Examples], encoder: PromptEncoder
) -> None:
    sections = [section("training", train_set, encoder)]
    for name, examples in val_sets.items():
        sections.append(section(f"validation on {name}", examples, encoder))
    for part in sections:
        log.info("\n  ".join([f"{part['name']}:", *part["facts"]]))
    html.write(path, "preview.html", title="What the model sees", sets=sections)
    log.info(f"Examples are in {path}.")


def measure(examples: Examples, encoder: PromptEncoder) -> list[Group]:
    sample = examples.select(splits.drawn_order(examples))
    by_image = itertools.groupby(range(len(sample)), key=lambda index: sample.groups[index])
    groups = []
    for _, indices in console.progress(itertools.islice(by_image, MEASURED_IMAGES), unit="image"):
        try:
            groups.append(encode([sample.example(index) for index in indices], encoder))
        except BadRow:  # the check has listed it
            continue
    return groups


def encode(examples: list[Example], encoder: PromptEncoder) -> Group:
    images = [encoder.open(media) for media in examples[0].images]
    for image in images:
        image.tensors = {}  # hundreds of them would take gigabytes
    group = Group(examples[0], [], [])
    for example in examples:
        encoded = micro_batch.encode(encoder, 0, example, images, loss=True, generate=0)
        group.sequences += [(example.where, sequence) for sequence in encoded.sequences]
        if encoded.shortened:
            group.shortened.append(example.where)
    return group


def spread(values: Any) -> str:
    low, median, high = np.percentile(values, [0, 50, 100]) if len(values) else (0, 0, 0)
    return f"{low:,.0f} to {high:,.0f}, median {median:,.0f}"


def section(name: str, examples: Examples, encoder: PromptEncoder) -> dict[str, Any]:
    groups = measure(examples, encoder)
    sequences = [sequence for group in groups for _, sequence in group.sequences]
    shortened = [where for group in groups for where in group.shortened]
    image_tokens = [sum(len(image.tokens) for image in sequence.images) for sequence in sequences]
    facts = [
        examples.describe(),
        f"questions per image: {spread(np.unique(examples.groups, return_counts=True)[1])}",
        f"tokens in {len(sequences):,} of them: {spread([len(s.ids) for s in sequences])}",
        f"the length limit: {encoder.max_length:,}",
        f"image tokens: {spread(image_tokens)}",
        f"answer tokens: {spread([s.trains.sum() for s in sequences])}",
        f"examples that would be shortened by whole turns: {len(shortened):,}",
    ]
    if shortened:
        facts[-1] += f", such as {shortened[0]}"

    shown = []
    for group in sorted(groups, key=lambda group: not group.shortened)[:SHOWN_IMAGES]:
        pictures: list[str] = []
        for media in group.first.images:
            pictures += map(html.embedded, tiles(encoder.open(media, keep_source=True), encoder))
        texts = [(Path(where).name, s.cut, runs(s, encoder)) for where, s in group.sequences[:8]]
        shown.append((pictures, texts))
    return {"name": name, "facts": facts, "images": shown}


def tiles(image: ImageInput, encoder: PromptEncoder) -> list[Image.Image]:
    """Undo the normalisation of the very tensor that the vision tower takes, where we know how."""
    settings = encoder.processor.image_processor
    pixels = image.tensors.get("pixel_values", image.tensors.get("pixel_values_videos"))
    grid = image.tensors.get(f"{image.modality}_grid_thw")
    if pixels is not None and pixels.ndim == 2 and grid is not None:
        # Qwen's come as a list of patches, in squares of `merge` by `merge`.
        depth, rows, columns = grid[0].tolist()
        merge, patch = settings.merge_size, settings.patch_size
        shape = (depth, rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)
        pixels = pixels.view(shape)[..., 0, :, :].permute(0, 5, 1, 3, 6, 2, 4, 7)
        pixels = pixels.reshape(depth, 3, rows * patch, columns * patch)
    elif pixels is not None and pixels.ndim > 3 and pixels.shape[-3] == 3 and grid is None:
        pixels = pixels.flatten(0, -4)
    else:  # what the processor was given
        assert image.source is not None
        return [image.source] if isinstance(image.source, Image.Image) else image.source.images
    mean, deviation = torch.tensor(settings.image_mean), torch.tensor(settings.image_std)
    values = 255 * (pixels.movedim(1, -1) * deviation + mean)
    return [Image.fromarray(tile) for tile in values.round().clamp(0, 255).byte().numpy()]


def runs(sequence: Tokens, encoder: PromptEncoder) -> list[tuple[list[str], str]]:
    """Runs of tokens of one kind, each token as its own text."""
    is_image = sequence.kinds >= MEDIA
    kinds = np.select([is_image, sequence.trains], ["image", "trains"], "read").tolist()
    stream = DecodeStream(skip_special_tokens=False)  # a character may take several tokens
    tokenizer = encoder.tokenizer.backend_tokenizer
    texts = [stream.step(tokenizer, token) or "" for token in sequence.ids.tolist()]
    found = []
    for kind, run in itertools.groupby(zip(texts, kinds, strict=True), key=lambda pair: pair[1]):
        tokens = [text for text, _ in run]
        found.append(([f"[{len(tokens)} image tokens]"] if kind == "image" else tokens, kind))
    return found
