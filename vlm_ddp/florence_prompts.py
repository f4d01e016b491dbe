"""The prompts of Florence-2, which has task tokens and no chat format."""

from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from vlm_ddp.errors import BadRow
from vlm_ddp.example import IMAGE, Example
from vlm_ddp.prompts import ANSWER, FIXED, PROMPT, Page, Piece, Prompter, Tokens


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

    def may_not_fit(self, image_tokens: np.ndarray, turns: np.ndarray, answer_bytes: np.ndarray) -> np.ndarray:
        tight = self.processor.num_image_tokens + len(self.template) + 64 > self.max_length
        return (image_tokens > self.processor.num_image_tokens) | (answer_bytes + 2 > self.max_length) | tight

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
