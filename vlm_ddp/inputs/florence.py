"""The prompts of Florence-2, which has task tokens and no chat format."""

from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.inputs.prompts import ANSWER, FIXED, PROMPT, ImageInput, Piece, PromptEncoder, Tokens
from vlm_ddp.util.errors import BadRow


class FlorenceEncoder(PromptEncoder):
    """Image tokens, <s>, the prompt, </s> for the encoder; <s>, the answer, </s> for the decoder."""

    default_template = "<VQA>{question}"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.stop = {self.tokenizer.eos_token_id}

    @cached_property
    def control(self) -> set[int]:
        return super().control | {
            self.tokenizer.mask_token_id
        }  # which would swallow the space before it

    def page(self, image: Image.Image, key: str = "") -> ImageInput:
        pixels = self.processor.image_processor(image, return_tensors="pt")[
            "pixel_values"
        ]  # [1, 3, side, side]
        return ImageInput(key, [self.image_token] * self.processor.num_image_tokens, [], pixels)

    def ask(self, question: str) -> list[Piece]:
        question = question.replace(IMAGE, "")
        if question in self.processor.task_prompts_without_inputs:  # such as <OCR>
            return [(self.processor.task_prompts_without_inputs[question], FIXED, False)]
        for task, wording in self.processor.task_prompts_with_input.items():
            if question.startswith(task):
                return [(wording.format(input=question.removeprefix(task).strip()), PROMPT, True)]
        return super().ask(question.removeprefix("<VQA>") if "<VQA>" in self.template else question)

    def check_shape(self, example: Example) -> None:
        if len(example.images) > 1:
            raise BadRow(f"it has {len(example.images)} images, and Florence-2 takes one")
        later_turns = "".join(question for question, _ in example.turns[1:])
        if not self.cuts_questions and IMAGE in example.turns[0][0].strip(IMAGE) + later_turns:
            raise BadRow(
                "its image stands within the text, and Florence-2 reads the image first; move it there"
            )

    def encoder_side(
        self, example: Example, pages: list[ImageInput], turn: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """(ids, kinds). The model has no chat format, so the earlier turns stand before the question."""
        pieces = [
            (self.processor.image_token * len(pages) + self.tokenizer.bos_token, FIXED, False)
        ]
        if example.system:
            pieces.append((example.system + "\n", PROMPT, True))
        for question, answer in example.turns[:turn]:
            pieces += [*self.ask(question), (f"\n{answer}\n", PROMPT, True)]
        pieces += [*self.ask(example.turns[turn][0]), (self.tokenizer.eos_token, FIXED, False)]
        return self.with_images(*self.tokenize(pieces), pages)

    def encode(self, example: Example, pages: list[ImageInput]) -> list[Tokens]:
        """Each turn is a sequence of its own."""
        self.check_shape(example)
        bos, eos = self.tokenizer.bos_token, self.tokenizer.eos_token
        sequences = []
        for turn, (_, answer) in enumerate(example.turns):
            if turn in example.untrained:
                continue
            labels, _ = self.tokenize(
                [(bos, ANSWER, False), (answer, ANSWER, True), (eos, ANSWER, False)]
            )
            if len(labels) > self.max_length:
                raise BadRow(
                    f"its answer has {len(labels)} tokens, over the limit of {self.max_length}"
                )
            prompt = self.shortened(*self.encoder_side(example, pages, turn), pages)
            if prompt.cut and not self.cuts_questions:
                break
            trains = np.arange(len(prompt.ids) + len(labels)) >= len(prompt.ids)
            sequences.append(
                Tokens(np.concatenate([prompt.ids, labels]), trains, pages, prompt.cut)
            )
        return sequences

    def encode_prompt(self, example: Example, pages: list[ImageInput], room: int) -> Tokens:
        """The answer is the decoder's, so it needs no room here."""
        self.check_shape(example)
        return self.shortened(*self.encoder_side(example, pages, len(example.turns) - 1), pages)

    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        history = np.where(index["turns"] > 1, index["answer_bytes"], 0)
        per_turn = len(self.template) + 64  # a task token such as <OD> stands for a sentence
        most = (
            self.processor.num_image_tokens
            + index["turns"] * per_turn
            + index["prompt_bytes"]
            + history
        )
        return np.maximum(most, index["answer_bytes"] + 2) > self.max_length

    def turns_that_fit(self, example: Example) -> int:
        return len(self.encode(example, [self.largest_image] * len(example.images)))

    @cached_property
    def largest_image(self) -> ImageInput:
        return ImageInput("", [self.image_token] * self.processor.num_image_tokens, [])

    @property
    def max_images(self) -> int:
        return 1
