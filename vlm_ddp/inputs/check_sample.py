"""The few examples that the check at the start computes twice (nets/verify.py)."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from vlm_ddp.dataset import Example, Examples, Media
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.inputs import micro_batch
from vlm_ddp.inputs.micro_batch import Encoded
from vlm_ddp.inputs.prompts import ImageInput, PromptEncoder
from vlm_ddp.util.errors import BadRow

TRIES = 20


def choose(examples: Examples, encoder: PromptEncoder, second_image: bool) -> list[Encoded]:
    """Examples that make a level do all that it will have to.

    The longest, which may pass a window, has a second question on its images. Then come one with
    several images and one with a clip, if there are any, and a text as a neighbour in the row.
    """
    index = examples.index
    lengths = index["prompt_bytes"].astype(np.int64) + index["answer_bytes"]
    longest_first = np.lexsort((-lengths, index["images"] == 0))
    # The very longest may be over the length limit, so we go down the list in growing strides.
    places = np.unique(np.geomspace(1, len(index), TRIES).astype(int)) - 1
    one_of_each_shape = np.unique(index["shape"][longest_first], return_index=True)[1]

    chunk: list[Encoded] = []
    kinds_seen: set[tuple[type, ...]] = set()
    for number in longest_first[[*places, *one_of_each_shape[:TRIES]]].tolist():
        try:
            example = answered(examples.example(number))
            kind = tuple(type(media) for media in example.images[:2])
            if kind in kinds_seen or (chunk and not kind):
                continue
            images = [encoder.open(one, one.digest(), keep_source=True) for one in example.images]
            encoded = micro_batch.encode(encoder, number, example, images, True, 0)
        except BadRow:  # under --skip-bad-rows
            continue
        if not encoded.sequences:
            continue
        kinds_seen.add(kind)
        chunk.append(encoded)
        if len(chunk) == 1:
            chunk.append(short_question(encoder, number, example.images, images))

    lacks_image = index["images"].any() and not any(kinds_seen)
    if second_image or lacks_image:  # two images' features must be joined in the right way
        noise = np.random.default_rng(0).integers(0, 256, (80, 144, 3), np.uint8)
        image = encoder.process(Image.fromarray(noise), "noise")
        chunk.append(short_question(encoder, -2, [Picture()], [image]))
    if encoder.takes_text_alone:
        chunk.append(short_question(encoder))
    return [encoded for encoded in chunk if encoded.sequences]


def short_question(
    encoder: PromptEncoder,
    number: int = -1,
    media: Sequence[Media] = (),
    images: Iterable[ImageInput] = (),
) -> Encoded:
    example = Example(tuple(media), ((IMAGE * len(media) + "Why?", "No"),), ("No",))
    return micro_batch.encode(encoder, number, example, list(images), True, 0)


def answered(example: Example) -> Example:
    """An unlabelled example gets any answer."""
    if example.answers:
        return example
    turns = (*example.turns[:-1], (example.turns[-1][0], "Yes"))
    return Example(example.images, turns, ("Yes",), example.system)
