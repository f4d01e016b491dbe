"""Put many sequences into one row without padding, and keep them from seeing each other.

The sequences about one image form a tree: their common beginning stands once, and each continues as a branch.

    tokens     [ image image ][ q1 a1 ][ q2 a2 a2 ] [ image image ][ q3 a3 ]
    positions     0     1       2  3     2  3  4       0     1       2  3
    ends          7     7       4  4     7  7  7      11    11      11 11

A token is visible from itself up to its `end`, the first token that doesn't descend from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from vlm_ddp.inputs.prompts import ImageInput, Tokens

BLOCK = 256  # short trees share an attention call up to this many tokens; longer ones get their own


@dataclass
class Row:
    """What a decoder-only model takes."""

    ids: torch.Tensor  # [tokens]; -1 - n stands for row n of the batch's image features
    positions: torch.Tensor  # [tokens], or [3, tokens] for Qwen2-VL
    ends: torch.Tensor  # [tokens]
    blocks: list[int]  # lengths of the stretches that attention is computed within
    lasts: torch.Tensor  # [sequences], the last token of each
    answer_at: torch.Tensor  # [answer tokens], the token that predicts each of...
    targets: torch.Tensor  # [answer tokens]


@dataclass
class Padded:
    """What an encoder-decoder takes. Its encoder reads both ways, so questions can't share a prefix."""

    ids: torch.Tensor  # [sequences, tokens], with image features numbered as in `Row`
    real: torch.Tensor  # [sequences, tokens], false at padding
    labels: torch.Tensor  # [sequences, longest answer]
    answer_at: torch.Tensor  # [answer tokens], in the flattened labels
    targets: torch.Tensor  # [answer tokens]


def arrange(sequences: Sequence[Tokens], pages: list[ImageInput], config: Any) -> Row | Padded:
    """`pages` are those of the whole batch, in the order of their features."""
    if config.is_encoder_decoder:
        return pad(sequences, pages, config.image_token_id, config.text_config.pad_token_id)
    return pack(
        sequences,
        pages,
        config.image_token_id,
        getattr(config.vision_config, "spatial_merge_size", None),
    )


def distinct_images(sequences: Sequence[Tokens]) -> list[ImageInput]:
    return list({page.key: page for sequence in sequences for page in sequence.pages}.values())


def number_features(
    sequences: Sequence[Tokens], pages: list[ImageInput], image_token: int
) -> list[np.ndarray]:
    """Each sequence's ids, with every image token replaced by the number of its feature row."""
    rows, start = {}, 0
    for page in pages:
        rows[page.key] = np.arange(start, start := start + page.tokens.count(image_token))
    numbered = [sequence.ids.copy() for sequence in sequences]
    for ids, sequence in zip(numbered, sequences, strict=True):
        if sequence.pages:
            ids[ids == image_token] = -1 - np.concatenate(
                [rows[page.key] for page in sequence.pages]
            )
    return numbered


def pack(
    sequences: Sequence[Tokens], pages: list[ImageInput], image_token: int, merge: int | None = None
) -> Row:
    """`merge` is the side of the square of patches that makes one token, for models with 3D positions."""
    numbered = number_features(sequences, pages, image_token)
    # An answer's last token predicts nothing, so it is only a target.
    inputs = [
        ids[:-1] if sequence.trains[-1] else ids
        for ids, sequence in zip(numbered, sequences, strict=True)
    ]
    trees: dict[Any, list[int]] = {}
    for n, sequence in enumerate(sequences):
        trees.setdefault(sequence.pages[0].key if sequence.pages else n, []).append(n)

    ids, positions, paths, blocks = [], [], {}, [0]
    ends, length = np.zeros(sum(map(len, inputs)), np.int64), 0
    for members in trees.values():
        start, previous, path = length, np.zeros(0, np.int64), np.zeros(0, np.int64)
        for n in sorted(members, key=lambda n: inputs[n].tolist()):  # neighbours now share the most
            shared = common_length(previous, inputs[n])
            own = inputs[n][shared:]
            path = np.concatenate([path[:shared], np.arange(length, length := length + len(own))])
            ends[path], paths[n], previous = length, path, inputs[n]
            ids.append(own)
            positions.append(position_ids(inputs[n], sequences[n].pages, merge)[..., shared:])
        if blocks[-1] and blocks[-1] + length - start > BLOCK:
            blocks.append(0)
        blocks[-1] += length - start

    answers = [np.flatnonzero(sequence.trains) for sequence in sequences]
    return Row(
        ids=joined(ids),
        positions=joined(positions),
        ends=torch.from_numpy(ends[:length]),
        blocks=blocks,
        lasts=torch.tensor([paths[n][-1] for n in range(len(sequences))]),
        answer_at=joined([paths[n][at - 1] for n, at in enumerate(answers)]),
        targets=joined([sequences[n].ids[at] for n, at in enumerate(answers)]),
    )


def joined(arrays: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays, axis=-1))


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    shorter = min(len(a), len(b))
    return int(np.append(a[:shorter] != b[:shorter], True).argmax())


def position_ids(ids: np.ndarray, pages: list[ImageInput], merge: int | None) -> np.ndarray:
    """0, 1, 2 and so on. Qwen2-VL has three axes: image tokens count along each, and text resumes after the largest."""
    if merge is None:
        return np.arange(len(ids))
    parts, done, position = [], 0, 0
    for page in pages:
        text = int((ids[done:] < 0).argmax())
        grid = np.indices((page.grid[0], page.grid[1] // merge, page.grid[2] // merge)).reshape(
            3, -1
        )
        parts += [np.tile(np.arange(text), (3, 1)) + position, grid + position + text]
        done, position = done + text + grid.shape[1], position + text + int(grid.max()) + 1
    return np.concatenate([*parts, np.tile(np.arange(len(ids) - done), (3, 1)) + position], axis=1)


def sees(viewers: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """[viewers, tokens]: true where the token at index `viewer` may attend to the token."""
    return (torch.arange(len(ends), device=ends.device) <= viewers[:, None]) & (
        viewers[:, None] < ends
    )


def block_masks(row: Row) -> list[torch.Tensor]:
    masks, start = [], 0
    for ends in row.ends.split(row.blocks):
        masks.append(sees(torch.arange(len(ends), device=ends.device), ends - start))
        start += len(ends)
    return masks


def pad(
    sequences: Sequence[Tokens], pages: list[ImageInput], image_token: int, pad_token: int
) -> Padded:
    numbered = number_features(sequences, pages, image_token)
    prompts = [
        torch.from_numpy(ids[~sequence.trains])
        for ids, sequence in zip(numbered, sequences, strict=True)
    ]
    answers = [torch.from_numpy(sequence.ids[sequence.trains]) for sequence in sequences]
    width = max(1, *map(len, answers))
    labels = torch.stack(
        [torch.nn.functional.pad(answer, (0, width - len(answer)), value=-1) for answer in answers]
    )
    return Padded(
        ids=pad_sequence(prompts, batch_first=True, padding_value=pad_token),
        real=pad_sequence(
            [torch.ones(len(prompt), dtype=torch.bool) for prompt in prompts], batch_first=True
        ),
        labels=labels.where(labels >= 0, pad_token),
        answer_at=(labels.flatten() >= 0).nonzero()[:, 0],
        targets=torch.cat(answers),
    )
