"""Put many sequences into one row without padding, and keep them from seeing each other.

The sequences about one image form a tree: their common beginning stands once, and each continues
as a branch.

    tokens     [ image image ][ q1 a1 ][ q2 a2 a2 ] [ image image ][ q3 a3 ]
    depths        0     1       2  3     2  3  4       0     1       2  3
    ends          7     7       4  4     7  7  7      11    11      11 11

A token is visible from itself up to its `end`, the first token that doesn't descend from it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.inputs.prompts import ImageInput, Tokens

BLOCK = 256  # short trees share an attention call up to this many tokens


class Segment(NamedTuple):
    """A stretch of the row without a fork in it."""

    start: int
    end: int
    parent: int  # the segment that it continues, or -1


@dataclass
class Packed:
    """One row, for the `prefix` level."""

    ids: Tensor  # [tokens]
    types: Tensor  # [tokens], as the processor marks image tokens
    depths: Tensor  # [tokens], the place that each would have in a sequence of its own
    ends: Tensor  # [tokens]
    blocks: list[int]  # lengths of the stretches that attention is computed within
    segments: list[Segment]
    image_order: list[int]  # the batch's images, as they occur in the row
    sequences: tuple[Tokens, ...]
    paths: tuple[np.ndarray, ...]  # for each sequence, the places of its tokens in the row
    lasts: Tensor  # [sequences], the last token of each
    answer_at: Tensor  # [answer tokens], the token that predicts each of...
    targets: Tensor  # [answer tokens]

    def positions_used(self) -> tuple[int, int]:
        """(real, all) token positions. The difference is padding."""
        return len(self.ids), len(self.ids)


def distinct_images(sequences: Sequence[Tokens]) -> list[ImageInput]:
    return list({image.key: image for sequence in sequences for image in sequence.images}.values())


def with_image_names(sequence: Tokens, images: list[ImageInput]) -> np.ndarray:
    """Two images' ids may be the same. So here an image's first one is -1 - its number."""
    numbers = {image.key: number for number, image in enumerate(images)}
    ids = sequence.ids.copy()
    ids[sequence.image_starts()] = [-1 - numbers[image.key] for image in sequence.images]
    return ids


def pack(sequences: Sequence[Tokens], images: list[ImageInput], keep_last: bool = False) -> Packed:
    """An answer's last token predicts nothing, so it is only a target, unless `keep_last`."""
    inputs = [with_image_names(sequence, images) for sequence in sequences]
    trees: dict[str | int, list[int]] = {}
    for n, sequence in enumerate(sequences):
        if sequence.trains[-1] and not keep_last:
            inputs[n] = inputs[n][:-1]
        root = sequence.images[0].key if sequence.images else n
        trees.setdefault(root, []).append(n)

    paths = [np.zeros(0, np.int64)] * len(sequences)
    blocks, length = [0], 0
    for members in trees.values():
        tree_start = length
        previous = path = np.zeros(0, np.int64)
        for n in sorted(members, key=lambda n: inputs[n].tolist()):  # neighbours share the most
            shared = common_length(previous, inputs[n])
            branch = length + np.arange(len(inputs[n]) - shared)
            path = paths[n] = np.concatenate([path[:shared], branch])
            length += len(branch)
            previous = inputs[n]
        if blocks[-1] and blocks[-1] + length - tree_start > BLOCK:
            blocks.append(0)
        blocks[-1] += length - tree_start

    ids, named, types, depths, ends, parents = np.zeros((6, length), np.int64)
    for sequence, with_names, path in zip(sequences, inputs, paths, strict=True):
        ids[path] = sequence.ids[: len(path)]
        named[path] = with_names
        types[path] = sequence.types[: len(path)]
        depths[path] = np.arange(len(path))
        ends[path] = np.maximum(ends[path], path[-1] + 1)
        parents[path] = np.append(-1, path[:-1])
    lasts = np.array([path[-1] for path in paths])
    answers = [np.flatnonzero(sequence.trains) for sequence in sequences]
    return Packed(
        ids=torch.tensor(ids),
        types=torch.tensor(types),
        depths=torch.tensor(depths),
        ends=torch.tensor(ends),
        blocks=blocks,
        segments=segments_of(parents, lasts),
        image_order=(-1 - named[named < 0]).tolist(),
        sequences=tuple(sequences),
        paths=tuple(paths),
        lasts=torch.tensor(lasts),
        answer_at=joined([paths[n][places - 1] for n, places in enumerate(answers)]),
        targets=joined([sequences[n].ids[places] for n, places in enumerate(answers)]),
    )


def segments_of(parents: np.ndarray, lasts: np.ndarray) -> list[Segment]:
    """The row is cut where a branch starts, where one leaves, and where a sequence ends."""
    branches = np.flatnonzero((parents != np.arange(len(parents)) - 1) | (parents < 0))
    cuts = np.unique(np.concatenate([branches, parents[branches] + 1, lasts + 1])).tolist()
    ending_at = {end: number for number, end in enumerate(cuts[1:])}
    return [
        Segment(start, end, ending_at.get(parents[start] + 1, -1))
        for start, end in itertools.pairwise(cuts)
    ]


def joined(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    shorter = min(len(a), len(b))
    differences = np.flatnonzero(a[:shorter] != b[:shorter])
    return int(differences[0]) if len(differences) else shorter


def sees(viewers: Tensor, ends: Tensor) -> Tensor:
    """[viewers, tokens]: true where the token is the one at `viewer`, or comes before it."""
    tokens = torch.arange(len(ends), device=ends.device)
    return (tokens <= viewers[:, None]) & (viewers[:, None] < ends)
