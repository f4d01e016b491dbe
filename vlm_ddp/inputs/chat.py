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
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.tokenizing import Piece, with_images
from vlm_ddp.inputs.tokens import ANSWER, FIXED, PROMPT, SYSTEM, ImageInput, Tokens
from vlm_ddp.util.errors import BadRow, UserError

# Tokens of an image or a clip that the template and one example image need not show.
IMAGE_TOKENS = re.compile(
    r"<row_\d+_col_\d+>|<global-img>|<fake_token_around_image>|<video>|<\|(vision|image|video)_\w+\|>"
)


type Parts = list[str | int]  # the template's text, where an int stands for a text of the user's


class Turn(NamedTuple):
    """The template's text for one question and its answer."""

    prompt: Parts
    lead: str  # between the generation prompt and the answer, such as a space
    end: str  # through the end-of-turn token


class Outline(NamedTuple):
    turns: list[Turn]
    for_generation: Parts  # a template may write earlier turns differently there


class ChatEncoder(PromptEncoder):
    """The model's own chat template.

    An answer runs from the generation prompt to the end of its turn. Thinking is turned off where
    the template has a switch for it, since the answers hold no reasoning.
    """

    def __init__(
        self, processor: ProcessorMixin, config: PretrainedConfig, settings: dict[str, Any]
    ) -> None:
        super().__init__(processor, config, settings)
        if not self.image_mark:
            raise UserError(f"the processor of this {config.model_type} model has no image token")
        template = str(processor.chat_template)
        self.options = {"enable_thinking": False} if "enable_thinking" in template else {}
        self.image_mark = self.with_neighbours(self.image_mark, "image")
        video_mark = str(getattr(processor, "video_token", None) or "<video>")
        self.video_mark = self.with_neighbours(video_mark, "video")
        self.marks = re.compile(f"{re.escape(self.image_mark)}|{re.escape(self.video_mark)}")
        self.thinks = "</think>" in template
        spaced = {"role": "user", "content": [{"type": "text", "text": "\t\0\t"}]}
        self.trims = "\t\0\t" not in self.render([spaced])  # the white space around each text
        self.outlines: dict[tuple[bool, tuple[str, ...]], Outline] = {}
        # LLaVA's template has no end-of-turn token. Without one, a model never learns to stop.
        self.usual_end: str = self.tokenizer.eos_token
        with suppress(BadRow):  # GLM's answers end where the next turn starts
            self.usual_end = self.make_outline(False, ("T", "T")).turns[0].end
        (turn,) = self.outline(False, ("T",)).turns
        self.lead = turn.lead.strip()
        self.stop = {int(self.tokenize([Piece(turn.end)])[0][-1]), self.tokenizer.eos_token_id}

    def with_neighbours(self, mark: str, kind: str) -> str:
        """A template may put a token on each side of a mark, and some processors look for those."""
        text = {"type": "text", "text": "x"}
        with suppress(BadRow):
            turn = self.render([{"role": "user", "content": [text, {"type": kind}, text]}])
            wrapped = re.search(rf"<[^<>\s]+>{re.escape(mark)}<[^<>\s]+>", turn)
            if wrapped:
                return wrapped[0]
        return mark

    def decode(self, ids: list[int]) -> str:
        """A template that always opens a thought has it closed first, which is no answer yet."""
        return super().decode(ids).removeprefix(self.lead).strip()

    @cached_property
    def control(self) -> set[int]:
        text = {"type": "text", "text": "x"}
        user = {"role": "user", "content": [{"type": "image"}, text]}
        reply = {"role": "assistant", "content": [text]}
        frame = self.render([user, reply])
        with suppress(BadRow):  # not every template takes a system turn
            frame += self.render([{"role": "system", "content": [text]}, user, reply])
        used = {*self.tokenizer(frame)["input_ids"], *self.largest_image.tokens}
        control = super().control | self.stop
        for number, token in self.tokenizer.added_tokens_decoder.items():
            if (token.special and number in used) or IMAGE_TOKENS.fullmatch(token.content):
                control.add(number)
        return control

    def run_processor(self, text: str, sources: list[Any], **options: Any) -> Any:
        images = [source for source in sources if not isinstance(source, Frames)]
        clips = [source for source in sources if isinstance(source, Frames)]
        if images:
            options["images"] = [images]
        if clips:
            options["videos"] = [np.array(frames.images) for frames in clips]
            options["video_metadata"] = [metadata_of(frames) for frames in clips]
            options["do_sample_frames"] = False
        options.setdefault("add_special_tokens", False)
        if self.wants_token_types:
            options["return_mm_token_type_ids"] = True
        return self.processor(text=[text], return_tensors="pt", **options)

    def process(self, image: Image.Image, key: str = "") -> ImageInput:
        # One image at a time: a batch would pad every image to the most tiles.
        processed = self.image_input(key, self.run_processor(self.image_mark, [image]), image)
        if processed.marks:
            with_text = self.run_processor(self.image_mark + "x", [image])
            processed.marks = {name: with_text[name][0] for name in processed.marks}
        return processed

    def process_clip(self, frames: Frames, key: str = "") -> ImageInput:
        if not hasattr(self.processor, "video_processor"):
            return super().process_clip(frames, key)
        return self.image_input(key, self.run_processor(self.video_mark, [frames]), frames)

    def process_together(self, images: list[ImageInput]) -> Any:
        sources = [image.source for image in images]
        marks = [self.video_mark if isinstance(s, Frames) else self.image_mark for s in sources]
        return self.run_processor(" ".join(marks), sources)

    def processor_inputs(self, example: Example, images: list[ImageInput]) -> Any:
        kinds = ["video" if isinstance(media, Clip) else "image" for media in example.images]
        question = "".join(piece.text for piece in self.ask(example.question))
        content = [*({"type": kind} for kind in kinds), {"type": "text", "text": question}]
        text = self.render([{"role": "user", "content": content}], add_generation_prompt=True)
        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        sources = [image.source for image in images]
        return self.run_processor(text, sources, add_special_tokens=self.adds_bos and not has_bos)

    @cached_property
    def adds_bos(self) -> bool:
        return bool(self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id])

    def render(self, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            text = self.processor.apply_chat_template(
                messages, tokenize=False, **self.options, **options
            )
        except jinja2.TemplateError as error:
            raise BadRow(f"the model's chat template refuses this conversation: {error}") from None
        return str(text)

    def outline(self, has_system: bool, shapes: tuple[str, ...]) -> Outline:
        """The template's text around numbered slots. "IVT" is a turn of image, video and text.

        Users' text never passes through the template, so it can't be mistaken for it.
        """
        if (has_system, shapes) not in self.outlines:
            self.outlines[has_system, shapes] = self.make_outline(has_system, shapes)
        return self.outlines[has_system, shapes]

    def make_outline(self, has_system: bool, shapes: tuple[str, ...]) -> Outline:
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
        prompts, answer_slots = [], []
        for shape in shapes:
            messages.append(message("user", shape))
            prompts.append(self.with_bos(self.render(messages, add_generation_prompt=True)))
            messages.append(message("assistant", "T"))
            answer_slots.append(messages[-1]["content"][0]["text"])
        whole = self.with_bos(self.render(messages))
        if whole.count("\0") != 2 * next(slot_numbers):
            raise BadRow("the model's chat template drops or rewrites a part of this conversation")
        written = ("T" if has_system else "") + "".join(shape + "T" for shape in shapes)
        self.check_order(whole, written.replace("V", "I"))

        turns, done = [], 0
        for prompt, slot in zip(prompts, answer_slots, strict=True):
            answer_start = whole.index(slot, done)
            # A thinking template writes an earlier turn without the thought that its prompt opens.
            prompt_end = len(prompt) if whole.startswith(prompt) else answer_start
            rest = whole[answer_start + len(slot) :]
            end = self.end_of_turn(rest)
            lead = whole[prompt_end:answer_start]
            turns.append(Turn(as_parts(whole[done:prompt_end]), lead, end or self.usual_end))
            done = len(whole) - len(rest) + len(end)
        return Outline(turns, as_parts(prompts[-1]))

    def with_bos(self, text: str) -> str:
        bos = self.tokenizer.bos_token
        return bos + text if self.adds_bos and not text.startswith(bos) else text

    def check_order(self, whole: str, written: str) -> None:
        parts = re.findall(rf"\0\d+\0|{self.marks.pattern}", whole)
        if "".join("T" if part.startswith("\0") else "I" for part in parts) != written:
            raise BadRow(
                "the model's chat template moves this conversation's images; put them first in "
                "their turn"
            )

    def end_of_turn(self, rest: str) -> str:
        """The special token that follows an answer, with any spaces before it. May be empty."""
        tokens = self.tokenizer.added_tokens_decoder.values()
        words = rest.lstrip(" ")
        found = [t.content for t in tokens if t.special and words.startswith(t.content)]
        return rest[: len(rest) - len(words)] + max(found, key=len) if found else ""

    def slots(self, example: Example) -> tuple[list[list[Piece]], tuple[str, ...]]:
        """The text for each slot of the outline, and the shape of each of the user's turns."""
        slots = [[Piece(example.system, SYSTEM, True)]] if example.system else []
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
            slots.append([Piece(answer, PROMPT, True)])
        if self.trims:
            for pieces in slots:
                pieces[0] = pieces[0]._replace(text=pieces[0].text.lstrip())
                pieces[-1] = pieces[-1]._replace(text=pieces[-1].text.rstrip())
        return slots, tuple(shapes)

    def check_shape(self, example: Example) -> None:
        super().check_shape(example)
        if self.thinks and any("</think>" in answer for _, answer in example.turns):
            raise BadRow("an answer holds a thought, which the model's chat template would rewrite")
        self.outline(bool(example.system), self.slots(example)[1])

    def tokens(
        self, example: Example, images: list[ImageInput], answered: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """(ids, kinds) of the whole conversation, with its last answer only if `answered`."""
        slots, shapes = self.slots(example)
        outline, remaining = self.outline(bool(example.system), shapes), iter(images)

        def filled(parts: Parts) -> list[Piece]:
            pieces = []
            for part in parts:
                if isinstance(part, int):
                    pieces += slots[part]
                    continue
                first, *after_images = self.marks.split(part)
                pieces.append(Piece(first))
                for text in after_images:
                    pieces += [*self.pieces_for(next(remaining)), Piece(text)]
            return pieces

        if not answered:
            return with_images(*self.tokenize(filled(outline.for_generation)), images)
        pieces = []
        for number, turn in enumerate(outline.turns):
            frame, words = (FIXED, PROMPT) if number in example.untrained else (ANSWER, ANSWER)
            answer = Piece(example.turns[number][1], words, True)
            pieces += [
                *filled(turn.prompt),
                Piece(turn.lead, frame),
                answer,
                Piece(turn.end, frame),
            ]
        return with_images(*self.tokenize(pieces), images)

    def as_shown(self, images: list[ImageInput]) -> list[ImageInput]:
        """The images of one example. Most processors treat each as they would treat it alone."""
        return images

    def encode(self, example: Example, images: list[ImageInput]) -> list[Tokens]:
        """One sequence, which ends after the last answer that fits."""
        images = self.as_shown(images)
        ids, kinds = self.tokens(example, images, answered=True)
        whole = Tokens(ids, kinds, images)
        if len(ids) <= self.max_length:
            return [whole]
        fitting = [end for end in whole.answer_ends if end <= self.max_length]
        if not fitting:
            self.limit.refuse_too_long(kinds[: whole.answer_ends[0]], images)
            return []
        end = fitting[-1]
        kept = np.count_nonzero(whole.image_starts() < end)
        return [Tokens(ids[:end], kinds[:end], images[:kept], cut=len(ids) - end)]

    def encode_prompt(self, example: Example, images: list[ImageInput], room: int) -> Tokens:
        images = self.as_shown(images)
        ids, kinds = self.tokens(example, images, answered=False)
        excess = max(len(ids) - self.max_length, len(ids) + room - self.model_limit)
        if excess > 0 and len(example.turns) > 1:  # `prompt` drops a turn instead
            return Tokens(ids, kinds, images, cut=excess)
        return self.limit.shortened(ids, kinds, images, room)

    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        (turn,) = self.outline(False, ("IT",)).turns
        frame = "".join(map(str, turn.prompt)) + turn.lead + turn.end
        per_turn = len(self.template) + 2 * len(frame)
        most = (
            index["images"].astype(np.int64) * self.most_tokens(clips) + index["turns"] * per_turn
        )
        return most + index["prompt_bytes"] + index["answer_bytes"] > self.max_length


def as_parts(text: str) -> Parts:
    return [int(part) if n % 2 else part for n, part in enumerate(text.split("\0"))]


def metadata_of(frames: Frames) -> VideoMetadata:
    ticks = [round(1000 * second) for second in frames.seconds]
    return VideoMetadata(len(ticks), fps=1000, duration=frames.duration, frames_indices=ticks)
