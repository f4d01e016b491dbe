"""Put many sequences into one row without padding, and keep them from seeing each other.

The sequences about one image form a tree: their common beginning stands once, and each continues
as a branch.

    tokens     [ image image ][ q1 a1 ][ q2 a2 a2 ] [ image image ][ q3 a3 ]
    positions     0     1       2  3     2  3  4       0     1       2  3
    ends          7     7       4  4     7  7  7      11    11      11 11

A token is visible from itself up to its `end`, the first token that doesn't descend from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PretrainedConfig

from vlm_ddp.inputs.prompts import ImageInput, Tokens

BLOCK = 256  # short trees share an attention call up to this many tokens


@dataclass
class Packed:
    """What a decoder-only model takes."""

    ids: Tensor  # [tokens]; -1 - n stands for row n of the batch's image features
    positions: Tensor  # [tokens], or [3, tokens] for Qwen2-VL
    ends: Tensor  # [tokens]
    blocks: list[int]  # lengths of the stretches that attention is computed within
    lasts: Tensor  # [sequences], the last token of each
    answer_at: Tensor  # [answer tokens], the token that predicts each of...
    targets: Tensor  # [answer tokens]

    def positions_used(self) -> tuple[int, int]:
        """(real, all) token positions. The difference is padding."""
        return len(self.ids), len(self.ids)


@dataclass
class Padded:
    """What an encoder-decoder takes. Its encoder reads both ways, so nothing can be shared."""

    ids: Tensor  # [sequences, tokens], with image features numbered as in `Packed`
    real: Tensor  # [sequences, tokens], false at padding
    labels: Tensor  # [sequences, longest answer]
    answer_at: Tensor  # [answer tokens], in the flattened labels
    targets: Tensor  # [answer tokens]

    def positions_used(self) -> tuple[int, int]:
        return int(self.real.sum()) + len(self.targets), self.ids.numel() + self.labels.numel()


def arrange(
    sequences: Sequence[Tokens], images: list[ImageInput], config: PretrainedConfig
) -> Packed | Padded:
    """`images` are those of the whole batch, in the order of their features."""
    if config.is_encoder_decoder:
        return pad(sequences, images, config.image_token_id, config.text_config.pad_token_id)
    merge = getattr(config.vision_config, "spatial_merge_size", None)
    return pack(sequences, images, config.image_token_id, merge)


def distinct_images(sequences: Sequence[Tokens]) -> list[ImageInput]:
    return list({image.key: image for sequence in sequences for image in sequence.images}.values())


def number_features(
    sequences: Sequence[Tokens], images: list[ImageInput], image_token: int
) -> list[np.ndarray]:
    """Each sequence's ids, with every image token replaced by -1 - the row of its feature."""
    rows, start = {}, 0
    for image in images:
        count = image.tokens.count(image_token)
        rows[image.key] = np.arange(start, start + count)
        start += count
    numbered = []
    for sequence in sequences:
        ids = sequence.ids.copy()
        if sequence.images:
            its_rows = np.concatenate([rows[image.key] for image in sequence.images])
            ids[ids == image_token] = -1 - its_rows
        numbered.append(ids)
    return numbered


def pack(
    sequences: Sequence[Tokens],
    images: list[ImageInput],
    image_token: int,
    merge: int | None = None,  # for 3D positions: the side of the square of patches in one token
) -> Packed:
    inputs = number_features(sequences, images, image_token)
    trees: dict[str | int, list[int]] = {}
    for n, sequence in enumerate(sequences):
        if sequence.trains[-1]:  # an answer's last token predicts nothing, so it is only a target
            inputs[n] = inputs[n][:-1]
        root = sequence.images[0].key if sequence.images else n
        trees.setdefault(root, []).append(n)

    ids, positions, blocks = [], [], [0]
    paths: dict[int, np.ndarray] = {}  # for each sequence, the places of its tokens in the row
    ends = np.zeros(sum(map(len, inputs)), np.int64)
    length = 0
    for members in trees.values():
        tree_start = length
        previous = path = np.zeros(0, np.int64)
        for n in sorted(members, key=lambda n: inputs[n].tolist()):  # neighbours share the most
            shared = common_length(previous, inputs[n])
            branch = inputs[n][shared:]
            path = np.concatenate([path[:shared], length + np.arange(len(branch))])
            length += len(branch)
            ends[path] = length
            ids.append(branch)
            positions.append(position_ids(inputs[n], sequences[n].images, merge)[..., shared:])
            paths[n] = path
            previous = inputs[n]
        if blocks[-1] and blocks[-1] + length - tree_start > BLOCK:
            blocks.append(0)
        blocks[-1] += length - tree_start

    answers = [np.flatnonzero(sequence.trains) for sequence in sequences]
    return Packed(
        ids=joined(ids),
        positions=joined(positions),
        ends=torch.from_numpy(ends[:length]),
        blocks=blocks,
        lasts=torch.tensor([paths[n][-1] for n in range(len(sequences))]),
        answer_at=joined([paths[n][places - 1] for n, places in enumerate(answers)]),
        targets=joined([sequences[n].ids[places] for n, places in enumerate(answers)]),
    )


def joined(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, axis=-1))


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    shorter = min(len(a), len(b))
    differences = np.flatnonzero(a[:shorter] != b[:shorter])
    return int(differences[0]) if len(differences) else shorter


def position_ids(ids: np.ndarray, images: list[ImageInput], merge: int | None) -> np.ndarray:
    """0, 1, 2 and so on. Qwen2-VL has three axes: image tokens count along each of them, and text
    goes on after the largest."""
    if merge is None:
        return np.arange(len(ids))
    parts, done, position = [], 0, 0
    for image in images:
        text = int((ids[done:] < 0).argmax())
        depth, height, width = image.grid
        grid = np.indices((depth, height // merge, width // merge)).reshape(3, -1)
        parts += [np.tile(np.arange(text), (3, 1)) + position, grid + position + text]
        done += text + grid.shape[1]
        position += text + int(grid.max()) + 1
    parts.append(np.tile(np.arange(len(ids) - done), (3, 1)) + position)
    return np.concatenate(parts, axis=1)


def sees(viewers: Tensor, ends: Tensor) -> Tensor:
    """[viewers, tokens]: true where the token at the place `viewer` may attend to the token."""
    tokens = torch.arange(len(ends), device=ends.device)
    return (tokens <= viewers[:, None]) & (viewers[:, None] < ends)


def block_masks(row: Packed) -> list[Tensor]:
    masks, start = [], 0
    for ends in row.ends.split(row.blocks):
        masks.append(sees(torch.arange(len(ends), device=ends.device), ends - start))
        start += len(ends)
    return masks


def pad(
    sequences: Sequence[Tokens], images: list[ImageInput], image_token: int, pad_token: int
) -> Padded:
    prompts, answers = [], []
    for ids, sequence in zip(
        number_features(sequences, images, image_token), sequences, strict=True
    ):
        prompts.append(torch.from_numpy(ids[~sequence.trains]))
        answers.append(torch.from_numpy(ids[sequence.trains]))
    width = max(1, *map(len, answers))
    labels = torch.stack([F.pad(answer, (0, width - len(answer)), value=-1) for answer in answers])
    is_real = [torch.ones(len(prompt), dtype=torch.bool) for prompt in prompts]
    return Padded(
        ids=pad_sequence(prompts, batch_first=True, padding_value=pad_token),
        real=pad_sequence(is_real, batch_first=True),
        labels=labels.where(labels >= 0, pad_token),
        answer_at=(labels.flatten() >= 0).nonzero()[:, 0],
        targets=torch.cat(answers),
    )
