"""The prompts of chat models, for images and for clips."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import jinja2
import numpy as np
from PIL import Image
from transformers.video_utils import VideoMetadata

from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.media.video import Clip, Frames
from vlm_ddp.inputs.prompts import ANSWER, FIXED, PROMPT, ImageInput, Piece, PromptEncoder, Tokens
from vlm_ddp.util.errors import BadRow, UserError

ANSWER_PARTS = 3  # in an outline: what leads up to an answer, its slot, and the end of the turn
# Tokens of an image or a clip that the template and one example image need not show.
IMAGE_TOKENS = re.compile(
    r"<row_\d+_col_\d+>|<global-img>|<fake_token_around_image>|<video>|<\|(vision|image|video)_\w+\|>"
)


class ChatEncoder(PromptEncoder):
    """The model's own chat template. An answer runs from the generation prompt through the end-of-turn token."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self.processor.chat_template:
            raise UserError(
                f"{self.config.name_or_path} has no chat template; use its instruction-tuned version"
            )
        added = self.tokenizer.added_tokens_decoder
        self.specials = {token.content: number for number, token in added.items() if token.special}
        self.outlines: dict[Any, list[tuple[str | int, int]]] = {}
        closing = self.outline(False, ("T",))[-1][0]
        self.stop = {
            int(self.tokenize([(str(closing), FIXED, False)])[0][-1]),
            self.tokenizer.eos_token_id,
        }

    @cached_property
    def control(self) -> set[int]:
        text = {"type": "text", "text": "x"}
        turns = [
            {"role": "user", "content": [{"type": "image"}, text]},
            {"role": "assistant", "content": [text]},
        ]
        frame = self.render(turns)
        with suppress(BadRow):  # not every template takes a system turn
            frame += self.render([turns[1] | {"role": "system"}, *turns])
        used = {*self.tokenizer(frame)["input_ids"], *self.largest_image.tokens}
        added = self.tokenizer.added_tokens_decoder
        own = {
            n
            for n, token in added.items()
            if (token.special and n in used) or IMAGE_TOKENS.fullmatch(token.content)
        }
        return super().control | own

    def page(self, image: Image.Image, key: str = "") -> ImageInput:
        # One image at a time: a batch would pad every image to the most tiles.
        inputs = self.processor(
            text=[self.processor.image_token],
            images=[[image]],
            add_special_tokens=False,
            return_tensors="pt",
        )
        grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else []
        pixels = inputs["pixel_values"]  # [tiles, 3, side, side]; for Qwen2-VL [patches, values]
        return ImageInput(
            key, inputs["input_ids"][0].tolist(), grid, pixels[0] if pixels.ndim == 5 else pixels
        )

    def clip(self, frames: Frames, key: str = "") -> ImageInput:
        if not hasattr(self.processor, "video_processor"):
            return super().clip(frames, key)
        ticks = [round(1000 * second) for second in frames.seconds]
        inputs = self.processor(
            text=[self.processor.video_token],
            videos=[np.array(frames.images)],
            video_metadata=[
                VideoMetadata(len(ticks), fps=1000, duration=frames.duration, frames_indices=ticks)
            ],
            do_sample_frames=False,
            add_special_tokens=False,
            return_tensors="pt",
        )
        ids = inputs["input_ids"][0]
        if "video_grid_thw" not in inputs:
            return ImageInput(key, ids.tolist(), [], inputs["pixel_values"][0])
        # Qwen2-VL's video token is only a place for features too, so from here on a clip is an image with a depth.
        return ImageInput(
            key,
            [self.image_token] * len(ids),
            inputs["video_grid_thw"][0].tolist(),
            inputs["pixel_values_videos"],
        )

    def render(self, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            text = self.processor.apply_chat_template(messages, tokenize=False, **options)
            return text.replace(
                getattr(self.processor, "video_token", "<video>"), self.processor.image_token
            )
        except jinja2.TemplateError as error:
            raise BadRow(f"the model's chat template refuses this conversation: {error}") from None

    def outline(self, system: bool, shapes: tuple[str, ...]) -> list[tuple[str | int, int]]:
        """The template's text around numbered slots, for turns shaped like "IVT": an image, a video, then text.

        Users' text never passes through the template, so it can't be mistaken for it.
        """
        if (system, shapes) in self.outlines:
            return self.outlines[system, shapes]
        slots, kinds = iter(range(2**31)), {"I": "image", "V": "video"}

        def message(role: str, shape: str) -> dict[str, Any]:
            parts = [
                {"type": "text", "text": f"\0{next(slots)}\0"} if c == "T" else {"type": kinds[c]}
                for c in shape
            ]
            return {"role": role, "content": parts}

        messages = [message("system", "T")] if system else []
        prompts = []
        for shape in shapes:
            messages.append(message("user", shape))
            prompts.append(self.render(messages, add_generation_prompt=True))
            messages.append(message("assistant", "T"))
        whole = self.render(messages)
        if whole.count("\0") != 2 * next(slots) or not all(map(whole.startswith, prompts)):
            raise BadRow("the model's chat template drops or rewrites a part of this conversation")
        parts = re.findall(rf"\0\d+\0|{re.escape(self.processor.image_token)}", whole)
        rendered = "".join("T" if part.startswith("\0") else "I" for part in parts)
        written = "T" * system + "".join(shape.replace("V", "I") + "T" for shape in shapes)
        if rendered != written:
            raise BadRow(
                "the model's chat template moves this conversation's images; put them first in their turn"
            )

        outline: list[tuple[str | int, int]] = []
        bos = self.tokenizer.bos_token
        if (
            bos
            and self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
            and not whole.startswith(bos)
        ):
            outline.append((bos, FIXED))
        done = 0
        for prompt in prompts:
            between = whole[done : len(prompt)].split("\0")
            outline += [
                (int(part), PROMPT) if n % 2 else (part, FIXED) for n, part in enumerate(between)
            ]
            lead, slot, rest = whole[len(prompt) :].split("\0", 2)
            # LLaVA's template has no end-of-turn token, and without one the model would never learn to stop.
            end = max(
                (token for token in self.specials if rest.startswith(token)), key=len, default=""
            )
            outline += [
                (lead, ANSWER),
                (int(slot), ANSWER),
                (end or self.tokenizer.eos_token, ANSWER),
            ]
            done = len(whole) - len(rest) + len(end)
        self.outlines[system, shapes] = outline
        return outline

    def slots(self, example: Example) -> tuple[list[list[Piece]], tuple[str, ...]]:
        """The text for each slot of the outline, and the shape of each of the user's turns."""
        slots: list[list[Piece]] = [[(example.system, PROMPT, True)]] if example.system else []
        shapes, media = [], iter(example.images)
        for question, answer in example.turns:
            shape = ""
            for text, kind, by_user in self.ask(question):
                for part in filter(None, re.split(f"({IMAGE})", text)):
                    if part == IMAGE:
                        shape += "V" if isinstance(next(media), Clip) else "I"
                    elif shape.endswith("T"):
                        slots[-1].append((part, kind, by_user))
                    else:
                        shape += "T"
                        slots.append([(part, kind, by_user)])
            shapes.append(shape)
            slots.append([(answer, ANSWER, True)])
        return slots, tuple(shapes)

    def check_shape(self, example: Example) -> None:
        self.outline(bool(example.system), self.slots(example)[1])

    def tokens(
        self, example: Example, pages: list[ImageInput], answered: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """(ids, kinds) of the whole conversation, however long, with its last answer if `answered`."""
        slots, shapes = self.slots(example)
        outline = self.outline(bool(example.system), shapes)
        if not answered:
            outline = outline[:-ANSWER_PARTS]
        mark = self.processor.image_token
        worded = (before + mark + after for before, _, after in map(self.split, pages))
        pieces: list[Piece] = []
        answer_parts = 0
        for slot, kind in outline:
            if isinstance(slot, int):
                new = slots[slot]
            else:
                new = [(re.sub(re.escape(mark), lambda _: next(worded), slot), kind, False)]
            if kind == ANSWER:
                if not answered or answer_parts // ANSWER_PARTS in example.untrained:
                    new = [
                        (text, PROMPT if by_user else FIXED, by_user) for text, _, by_user in new
                    ]
                answer_parts += 1
            pieces += new
        return self.with_images(*self.tokenize(pieces), pages)

    def encode(self, example: Example, pages: list[ImageInput]) -> list[Tokens]:
        """One sequence, which ends after the last answer that fits."""
        ids, kinds = self.tokens(example, pages, answered=True)
        whole = Tokens(ids, kinds == ANSWER, pages)
        if len(ids) <= self.max_length:
            return [whole]
        if self.cuts_questions:
            return [self.shortened(ids, kinds, pages)]
        fitting = [end for end in whole.answer_ends if end <= self.max_length]
        if not fitting:
            self.refuse_too_long(kinds[: whole.answer_ends[0]], pages)
            return []
        end = fitting[-1]
        image_tokens = np.cumsum([page.tokens.count(self.image_token) for page in pages])
        kept = np.count_nonzero(image_tokens <= np.count_nonzero(ids[:end] == self.image_token))
        return [Tokens(ids[:end], whole.trains[:end], pages[:kept], cut=len(ids) - end)]

    def encode_prompt(self, example: Example, pages: list[ImageInput], room: int) -> Tokens:
        ids, kinds = self.tokens(example, pages, answered=False)
        excess = (
            len(ids) + room - self.model_limit
            if len(ids) <= self.max_length
            else len(ids) - self.max_length
        )
        if excess > 0 and len(example.turns) > 1:  # `prompt` drops a turn instead
            return Tokens(ids, kinds == ANSWER, pages, cut=excess)
        return self.shortened(ids, kinds, pages, room)

    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        per_turn = len(self.template) + 2 * sum(
            len(str(part)) for part, _ in self.outline(False, ("IT",))
        )
        most = (
            index["images"].astype(np.int64) * self.most_tokens(clips) + index["turns"] * per_turn
        )
        return most + index["prompt_bytes"] + index["answer_bytes"] > self.max_length

    @property
    def max_images(self) -> int:
        return max(
            1, (self.max_length - 256) // len(self.largest_image.tokens)
        )  # 256 tokens are left for text
