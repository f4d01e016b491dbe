"""Chat models whose processor does something of its own. nets/families.py names their types."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from vlm_ddp.inputs.chat import ChatEncoder
from vlm_ddp.inputs.tokenizing import Piece
from vlm_ddp.inputs.tokens import MEDIA, ImageInput


class OneVisionEncoder(ChatEncoder):
    """LLaVA-OneVision cuts an image into tiles only if it is the example's only one."""

    def process(self, image: Image.Image, key: str = "") -> ImageInput:
        tiled = super().process(image, key)
        twice = self.run_processor(self.image_mark * 2, [image, image])
        whole = self.image_input(key + " whole", twice, image, twice["input_ids"].shape[1] // 2)
        whole.tensors = {name: tensor[:1] for name, tensor in whole.tensors.items()}
        return replace(tiled, among_others=replace(whole, source=None))

    def as_shown(self, images: list[ImageInput]) -> list[ImageInput]:
        if sum(image.among_others is not None for image in images) < 2:
            return images
        return [
            replace(image.among_others or image, source=image.source, will_recur=image.will_recur)
            for image in images
        ]


class OwnBosEncoder(ChatEncoder):
    """The processor adds the start token to any text, and so to an image's tokens too."""

    @cached_property
    def adds_bos(self) -> bool:
        return True

    def run_processor(self, text: str, sources: list[Any], **options: Any) -> Any:
        return super().run_processor(text, sources, **options | {"add_special_tokens": False})

    def image_input(self, *arguments: Any, **options: Any) -> ImageInput:
        image = super().image_input(*arguments, **options)
        if self.tokenizer.bos_token_id in image.tokens:
            place = image.tokens.index(self.tokenizer.bos_token_id)
            del image.tokens[place], image.types[place]
            image.placed -= 1
        return image


class Idefics2Encoder(ChatEncoder):
    """The processor puts a space between an image and a word."""

    def tokenize(self, pieces: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        spaced: list[Piece] = []
        for piece in pieces:
            if spaced and spaced[-1].kind == MEDIA and re.match(r"[^\s<]", piece.text):
                spaced.append(Piece(" "))
            if piece.text:
                spaced.append(piece)
        return super().tokenize(spaced)
