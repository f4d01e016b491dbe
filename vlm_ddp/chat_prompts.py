"""The prompts of chat models, for images and for clips."""

import re
from typing import Any

import jinja2
import numpy as np
from PIL import Image
from transformers.video_utils import VideoMetadata

from vlm_ddp.errors import BadRow, UserError
from vlm_ddp.example import IMAGE, Example
from vlm_ddp.prompts import ANSWER, FIXED, PROMPT, Page, Piece, Prompter, Tokens
from vlm_ddp.video import Clip, Frames


class ChatPrompter(Prompter):
    """The model's own chat template. An answer runs from the generation prompt through the end-of-turn token."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self.processor.chat_template:
            raise UserError(f"{self.config.name_or_path} has no chat template; use its instruction-tuned version")
        added = self.tokenizer.added_tokens_decoder
        self.specials = {token.content: number for number, token in added.items() if token.special}
        self.control = {self.image_token, *self.specials.values()} - {self.tokenizer.unk_token_id}
        self.outlines: dict[Any, list[tuple[str | int, int]]] = {}
        closing = self.outline(False, ("T",))[-1][0]
        self.stop = {int(self.tokenize([(str(closing), FIXED, False)])[0][-1]), self.tokenizer.eos_token_id}

    def page(self, image: Image.Image, key: str = "") -> Page:
        # One image at a time: a batch would pad every image to the most tiles.
        inputs = self.processor(
            text=[self.processor.image_token], images=[[image]], add_special_tokens=False, return_tensors="pt"
        )
        grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else []
        pixels = inputs["pixel_values"]  # [tiles, 3, side, side]; for Qwen2-VL [patches, values]
        return Page(key, inputs["input_ids"][0].tolist(), grid, pixels[0] if pixels.ndim == 5 else pixels)

    def clip(self, frames: Frames, key: str = "") -> Page:
        if not hasattr(self.processor, "video_processor"):
            return super().clip(frames, key)
        ticks = [round(1000 * second) for second in frames.seconds]
        inputs = self.processor(
            text=[self.processor.video_token],
            videos=[np.array(frames.images)],
            video_metadata=[VideoMetadata(len(ticks), fps=1000, duration=frames.duration, frames_indices=ticks)],
            do_sample_frames=False,
            add_special_tokens=False,
            return_tensors="pt",
        )
        ids = inputs["input_ids"][0]
        if "video_grid_thw" not in inputs:
            return Page(key, ids.tolist(), [], inputs["pixel_values"][0])
        # Qwen2-VL's video token is only a place for features too, so from here on a clip is an image with a depth.
        return Page(
            key, [self.image_token] * len(ids), inputs["video_grid_thw"][0].tolist(), inputs["pixel_values_videos"]
        )

    def render(self, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            text = self.processor.apply_chat_template(messages, tokenize=False, **options)
            return text.replace(getattr(self.processor, "video_token", "<video>"), self.processor.image_token)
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
            parts = [{"type": "text", "text": f"\0{next(slots)}\0"} if c == "T" else {"type": kinds[c]} for c in shape]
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

        outline: list[tuple[str | int, int]] = []
        bos = self.tokenizer.bos_token
        if bos and self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id] and not whole.startswith(bos):
            outline.append((bos, FIXED))
        done = 0
        for prompt in prompts:
            between = whole[done : len(prompt)].split("\0")
            outline += [(int(part), PROMPT) if n % 2 else (part, FIXED) for n, part in enumerate(between)]
            lead, slot, rest = whole[len(prompt) :].split("\0", 2)
            # LLaVA's template has no end-of-turn token, and without one the model would never learn to stop.
            end = max((token for token in self.specials if rest.startswith(token)), key=len, default="")
            outline += [(lead, ANSWER), (int(slot), ANSWER), (end or self.tokenizer.eos_token, ANSWER)]
            done = len(whole) - len(rest) + len(end)
        self.outlines[system, shapes] = outline
        return outline

    def encode(self, example: Example, pages: list[Page], generate: int = 0) -> list[Tokens]:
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
        outline = self.outline(bool(example.system), tuple(shapes))
        mark = self.processor.image_token
        worded = (before + mark + after for before, _, after in map(self.split, pages))
        pieces: list[Piece] = []
        for slot, kind in outline[:-3] if generate else outline:
            if isinstance(slot, int):
                pieces += slots[slot]
            else:
                pieces.append((re.sub(re.escape(mark), lambda _: next(worded), slot), kind, False))
        ids, kinds = self.tokenize(pieces)
        return [self.fit(ids, kinds, pages, counted=np.ones(len(ids), bool), spare=generate)]

    def may_not_fit(self, image_tokens: np.ndarray, turns: np.ndarray, answer_bytes: np.ndarray) -> np.ndarray:
        per_turn = len(self.template) + 2 * sum(len(str(part)) for part, _ in self.outline(False, ("IT",)))
        return image_tokens + turns * per_turn + answer_bytes > self.max_length

    @property
    def max_images(self) -> int:
        return max(1, (self.max_length - 256) // len(self.largest_page.tokens))  # 256 tokens are left for text

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
