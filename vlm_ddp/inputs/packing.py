"""Put many sequences into one row without padding, and keep them from seeing each other.

The sequences about one image form a tree: their common beginning stands once, and each continues
as a branch.

    tokens     [ image image ][ q1 a1 ][ q2 a2 a2 ] [ image image ][ q3 a3 ]
    depths        0     1       2  3     2  3  4       0     1       2  3
    ends          7     7       4  4     7  7  7      11    11      11 11

A token is visible from itself up to its `end`, the first token that doesn't descend from it.

FlashAttention takes no mask. For it, the tokens that each sequence adds to the row are a run of
queries, and their keys are a copy of the whole sequence:

    queries    [ image image q1 a1 ]             [ q2 a2 a2 ] [ image image q3 a3 ]
    keys       [ image image q1 a1 ] [ image image q2 a2 a2 ] [ image image q3 a3 ]
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlm_ddp.inputs.tokens import ImageInput, Tokens

BLOCK = 256  # short trees share an attention call up to this many tokens
MOST_COPIES = 8  # of the row's keys in its runs. With more branches, a mask takes less memory


class Runs(NamedTuple):
    query_starts: Tensor  # [runs + 1], in the row
    key_starts: Tensor  # [runs + 1], in...
    key_places: Tensor  # [keys], the place of each in the row
    longest: int | None  # None in a padded row, for which nothing but the shapes may vary


@dataclass
class Packed:
    """One row, for the `prefix` level."""

    ids: Tensor  # [tokens]
    types: Tensor  # [tokens], as the processor marks image tokens
    depths: Tensor  # [tokens], the place that each would have in a sequence of its own
    ends: Tensor  # [tokens]
    blocks: list[int]  # lengths of the stretches that attention is computed within
    leads: list[int]  # so many of each block's first tokens are one sequence
    runs: Runs | None
    image_order: list[int]  # the batch's images, as they occur in the row
    sequences: tuple[Tokens, ...]
    paths: tuple[np.ndarray, ...]  # for each sequence, the places of its tokens in the row
    lasts: Tensor  # [sequences], the last token of each
    answer_at: Tensor  # [answer tokens], the token that predicts each of...
    targets: Tensor  # [answer tokens]
    predictors: Tensor  # the places of `answer_at`, each once
    rearrange: Callable[..., "Packed"]  # `pack`, with the same options

    def token_examples(self) -> np.ndarray:
        """[tokens]: see `MicroBatch.token_examples`."""
        examples = np.full(len(self.ids), -1)
        is_taken = np.zeros(len(self.ids), bool)
        for sequence, path in zip(self.sequences, self.paths, strict=True):
            owners = np.full(len(path), sequence.example)
            owners[: sequence.prefix_length] = -1
            owners[len(sequence.ids) - 1 :] = -1  # if the last token is in the row
            is_shared = is_taken[path] & (examples[path] != owners)
            examples[path] = np.where(is_shared, -1, owners)
            is_taken[path] = True
        return examples

    def block_of(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.blocks), places, side="right")

    def positions_used(self) -> tuple[int, int]:
        """(real, all) token positions. The difference is padding."""
        return max(int(path[-1]) for path in self.paths) + 1, len(self.ids)


def distinct_images(sequences: Sequence[Tokens]) -> list[ImageInput]:
    return list({image.key: image for sequence in sequences for image in sequence.images}.values())


def with_image_names(sequence: Tokens, images: list[ImageInput]) -> np.ndarray:
    """Two images' ids may be the same. So here an image's first one is -1 - its number."""
    numbers = {image.key: number for number, image in enumerate(images)}
    ids = sequence.ids.copy()
    ids[sequence.image_starts()] = [-1 - numbers[image.key] for image in sequence.images]
    return ids


def pack(
    sequences: Sequence[Tokens],
    images: list[ImageInput],
    keep_last: bool = False,
    pad_token: int | None = None,
    shares_text: bool = True,
    roots: Sequence[int | None] = (),
) -> Packed:
    """An answer's last token predicts nothing, so it is only a target, unless `keep_last`.

    With a `pad_token`, the row is padded to one of a few lengths, as CUDA graphs need. Without
    `shares_text`, two questions that start with the same words each get their own copy of them.
    Sequences with the same number in `roots` form a tree, and then each tree is a block.
    """
    inputs = [with_image_names(sequence, images) for sequence in sequences]
    trees: dict[str | int, list[int]] = {}
    for n, sequence in enumerate(sequences):
        if sequence.trains[-1] and not keep_last:
            inputs[n] = inputs[n][:-1]
        root = sequence.images[0].key if sequence.images else n
        if roots and roots[n] is not None:
            root = f"root {roots[n]}"
        trees.setdefault(root, []).append(n)

    paths = [np.zeros(0, np.int64)] * len(sequences)
    added: list[np.ndarray] = []  # the paths that add tokens, in the order of the row
    blocks: list[int] = []
    leads: list[int] = []
    length = 0
    for members in trees.values():
        tree_start = length
        members.sort(key=lambda n: inputs[n].tolist())  # neighbours share the most
        previous = path = np.zeros(0, np.int64)
        for n in members:
            shareable = inputs[n] if shares_text else inputs[n][: sequences[n].prefix_length]
            shared = common_length(previous, shareable)
            branch = length + np.arange(len(inputs[n]) - shared)
            path = paths[n] = np.concatenate([path[:shared], branch])
            if len(branch):
                added.append(path)
            length += len(branch)
            previous = shareable
        if roots or not blocks or blocks[-1] + length - tree_start > BLOCK:
            blocks.append(0)
            leads.append(len(inputs[members[0]]))
        blocks[-1] += length - tree_start

    if pad_token is not None:
        length = bucket(length + 1)
        blocks, leads = [length], [0]
    ids = np.full(length, pad_token or 0)
    ends = np.arange(length) + 1  # padding sees only itself
    named, types, depths = np.zeros((3, length), np.int64)
    for sequence, with_names, path in zip(sequences, inputs, paths, strict=True):
        ids[path] = sequence.ids[: len(path)]
        named[path] = with_names
        types[path] = sequence.types[: len(path)]
        depths[path] = np.arange(len(path))
        ends[path] = np.maximum(ends[path], path[-1] + 1)
    lasts = np.array([path[-1] for path in paths])
    answers = [np.flatnonzero(sequence.trains) for sequence in sequences]
    answer_at = joined([paths[n][places - 1] for n, places in enumerate(answers)])
    return Packed(
        ids=torch.tensor(ids),
        types=torch.tensor(types),
        depths=torch.tensor(depths),
        ends=torch.tensor(ends),
        blocks=blocks,
        leads=leads,
        runs=runs_of(added, length),
        image_order=(-1 - named[named < 0]).tolist(),
        sequences=tuple(sequences),
        paths=tuple(paths),
        lasts=torch.tensor(lasts),
        answer_at=answer_at,
        targets=joined([sequences[n].ids[places] for n, places in enumerate(answers)]),
        predictors=answer_at.unique(),
        rearrange=partial(pack, keep_last=keep_last, pad_token=pad_token, shares_text=shares_text),
    )


def bucket(length: int, step: int = 64) -> int:
    """Round up by at most an eighth, or to a multiple of `step`."""
    step = max(step, 2 ** (length.bit_length() - 4))
    return length + -length % step


def runs_of(paths: list[np.ndarray], length: int) -> Runs | None:
    query_starts = [0, *(int(path[-1]) + 1 for path in paths)]
    key_starts = [0, *np.cumsum([len(path) for path in paths]).tolist()]
    key_places = np.concatenate(paths)
    longest: int | None = max(map(len, paths))
    padding = length - query_starts[-1]
    if len(key_places) + padding > MOST_COPIES * length:
        return None

    if padding:  # it is one more run, with all the spare keys. Empty runs follow it
        keys = length * power_of_two((len(key_places) + padding) / length)
        key_places = np.pad(key_places, (0, keys - len(key_places)), constant_values=length - 1)
        more_runs = power_of_two(max(len(paths) + 1, 16)) - len(paths)
        query_starts += [length] * more_runs
        key_starts += [keys] * more_runs
        longest = None
    return Runs(
        torch.tensor(query_starts, dtype=torch.int32),
        torch.tensor(key_starts, dtype=torch.int32),
        torch.from_numpy(key_places),
        longest,
    )


def power_of_two(at_least: float) -> int:
    return 2 ** math.ceil(math.log2(at_least))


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
