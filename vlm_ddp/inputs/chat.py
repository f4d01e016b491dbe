"""The prompts of chat models, for images and for clips."""

import itertools
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image
from transformers import PretrainedConfig, ProcessorMixin
from transformers.video_utils import VideoMetadata

from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.media.video import Clip, Frames
from vlm_ddp.inputs.prompts import ANSWER, FIXED, PROMPT, ImageInput, Piece, PromptEncoder, Tokens
from vlm_ddp.util.errors import BadRow, UserError

# Tokens of an image or a clip that the template and one example image need not show.
IMAGE_TOKENS = re.compile(
    r"<row_\d+_col_\d+>|<global-img>|<fake_token_around_image>|<video>|<\|(vision|image|video)_\w+\|>"
)


class Turn(NamedTuple):
    """The template's text for one question and its answer. An int stands for the user's text."""

    prompt: list[str | int]
    lead: str  # between the generation prompt and the answer, such as a space
    end: str  # the end-of-turn token


class ChatEncoder(PromptEncoder):
    """The model's own chat template.

    An answer runs from the generation prompt to its turn's end.
    """

    def __init__(
        self, processor: ProcessorMixin, config: PretrainedConfig, settings: dict[str, Any]
    ) -> None:
        super().__init__(processor, config, settings)
        if not processor.chat_template:
            raise UserError(
                f"{config.name_or_path} has no chat template; use its instruction-tuned version"
            )
        self.outlines: dict[tuple[bool, tuple[str, ...]], list[Turn]] = {}
        (turn,) = self.outline(False, ("T",))
        self.stop = {int(self.tokenize([Piece(turn.end)])[0][-1]), self.tokenizer.eos_token_id}

    @cached_property
    def control(self) -> set[int]:
        text = {"type": "text", "text": "x"}
        user = {"role": "user", "content": [{"type": "image"}, text]}
        reply = {"role": "assistant", "content": [text]}
        frame = self.render([user, reply])
        with suppress(BadRow):  # not every template takes a system turn
            frame += self.render([{"role": "system", "content": [text]}, user, reply])
        used = {*self.tokenizer(frame)["input_ids"], *self.largest_image.tokens}
        control = set(super().control)
        for number, token in self.tokenizer.added_tokens_decoder.items():
            if (token.special and number in used) or IMAGE_TOKENS.fullmatch(token.content):
                control.add(number)
        return control

    def process(self, image: Image.Image, key: str = "") -> ImageInput:
        # One image at a time: a batch would pad every image to the most tiles.
        inputs = self.processor(
            text=[self.processor.image_token],
            images=[[image]],
            add_special_tokens=False,
            return_tensors="pt",
        )
        grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else []
        pixels = inputs["pixel_values"]  # for Qwen2-VL [patches, values]
        if pixels.ndim == 5:
            pixels = pixels[0]  # [tiles, 3, side, side]
        return ImageInput(key, inputs["input_ids"][0].tolist(), grid, pixels)

    def process_clip(self, frames: Frames, key: str = "") -> ImageInput:
        if not hasattr(self.processor, "video_processor"):
            return super().process_clip(frames, key)
        ticks = [round(1000 * second) for second in frames.seconds]
        metadata = VideoMetadata(
            len(ticks), fps=1000, duration=frames.duration, frames_indices=ticks
        )
        inputs = self.processor(
            text=[self.processor.video_token],
            videos=[np.array(frames.images)],
            video_metadata=[metadata],
            do_sample_frames=False,
            add_special_tokens=False,
            return_tensors="pt",
        )
        ids = inputs["input_ids"][0]
        if "video_grid_thw" not in inputs:
            return ImageInput(key, ids.tolist(), [], inputs["pixel_values"][0])
        # Qwen2-VL's video token only holds a place too, so a clip is an image with a depth.
        grid = inputs["video_grid_thw"][0].tolist()
        return ImageInput(key, [self.image_token] * len(ids), grid, inputs["pixel_values_videos"])

    def render(self, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            text = self.processor.apply_chat_template(messages, tokenize=False, **options)
        except jinja2.TemplateError as error:
            raise BadRow(f"the model's chat template refuses this conversation: {error}") from None
        video_token = getattr(self.processor, "video_token", "<video>")
        return text.replace(video_token, self.processor.image_token)

    def outline(self, has_system: bool, shapes: tuple[str, ...]) -> list[Turn]:
        """The template's text around numbered slots. "IVT" is a turn of image, video and text.

        Users' text never passes through the template, so it can't be mistaken for it.
        """
        if (has_system, shapes) not in self.outlines:
            self.outlines[has_system, shapes] = self.make_outline(has_system, shapes)
        return self.outlines[has_system, shapes]

    def make_outline(self, has_system: bool, shapes: tuple[str, ...]) -> list[Turn]:
        slot_numbers = itertools.count()

        def message(role: str, shape: str) -> dict[str, Any]:
            parts = []
            for letter in shape:
                if letter == "T":
                    parts.append({"type": "text", "text": f"\0{next(slot_numbers)}\0"})
                else:
                    parts.append({"type": "image" if letter == "I" else "video"})
            return {"role": role, "content": parts}

        messages = [message("system", "T")] if has_system else []
        prompts = []
        for shape in shapes:
            messages.append(message("user", shape))
            prompts.append(self.render(messages, add_generation_prompt=True))
            messages.append(message("assistant", "T"))
        whole = self.render(messages)
        if whole.count("\0") != 2 * next(slot_numbers) or not all(map(whole.startswith, prompts)):
            raise BadRow("the model's chat template drops or rewrites a part of this conversation")
        written = ("T" if has_system else "") + "".join(shape + "T" for shape in shapes)
        self.check_order(whole, written.replace("V", "I"))

        turns, done = [], 0
        for prompt in prompts:
            parts = whole[done : len(prompt)].split("\0")
            lead, _, rest = whole[len(prompt) :].split("\0", 2)
            end = self.special_at_start(rest)
            with_slots = [int(part) if n % 2 else part for n, part in enumerate(parts)]
            # LLaVA's template has no end-of-turn token. Without one, a model never learns to stop.
            turns.append(Turn(with_slots, lead, end or self.tokenizer.eos_token))
            done = len(whole) - len(rest) + len(end)
        bos = self.tokenizer.bos_token
        adds_bos = bos and self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        if adds_bos and not whole.startswith(bos):
            turns[0].prompt.insert(0, bos)
        return turns

    def check_order(self, whole: str, written: str) -> None:
        parts = re.findall(rf"\0\d+\0|{re.escape(self.processor.image_token)}", whole)
        if "".join("T" if part.startswith("\0") else "I" for part in parts) != written:
            raise BadRow(
                "the model's chat template moves this conversation's images; put them first in "
                "their turn"
            )

    def special_at_start(self, text: str) -> str:
        tokens = self.tokenizer.added_tokens_decoder.values()
        found = [
            token.content for token in tokens if token.special and text.startswith(token.content)
        ]
        return max(found, key=len, default="")

    def slots(self, example: Example) -> tuple[list[list[Piece]], tuple[str, ...]]:
        """The text for each slot of the outline, and the shape of each of the user's turns."""
        slots = [[Piece(example.system, PROMPT, True)]] if example.system else []
        shapes, media = [], iter(example.images)
        for question, answer in example.turns:
            shape = ""
            for piece in self.ask(question):
                for part in filter(None, re.split(f"({IMAGE})", piece.text)):
                    if part == IMAGE:
                        shape += "V" if isinstance(next(media), Clip) else "I"
                    elif shape.endswith("T"):
                        slots[-1].append(piece._replace(text=part))
                    else:
                        shape += "T"
                        slots.append([piece._replace(text=part)])
            shapes.append(shape)
            slots.append([Piece(answer, ANSWER, True)])
        return slots, tuple(shapes)

    def check_shape(self, example: Example) -> None:
        self.outline(bool(example.system), self.slots(example)[1])

    def tokens(
        self, example: Example, images: list[ImageInput], answered: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """(ids, kinds) of the whole conversation, with its last answer only if `answered`."""
        slots, shapes = self.slots(example)
        mark = self.processor.image_token
        with_their_words = (before + mark + after for before, _, after in map(self.split, images))
        pieces: list[Piece] = []
        for number, turn in enumerate(self.outline(bool(example.system), shapes)):
            for part in turn.prompt:
                if isinstance(part, int):
                    pieces += slots[part]
                else:
                    text = re.sub(re.escape(mark), lambda _: next(with_their_words), part)
                    pieces.append(Piece(text))
            if not answered and number == len(example.turns) - 1:
                break
            trains = answered and number not in example.untrained
            frame, words = (ANSWER, ANSWER) if trains else (FIXED, PROMPT)
            answer = Piece(example.turns[number][1], words, True)
            pieces += [Piece(turn.lead, frame), answer, Piece(turn.end, frame)]
        return self.with_images(*self.tokenize(pieces), images)

    def encode(self, example: Example, images: list[ImageInput]) -> list[Tokens]:
        """One sequence, which ends after the last answer that fits."""
        ids, kinds = self.tokens(example, images, answered=True)
        whole = Tokens(ids, kinds == ANSWER, images)
        if len(ids) <= self.max_length:
            return [whole]
        if self.cuts_questions:
            return [self.shortened(ids, kinds, images)]
        fitting = [end for end in whole.answer_ends if end <= self.max_length]
        if not fitting:
            self.refuse_too_long(kinds[: whole.answer_ends[0]], images)
            return []
        end = fitting[-1]
        image_tokens = np.cumsum([image.tokens.count(self.image_token) for image in images])
        kept = np.count_nonzero(image_tokens <= np.count_nonzero(ids[:end] == self.image_token))
        return [Tokens(ids[:end], whole.trains[:end], images[:kept], cut=len(ids) - end)]

    def encode_prompt(self, example: Example, images: list[ImageInput], room: int) -> Tokens:
        ids, kinds = self.tokens(example, images, answered=False)
        excess = max(len(ids) - self.max_length, len(ids) + room - self.model_limit)
        if excess > 0 and len(example.turns) > 1:  # `prompt` drops a turn instead
            return Tokens(ids, kinds == ANSWER, images, cut=excess)
        return self.shortened(ids, kinds, images, room)

    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        (turn,) = self.outline(False, ("IT",))
        frame = "".join(map(str, turn.prompt)) + turn.lead + turn.end
        per_turn = len(self.template) + 2 * len(frame)
        most = (
            index["images"].astype(np.int64) * self.most_tokens(clips) + index["turns"] * per_turn
        )
        return most + index["prompt_bytes"] + index["answer_bytes"] > self.max_length

    @property
    def max_images(self) -> int:
        for_text = 256
        return max(1, (self.max_length - for_text) // len(self.largest_image.tokens))
