"""From an example to token ids: the model's prompt format, which tokens train, and the length limit."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image

from vlm_ddp.errors import BadRow, UserError
from vlm_ddp.example import IMAGE, Example

# What a token is. The user's prompt text may be shortened, and answers train.
FIXED, PROMPT, ANSWER = 0, 1, 2
Piece = tuple[str, int, bool]  # text, its kind, and whether the user wrote it


@dataclass
class Page:
    """One image as the model takes it."""

    key: str  # names the image's content
    tokens: list[int]  # stand for it in a prompt
    grid: list[int]  # Qwen2-VL's (time, height, width) in patches; empty for other models
    pixels: torch.Tensor | None = None  # for the vision tower, unless the cache has...
    features: torch.Tensor | None = None  # ...its output
    keep: bool = False  # it will be seen again, so its features are worth caching


@dataclass
class Tokens:
    """One sequence. For Florence-2 the answer is the decoder's side, and the rest the encoder's."""

    ids: np.ndarray
    trains: np.ndarray  # true at answer tokens
    pages: list[Page]
    cut: int = 0  # prompt tokens that the length limit removed


class Prompter(ABC):
    """Knows the processor but not the weights, so it is cheap to load and goes into loader workers."""

    default_template = "{question}"
    control: set[int]  # token ids that users' text must never become
    stop: set[int]  # token ids that end an answer

    def __init__(self, processor: Any, config: Any, template: str | None, max_length: int | None) -> None:
        self.processor, self.tokenizer, self.config = processor, processor.tokenizer, config
        self.image_token: int = config.image_token_id
        self.template = template or self.default_template
        text = config.get_text_config() if not config.is_encoder_decoder else config.text_config
        # Our attention masks have no sliding window, so sequences stay within it.
        limit = min(text.max_position_embeddings, getattr(text, "sliding_window", None) or 2**31)
        if max_length and max_length > limit:
            raise UserError(f"--max-length {max_length} is more than this model's limit of {limit}")
        self.model_limit, self.max_length = limit, max_length or limit

    @abstractmethod
    def page(self, image: Image.Image, key: str = "") -> Page: ...

    @abstractmethod
    def encode(self, example: Example, pages: list[Page], generate: int = 0) -> list[Tokens]:
        """The sequences to train on; or the prompt of the last answer, with room to `generate` tokens if possible."""

    @abstractmethod
    def may_not_fit(self, images: np.ndarray, turns: np.ndarray, answer_bytes: np.ndarray) -> np.ndarray: ...

    @property
    @abstractmethod
    def max_images(self) -> int: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @cached_property
    def largest_page(self) -> Page:
        page = self.page(Image.new("RGB", (2048, 2048), "white"))
        return Page("", page.tokens, page.grid)

    @cached_property
    def blank_page(self) -> Page:
        return self.page(Image.new("RGB", (448, 56), "white"), "blank")

    def check_fit(self, example: Example) -> None:
        try:
            self.encode(example, [self.largest_page] * len(example.images))
        except BadRow:  # its own images may take fewer tokens
            self.encode(example, [self.page(picture.open()) for picture in example.images])

    def ask(self, question: str) -> list[Piece]:
        """A question inside the prompt template. Leading images stay in front of it."""
        before, _, after = self.template.partition("{question}")
        words = question.lstrip(IMAGE)
        return [(question[: len(question) - len(words)], FIXED, False), (before, FIXED, False),
                (words, PROMPT, True), (after, FIXED, False)]  # fmt: skip

    def tokenize(self, pieces: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """(ids, kinds). The pieces are tokenized as one string, exactly as the model saw such text before."""
        text = "".join(piece for piece, _, _ in pieces)
        ends = np.cumsum([len(piece) for piece, _, _ in pieces])
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = encoded["offset_mapping"]
        owners = np.searchsorted(ends, [max(start, end - 1) for start, end in spans], side="right")
        ids, kinds = [], []
        for token, (start, end), owner in zip(encoded["input_ids"], spans, owners.tolist(), strict=True):
            _, kind, by_user = pieces[min(owner, len(pieces) - 1)]
            own = [token]
            if by_user and token in self.control:  # a typed "<image>" or "</s>" stays text
                own = self.tokenizer(text[start:end], add_special_tokens=False, split_special_tokens=True)["input_ids"]
            ids += own
            kinds += [kind] * len(own)
        return np.array(ids, np.int64), np.array(kinds, np.int8)

    def fit(self, ids: np.ndarray, kinds: np.ndarray, pages: list[Page], counted: np.ndarray, spare: int = 0) -> Tokens:
        """Put in each image's tokens, and cut the end of the prompt text if the `counted` tokens are too many."""
        places = np.flatnonzero(ids == self.image_token)
        image_tokens = sum(len(page.tokens) for page in pages)
        length = int(counted.sum()) - len(places) + image_tokens
        prompt = np.flatnonzero(kinds == PROMPT)
        if length - self.max_length >= max(len(prompt), 1):
            raise BadRow(
                f"it needs {length - len(prompt) + 1} tokens ({image_tokens} for images) with one token of its prompt, "
                f"over the limit of {self.max_length}; raise --max-length or lower --image-size, if the model allows"
            )
        # Room to generate comes out of the prompt only where the model itself has none left.
        cut = max(0, length - self.max_length, min(length + spare - self.model_limit, len(prompt) // 2))
        repeats = np.ones(len(ids), np.int64)
        repeats[prompt[len(prompt) - cut :]] = 0
        repeats[places] = [len(page.tokens) for page in pages]
        ids, kinds = np.repeat(ids, repeats), np.repeat(kinds, repeats)
        ids[ids == self.image_token] = [token for page in pages for token in page.tokens]
        return Tokens(ids, kinds == ANSWER, pages, cut)


class FlorencePrompter(Prompter):
    """Image tokens, <s>, the prompt, </s> for the encoder; <s>, the answer, </s> for the decoder."""

    default_template = "<VQA>{question}"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        tokenizer = self.tokenizer  # tokens such as <loc_12> are the model's words for boxes, so users may type them
        names = ("bos", "eos", "pad", "unk", "mask")
        self.control = {self.image_token, *(getattr(tokenizer, f"{name}_token_id") for name in names)}
        self.stop = {tokenizer.eos_token_id}

    def page(self, image: Image.Image, key: str = "") -> Page:
        pixels = self.processor.image_processor(image, return_tensors="pt")["pixel_values"]  # [1, 3, side, side]
        return Page(key, [self.image_token] * self.processor.num_image_tokens, [], pixels)

    def ask(self, question: str) -> list[Piece]:
        question = question.replace(IMAGE, "")
        if question in self.processor.task_prompts_without_inputs:  # such as <OCR>
            return [(self.processor.task_prompts_without_inputs[question], FIXED, False)]
        for task, wording in self.processor.task_prompts_with_input.items():
            if question.startswith(task):
                return [(wording.format(input=question.removeprefix(task).strip()), PROMPT, True)]
        return super().ask(question.removeprefix("<VQA>") if "<VQA>" in self.template else question)

    def encode(self, example: Example, pages: list[Page], generate: int = 0) -> list[Tokens]:
        """The model has no chat format, so each turn is a sequence of its own with the history before its question."""
        if len(pages) > 1:
            raise BadRow(f"it has {len(pages)} images, and Florence-2 takes one")
        bos, eos = self.tokenizer.bos_token, self.tokenizer.eos_token
        opening = (self.processor.image_token * len(pages) + bos, FIXED, False)
        history: list[Piece] = [(example.system + "\n", PROMPT, True)] if example.system else []
        sequences = []
        for question, answer in example.turns:
            pieces = [opening, *history, *self.ask(question), (eos, FIXED, False)]
            if not generate:
                pieces += [(bos, ANSWER, False), (answer, ANSWER, True), (eos, ANSWER, False)]
            ids, kinds = self.tokenize(pieces)
            if (length := np.count_nonzero(kinds == ANSWER)) > self.max_length:
                raise BadRow(f"its answer has {length} tokens, over the limit of {self.max_length}")
            sequences.append(self.fit(ids, kinds, pages, counted=kinds != ANSWER))
            history += [*self.ask(question), (f"\n{answer}\n", PROMPT, True)]
        return sequences[-1:] if generate else sequences

    def may_not_fit(self, images: np.ndarray, turns: np.ndarray, answer_bytes: np.ndarray) -> np.ndarray:
        tight = self.processor.num_image_tokens + len(self.template) + 64 > self.max_length
        return (images > 1) | (answer_bytes + 2 > self.max_length) | tight

    def check_fit(self, example: Example) -> None:
        self.encode(example, [self.largest_page] * len(example.images))

    @cached_property
    def largest_page(self) -> Page:
        return Page("", [self.image_token] * self.processor.num_image_tokens, [])

    @property
    def max_images(self) -> int:
        return 1

    def decode(self, ids: list[int]) -> str:
        words = [token for token in ids if token not in self.control]
        return self.tokenizer.decode(words, clean_up_tokenization_spaces=False).strip()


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

    def render(self, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            return self.processor.apply_chat_template(messages, tokenize=False, **options)
        except jinja2.TemplateError as error:
            raise BadRow(f"the model's chat template refuses this conversation: {error}") from None

    def outline(self, system: bool, shapes: tuple[str, ...]) -> list[tuple[str | int, int]]:
        """The template's text around numbered slots, for turns shaped like "IIT": two images, then text.

        Users' text never passes through the template, so it can't be mistaken for it.
        """
        if (system, shapes) in self.outlines:
            return self.outlines[system, shapes]
        slots = iter(range(2**31))

        def message(role: str, shape: str) -> dict[str, Any]:
            parts = [{"type": "text", "text": f"\0{next(slots)}\0"} if c == "T" else {"type": "image"} for c in shape]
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
        shapes = []
        for question, answer in example.turns:
            shape = ""
            for text, kind, by_user in self.ask(question):
                for part in filter(None, re.split(f"({IMAGE})", text)):
                    if part == IMAGE:
                        shape += "I"
                    elif shape.endswith("T"):
                        slots[-1].append((part, kind, by_user))
                    else:
                        shape += "T"
                        slots.append([(part, kind, by_user)])
            shapes.append(shape)
            slots.append([(answer, ANSWER, True)])
        outline = self.outline(bool(example.system), tuple(shapes))
        pieces = [
            piece
            for part, kind in (outline[:-3] if generate else outline)
            for piece in (slots[part] if isinstance(part, int) else [(part, kind, False)])
        ]
        ids, kinds = self.tokenize(pieces)
        return [self.fit(ids, kinds, pages, counted=np.ones(len(ids), bool), spare=generate)]

    def may_not_fit(self, images: np.ndarray, turns: np.ndarray, answer_bytes: np.ndarray) -> np.ndarray:
        per_turn = len(self.template) + 2 * sum(len(str(part)) for part, _ in self.outline(False, ("IT",)))
        return images * len(self.largest_page.tokens) + turns * per_turn + answer_bytes > self.max_length

    @property
    def max_images(self) -> int:
        return max(1, (self.max_length - 256) // len(self.largest_page.tokens))  # 256 tokens are left for text

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
