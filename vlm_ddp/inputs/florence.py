"""The prompts of Florence-2, which has task tokens and no chat format."""

from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from transformers import PretrainedConfig, ProcessorMixin

from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.inputs.prompts import ANSWER, PROMPT, ImageInput, Piece, PromptEncoder, Tokens
from vlm_ddp.util.errors import BadRow


class FlorenceEncoder(PromptEncoder):
    """Image tokens, <s>, the prompt, </s> for the encoder; <s>, the answer, </s> for the
    decoder."""

    default_template = "<VQA>{question}"

    def __init__(
        self, processor: ProcessorMixin, config: PretrainedConfig, settings: dict[str, Any]
    ) -> None:
        super().__init__(processor, config, settings)
        self.stop = {self.tokenizer.eos_token_id}

    @cached_property
    def control(self) -> set[int]:
        # A typed <mask> would swallow the space before it.
        return super().control | {self.tokenizer.mask_token_id}

    def process(self, image: Image.Image, key: str = "") -> ImageInput:
        pixels = self.processor.image_processor(image, return_tensors="pt")["pixel_values"]
        return ImageInput(key, self.largest_image.tokens, [], pixels)  # [1, 3, side, side]

    def ask(self, question: str) -> list[Piece]:
        question = question.replace(IMAGE, "")
        if question in self.processor.task_prompts_without_inputs:  # such as <OCR>
            return [Piece(self.processor.task_prompts_without_inputs[question])]
        for task, wording in self.processor.task_prompts_with_input.items():
            if question.startswith(task):
                text = wording.format(input=question.removeprefix(task).strip())
                return [Piece(text, PROMPT, True)]
        return super().ask(question.removeprefix("<VQA>") if "<VQA>" in self.template else question)

    def check_shape(self, example: Example) -> None:
        if len(example.images) > 1:
            raise BadRow(f"it has {len(example.images)} images, and Florence-2 takes one")
        first, *later = (question for question, _ in example.turns)
        if not self.cuts_questions and IMAGE in first.strip(IMAGE) + "".join(later):
            raise BadRow(
                "its image stands within the text, and Florence-2 reads the image first; move it "
                "there"
            )

    def encoder_side(self, example: Example, images: list[ImageInput], turn: int) -> Tokens:
        """The model has no chat format, so the earlier turns stand before the question."""
        self.check_shape(example)
        pieces = [Piece(self.processor.image_token * len(images) + self.tokenizer.bos_token)]
        if example.system:
            pieces.append(Piece(example.system + "\n", PROMPT, True))
        for question, answer in example.turns[:turn]:
            pieces += [*self.ask(question), Piece(f"\n{answer}\n", PROMPT, True)]
        pieces += [*self.ask(example.turns[turn][0]), Piece(self.tokenizer.eos_token)]
        ids, kinds = self.with_images(*self.tokenize(pieces), images)
        return self.shortened(ids, kinds, images)

    def encode(self, example: Example, images: list[ImageInput]) -> list[Tokens]:
        """Each turn is a sequence of its own."""
        start, end = Piece(self.tokenizer.bos_token), Piece(self.tokenizer.eos_token)
        sequences = []
        for turn, (_, answer) in enumerate(example.turns):
            if turn in example.untrained:
                continue
            labels, _ = self.tokenize([start, Piece(answer, ANSWER, True), end])
            if len(labels) > self.max_length:
                raise BadRow(
                    f"its answer has {len(labels)} tokens, over the limit of {self.max_length}"
                )
            prompt = self.encoder_side(example, images, turn)
            if prompt.cut and not self.cuts_questions:
                break
            ids = np.concatenate([prompt.ids, labels])
            sequences.append(
                Tokens(ids, np.arange(len(ids)) >= len(prompt.ids), images, prompt.cut)
            )
        return sequences

    def encode_prompt(self, example: Example, images: list[ImageInput], room: int) -> Tokens:
        """The answer is the decoder's, so it needs no room here."""
        return self.encoder_side(example, images, len(example.turns) - 1)

    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        history = np.where(index["turns"] > 1, index["answer_bytes"], 0)
        per_turn = len(self.template) + 64  # a task token such as <OD> stands for a sentence
        text = index["turns"] * per_turn + index["prompt_bytes"] + history
        longer_side = np.maximum(self.processor.num_image_tokens + text, index["answer_bytes"] + 2)
        return longer_side > self.max_length

    def turns_that_fit(self, example: Example) -> int:
        return len(self.encode(example, [self.largest_image] * len(example.images)))

    @cached_property
    def largest_image(self) -> ImageInput:
        return ImageInput("", [self.image_token] * self.processor.num_image_tokens, [])

    @property
    def max_images(self) -> int:
        return 1
