"""From an example to token ids: what every prompt format has in common."""

import inspect
from abc import abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PretrainedConfig, ProcessorMixin

from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.inputs import tokenizing
from vlm_ddp.inputs.image_encoder import ImageEncoder
from vlm_ddp.inputs.length_limit import NO_LIMIT, LengthLimit
from vlm_ddp.inputs.tokenizing import Piece
from vlm_ddp.inputs.tokens import MEDIA, PROMPT, ImageInput, Tokens
from vlm_ddp.util.errors import BadRow

# Flags that a checkpoint keeps.
REMEMBERED = ("prompt_template", "max_length", "image_fit", "video_frames", "longest_edge")
SPARE_TOKENS = 128  # that a prompt which fills the model gives up to its answer


class PromptEncoder(ImageEncoder):
    """Knows the processor but not the weights, so it is cheap enough for loader workers."""

    default_template = "{question}"
    stop: set[int]  # token ids that end an answer
    vocabulary = 0  # the number of tokens, if some are new to the model
    marks_answers = False  # the token types mark the answer, not the images

    def __init__(
        self, processor: ProcessorMixin, config: PretrainedConfig, settings: dict[str, Any]
    ) -> None:
        """`settings` are those of the flags in `REMEMBERED` that have a value."""
        super().__init__(processor, config, settings)
        mark = getattr(processor, "image_placeholder_token", getattr(processor, "image_token", ""))
        self.image_mark = str(mark or "")  # stands for an image in a text
        model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        arguments = inspect.signature(model_class.forward).parameters
        self.wants_token_types = "mm_token_type_ids" in arguments
        pixels = arguments.get("pixel_values")
        self.requires_pixels = pixels is not None and pixels.default is pixels.empty
        self.pad_token: int = self.tokenizer.pad_token_id or 0
        self.template: str = settings.get("prompt_template", self.default_template)

        text_config = config.get_text_config()
        # A mixture of experts with this set adds a loss, which counts every token.
        self.balances_experts = bool(getattr(text_config, "output_router_logits", False))
        self.model_limit: int = getattr(text_config, "max_position_embeddings", None) or NO_LIMIT
        self.max_length: int = settings.get("max_length", self.model_limit)
        self.limit = LengthLimit(self.max_length, self.model_limit)

    def settings(self) -> dict[str, Any]:
        values = (self.template, self.max_length, self.image_fit, self.frames, self.longest_edge)
        return dict(zip(REMEMBERED, values, strict=True))

    @cached_property
    def control(self) -> set[int]:
        """The ids that frame a turn or stand for an image. Users' text never becomes one of them.

        A model's other added tokens, such as <loc_12> or <doctag>, are its words like any others.
        """
        tokenizer = self.tokenizer
        named = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)
        return {token for token in (self.image_token, *named) if token is not None}

    @cached_property
    def any_control_token(self) -> str:
        """Holds an image's place while a text is tokenized."""
        token = min(self.control) if self.image_token is None else self.image_token
        return str(self.tokenizer.convert_ids_to_tokens(token) or self.tokenizer.eos_token)

    @property
    def decoder_start(self) -> int:
        for config in (self.config, self.config.get_text_config(decoder=True)):
            if getattr(config, "decoder_start_token_id", None) is not None:
                return int(config.decoder_start_token_id)
        return int(self.tokenizer.bos_token_id)

    @property
    def takes_text_alone(self) -> bool:
        """A model does if it puts features in the place of tokens. Others may need an image."""
        if self.requires_pixels or self.largest_image.marks:
            return False
        return self.image_token in self.largest_image.tokens

    @abstractmethod
    def process_together(self, images: list[ImageInput]) -> Any:
        """The processor's output for several images of one example."""

    @abstractmethod
    def processor_inputs(self, example: Example, images: list[ImageInput]) -> Any:
        """The example's prompt as the processor itself makes it. None if it can't be asked."""

    @abstractmethod
    def encode(self, example: Example, images: list[ImageInput]) -> list[Tokens]:
        """The sequences to train on. A turn that doesn't fit whole is left out."""

    @abstractmethod
    def encode_prompt(self, example: Example, images: list[ImageInput], room: int) -> Tokens: ...

    def prompt(self, example: Example, images: list[ImageInput], room: int = 1) -> Tokens:
        """What the last answer is generated from. If it is too long, the oldest turns go first."""
        room = min(room, SPARE_TOKENS)
        prompt = self.encode_prompt(example, images, room)
        excess = prompt.cut
        while prompt.cut and len(example.turns) > 1:
            example = example.without_first_turn()
            prompt = self.encode_prompt(example, images, room)
        prompt.cut = excess
        return prompt

    def room_after(self, prompt: Tokens) -> int:
        """The tokens that an answer can have before the model runs out of positions."""
        used = 2 if self.config.is_encoder_decoder else len(prompt.ids)  # a decoder starts afresh
        return max(1, self.model_limit - used)

    def check_shape(self, example: Example) -> None:
        """Refuse a conversation that the prompt format can't hold as it is written."""
        model = f"a {self.config.model_type} model"
        if not example.images and not self.takes_text_alone:
            raise BadRow(f"it has no image, and {model} needs one")
        if len(example.images) > 1 and self.largest_image.marks:
            raise BadRow(f"it has {len(example.images)} images, and {model} takes 1")

    @abstractmethod
    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        """For each entry of a dataset's index, whether it has to be tokenized to tell."""

    @property
    def max_images(self) -> int:
        if self.largest_image.marks:
            return 1
        for_text = 256
        return max(1, (self.max_length - for_text) // self.most_tokens(clips=False))

    def decode(self, ids: list[int]) -> str:
        words = [token for token in ids if token not in self.control]
        return self.tokenizer.decode(words, clean_up_tokenization_spaces=False).strip()

    def turns_that_fit(self, example: Example) -> int:
        def count(images: list[ImageInput]) -> int:
            return sum(len(sequence.answer_ends) for sequence in self.encode(example, images))

        largest = [
            self.largest_clip if isinstance(media, Clip) else self.largest_image
            for media in example.images
        ]
        with suppress(BadRow):
            if count(largest) == example.trained_turns:
                return example.trained_turns
        return count([self.open(media) for media in example.images])  # they may take fewer tokens

    def pieces_for(self, image: ImageInput) -> list[Piece]:
        before = self.tokenizer.decode(image.tokens[: image.start])
        after = self.tokenizer.decode(image.tokens[image.start + image.placed :])
        return [Piece(before), Piece(self.any_control_token, MEDIA), Piece(after)]

    def ask(self, question: str) -> list[Piece]:
        """A question inside the prompt template. Leading images stay in front of it."""
        before, _, after = self.template.partition("{question}")
        words = question.lstrip(IMAGE)
        leading_images = question[: len(question) - len(words)]
        return [Piece(leading_images), Piece(before), Piece(words, PROMPT, True), Piece(after)]

    def tokenize(self, pieces: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        # A template's own text is tokenized to find the control ids, before they are known.
        has_users_text = any(piece.by_user for piece in pieces)
        control = self.control if has_users_text else set()
        return tokenizing.tokenize(self.tokenizer, pieces, control)
