"""From the pieces of a text to token ids, with each image's tokens in its place."""

from typing import Any, NamedTuple

import numpy as np

from vlm_ddp.inputs.tokens import FIXED, MEDIA, ImageInput


class Piece(NamedTuple):
    """A stretch of a conversation's text."""

    text: str
    kind: int = FIXED
    by_user: bool = False  # rather than from a template


def tokenize(
    tokenizer: Any, pieces: list[Piece], control: set[int]
) -> tuple[np.ndarray, np.ndarray]:
    """(ids, kinds).

    The pieces are tokenized as one string, as the model has always seen text. What a user has
    typed never becomes one of the `control` ids.
    """
    text = "".join(piece.text for piece in pieces)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    # A token belongs to the piece that its last character is in.
    spans = encoded["offset_mapping"]
    piece_ends = np.cumsum([len(piece.text) for piece in pieces])
    last_characters = [max(start, end - 1) for start, end in spans]
    owners = np.searchsorted(piece_ends, last_characters, side="right").tolist()

    ids, kinds = [], []
    for token, (start, end), owner in zip(encoded["input_ids"], spans, owners, strict=True):
        piece = pieces[min(owner, len(pieces) - 1)]
        tokens = [token]
        if piece.by_user and token in control:  # a typed "<image>" or "</s>" stays text
            options = {"add_special_tokens": False, "split_special_tokens": True}
            tokens = tokenizer(text[start:end], **options)["input_ids"]
        ids += tokens
        kinds += [piece.kind] * len(tokens)
    return np.array(ids, np.int64), np.array(kinds, np.int8)


def with_images(
    ids: np.ndarray, kinds: np.ndarray, images: list[ImageInput]
) -> tuple[np.ndarray, np.ndarray]:
    """Put in all the tokens of each image, where `ids` has one that holds its place."""
    repeats = np.ones(len(ids), np.int64)
    repeats[kinds == MEDIA] = [image.placed for image in images]
    ids, kinds = np.repeat(ids, repeats), np.repeat(kinds, repeats)
    places, done = np.flatnonzero(kinds == MEDIA), 0
    for image in images:
        its_places = places[done : done + image.placed]
        ids[its_places] = image.tokens[image.start :][: image.placed]
        kinds[its_places] += np.array(image.types[image.start :][: image.placed], kinds.dtype)
        done += image.placed
    return ids, kinds
