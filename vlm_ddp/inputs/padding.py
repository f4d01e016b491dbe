"""Put sequences into a padded batch, one row each, for every level but `prefix`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_ddp.inputs.packing import bucket
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.tokens import ImageInput, Tokens

type Side = Literal["left", "right"]  # where the padding goes


@dataclass
class Padded:
    ids: Tensor  # [sequences, tokens]; for an encoder-decoder, without the answers
    real: Tensor  # [sequences, tokens], false at padding
    types: Tensor  # [sequences, tokens], as the processor marks image tokens
    decoder_ids: Tensor | None  # [sequences, longest answer], for an encoder-decoder
    image_order: list[int]  # the batch's images, as they occur row after row
    answer_at: Tensor  # [answer tokens], the place in the flattened output that predicts each of...
    targets: Tensor  # [answer tokens]
    tail: int  # so many of the last columns hold all of `answer_at`
    sequences: tuple[Tokens, ...]
    rearrange: Callable[..., "Padded"]  # `pad`, in the same style
    media: dict[str, Tensor] = field(default_factory=dict)  # at `whole`: the processor's tensors

    def token_examples(self) -> np.ndarray:
        """[sequences, tokens]: see `MicroBatch.token_examples`."""
        examples = np.full(self.ids.shape, -1)
        for row, sequence in zip(examples, self.sequences, strict=True):
            length = len(sequence.ids) - 1 if self.decoder_ids is None else (~sequence.trains).sum()
            row[sequence.prefix_length : length] = sequence.example
        return examples

    def positions_used(self) -> tuple[int, int]:
        if self.decoder_ids is None:
            return int(self.real.sum()), self.ids.numel()
        return int(self.real.sum()) + len(self.targets), self.ids.numel() + self.decoder_ids.numel()


@dataclass(frozen=True)
class Style:
    pad_token: int
    side: Side
    decoder_start: int | None  # of an encoder-decoder
    marks_answers: bool  # the token types mark the answer, not the images
    model_limit: int
    buckets: bool  # the rows are padded to one of a few widths, as CUDA graphs need

    @classmethod
    def of(cls, encoder: PromptEncoder, for_generation: bool, buckets: bool) -> "Style":
        two_stacks = encoder.config.is_encoder_decoder
        return cls(
            pad_token=encoder.pad_token,
            # A decoder-only model continues the last column, so its prompts must all end there.
            side="left" if for_generation and not two_stacks else "right",
            decoder_start=encoder.decoder_start if two_stacks else None,
            marks_answers=encoder.marks_answers,
            model_limit=encoder.model_limit,
            buckets=buckets,
        )


def pad(sequences: Sequence[Tokens], images: list[ImageInput], style: Style) -> Padded:
    two_stacks = style.decoder_start is not None

    def stacked(rows: list[np.ndarray], filler: int) -> Tensor:
        tensor = pad_sequence([torch.from_numpy(row) for row in rows], True, filler, style.side)
        if style.buckets:
            width = tensor.shape[1]
            padded_width = min(bucket(width + 1), max(width, style.model_limit))
            tensor = F.pad(tensor, (0, padded_width - width), value=filler)
        return tensor

    def inputs(values: list[np.ndarray], filler: int) -> Tensor:
        if two_stacks:
            values = [row[~s.trains] for row, s in zip(values, sequences, strict=True)]
        return stacked(values, filler)

    answers = [sequence.ids[sequence.trains] for sequence in sequences]
    decoder_ids = None
    if style.decoder_start is not None:
        # The decoder reads the start token and all of an answer but its last token.
        shifted = [np.append(style.decoder_start, answer[:-1]) for answer in answers]
        decoder_ids = stacked(shifted, style.pad_token)
        predicts = torch.arange(decoder_ids.shape[1]) < torch.tensor([[len(a)] for a in answers])
    else:
        is_answer = stacked([sequence.trains for sequence in sequences], False)
        predicts = F.pad(is_answer[:, 1:], (0, 1))

    types = [s.trains.astype(np.int64) if style.marks_answers else s.types for s in sequences]
    numbers = {image.key: number for number, image in enumerate(images)}
    return Padded(
        ids=inputs([sequence.ids for sequence in sequences], style.pad_token),
        real=inputs([np.ones(len(sequence.ids), bool) for sequence in sequences], False),
        types=inputs(types, 0),
        decoder_ids=decoder_ids,
        image_order=[numbers[image.key] for sequence in sequences for image in sequence.images],
        answer_at=predicts.flatten().nonzero()[:, 0],
        targets=torch.from_numpy(np.concatenate(answers)),
        tail=predicts.shape[1] - int(predicts.any(0).int().argmax()),
        sequences=tuple(sequences),
        rearrange=partial(pad, style=style),
    )


def media_tensors(
    sequences: Sequence[Tokens], encoder: PromptEncoder, side: Side
) -> dict[str, Tensor]:
    """What the processor would give for these sequences. They all have one `layout`."""
    images = [image for sequence in sequences for image in sequence.images]
    if not images:
        return {}
    if len(sequences[0].images) > 1:  # only the processor knows how to join an example's images
        of_one = encoder.media_of(encoder.process_together(sequences[0].images))
        return {name: torch.cat([value] * len(sequences)) for name, value in of_one.items()}
    tensors = {
        name: torch.cat([image.tensors[name] for image in images]) for name in images[0].tensors
    }
    for name in images[0].marks:
        tensors[name] = pad_sequence([marks_for(s, name) for s in sequences], True, 0, side)
    return tensors


def marks_for(sequence: Tokens, name: str) -> Tensor:
    """Zeros before the image, then the image's own rows. The last of them is that of any text."""
    (image,) = sequence.images
    rows = image.marks[name]
    start = int(sequence.image_starts()[0]) - image.start if image.placed else 0
    places = (torch.arange(len(sequence.ids)) - start).clamp(max=len(rows) - 1)
    marks = rows[places.clamp(min=0)]
    marks[places < 0] = 0
    return marks


def layout(images: list[ImageInput]) -> object:
    """At the level `whole`, examples share a micro-batch if this is the same for them."""
    if len(images) == 1:
        return {name: tensor.shape[1:] for name, tensor in images[0].tensors.items()}
    return [image.key for image in images]
