"""The prompts of models without a chat format, such as Florence-2 and PaliGemma."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from transformers import PretrainedConfig, ProcessorMixin

from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.tokenizing import Piece, with_images
from vlm_ddp.inputs.tokens import ANSWER, MARKS, MEDIA, PROMPT, ImageInput, Tokens
from vlm_ddp.util.errors import BadRow, UserError

PROBE = "Who"  # a question, to find where the processor puts one


class PlainEncoder(PromptEncoder):
    """The image's tokens, then the question as the processor frames it, then the answer."""

    def __init__(
        self, processor: ProcessorMixin, config: PretrainedConfig, settings: dict[str, Any]
    ) -> None:
        super().__init__(processor, config, settings)
        self.end = self.tokenizer.eos_token or self.tokenizer.sep_token
        if not self.end:
            raise UserError(f"the tokenizer of this {config.model_type} model has no end token")
        self.stop = {self.tokenizer.convert_tokens_to_ids(self.end)}

    @cached_property
    def control(self) -> set[int]:
        # A typed <mask> would swallow the space before it.
        return super().control | self.stop | {self.tokenizer.mask_token_id} - {None}

    def run_processor(self, images: list[Image.Image], question: str = PROBE) -> Any:
        if not self.image_mark:
            return self.processor(text=question, images=images, return_tensors="pt")
        with suppress(ValueError):  # some processors want the image's mark, and others refuse it
            inputs = self.processor(text=question, images=images, return_tensors="pt")
            if self.image_token is None or self.image_token in inputs.get("input_ids", ()):
                return inputs
        text = self.image_mark * len(images) + question
        return self.processor(text=text, images=images, return_tensors="pt")

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The text between the image and the question, and that after the question."""
        inputs = self.run_processor([Image.new("RGB", (64, 64), "white")])
        ids = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
        before, found, after = self.tokenizer.decode(ids[self.image_length(ids) :]).partition(PROBE)
        if not found:
            raise UserError(
                f"the processor of this {self.config.model_type} model takes no question"
            )
        if not self.config.is_encoder_decoder:  # the answer comes before the end
            after = after.rstrip(" ").removesuffix(self.end)
        return before, after

    def image_length(self, ids: list[int]) -> int:
        """Up to the last token that holds a place for a feature."""
        places = [n for n, token in enumerate(ids) if token == self.image_token]
        return places[-1] + 1 if places else 0

    def process(self, image: Image.Image, key: str = "") -> ImageInput:
        inputs = self.run_processor([image])
        length = self.image_length(inputs["input_ids"][0].tolist()) if "input_ids" in inputs else 0
        return replace(self.image_input(key, inputs, image, length), start=0, placed=length)

    def process_together(self, images: list[ImageInput]) -> Any:
        sources = [image.source for image in images if isinstance(image.source, Image.Image)]
        if len(sources) == 1:
            return self.run_processor(sources)
        text = self.image_mark * len(sources) + PROBE
        return self.processor(text=[text], images=[sources], return_tensors="pt")

    def processor_inputs(self, example: Example, images: list[ImageInput]) -> Any:
        if len(images) != 1 or not isinstance(images[0].source, Image.Image):
            return None
        text = "".join(piece.text for piece in self.ask(example.question))
        inputs = self.run_processor([images[0].source], text)
        if not self.config.is_encoder_decoder and int(inputs["input_ids"][0, -1]) in self.stop:
            for name in inputs.keys() & {"input_ids", *MARKS}:  # the answer comes before the end
                inputs[name] = inputs[name][:, :-1]
        return inputs

    def ask(self, question: str) -> list[Piece]:
        return super().ask(question.replace(IMAGE, ""))

    def check_shape(self, example: Example) -> None:
        super().check_shape(example)
        model = f"a {self.config.model_type} model"
        if len(example.images) > self.max_images:
            raise BadRow(
                f"it has {len(example.images)} images, and {model} takes {self.max_images}"
            )
        first, *later = (question for question, _ in example.turns)
        if IMAGE in first.strip(IMAGE) + "".join(later):
            raise BadRow(
                f"its image stands within the text, and {model} reads images first; move it there"
            )

    def question_side(
        self, example: Example, images: list[ImageInput], turn: int, room: int = 0
    ) -> Tokens:
        """The earlier turns stand before the question."""
        self.check_shape(example)
        before, after = self.frame
        pieces = [Piece(self.any_control_token, MEDIA) for _ in images] + [Piece(before)]
        if example.system:
            pieces.append(Piece(example.system + "\n", PROMPT, True))
        for question, answer in example.turns[:turn]:
            pieces += [*self.ask(question), Piece(f"\n{answer}\n", PROMPT, True)]
        pieces += [*self.ask(example.turns[turn][0]), Piece(after)]
        ids, kinds = self.tokenize(pieces)
        extra = np.count_nonzero(kinds == MEDIA) - len(
            images
        )  # a space that the tokenizer prepends
        ids, kinds = with_images(ids[extra:], kinds[extra:], images)
        return self.limit.shortened(ids, kinds, images, room)

    @cached_property
    def answer_start(self) -> str:
        if not self.config.is_encoder_decoder:
            return "" if self.frame[1] else " "
        starts_with_bos = self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return self.tokenizer.bos_token if starts_with_bos else ""

    def answer_side(self, answer: str) -> np.ndarray:
        pieces = [Piece(self.answer_start), Piece(answer, ANSWER, True), Piece(self.end)]
        return self.tokenize(pieces)[0]

    def encode(self, example: Example, images: list[ImageInput]) -> list[Tokens]:
        """Each turn is a sequence of its own."""
        sequences = []
        for turn, (_, answer) in enumerate(example.turns):
            if turn in example.untrained:
                continue
            labels = self.answer_side(answer)
            if len(labels) > self.max_length:
                raise BadRow(
                    f"its answer has {len(labels)} tokens, over the limit of {self.max_length}"
                )
            prompt = self.question_side(example, images, turn)
            together = len(prompt.ids) + len(labels)
            too_long = together > self.max_length and not self.config.is_encoder_decoder
            if too_long or prompt.cut:
                break
            ids = np.concatenate([prompt.ids, labels])
            kinds = np.concatenate([prompt.kinds, np.full(len(labels), ANSWER)])
            sequences.append(Tokens(ids, kinds, images))
        return sequences

    def encode_prompt(self, example: Example, images: list[ImageInput], room: int) -> Tokens:
        if self.config.is_encoder_decoder:  # the answer is the decoder's
            room = 0
        return self.question_side(example, images, len(example.turns) - 1, room)

    def may_not_fit(self, index: np.ndarray, clips: bool) -> np.ndarray:
        per_turn = len(self.template) + 64  # a task token such as <OD> stands for a sentence
        prompt = index["images"].astype(np.int64) * self.most_tokens(clips)
        prompt += index["turns"] * per_turn + index["prompt_bytes"]
        if not self.config.is_encoder_decoder:
            return prompt + index["answer_bytes"] > self.max_length
        history = np.where(index["turns"] > 1, index["answer_bytes"], 0)
        return np.maximum(prompt + history, index["answer_bytes"] + 2) > self.max_length

    @property
    def max_images(self) -> int:
        if self.config.is_encoder_decoder or not self.largest_image.tokens:
            return 1
        return super().max_images


class FlorenceEncoder(PlainEncoder):
    """Florence-2 also has task tokens, which its processor turns into sentences."""

    default_template = "<VQA>{question}"

    def ask(self, question: str) -> list[Piece]:
        question = question.replace(IMAGE, "")
        if question in self.processor.task_prompts_without_inputs:  # such as <OCR>
            return [Piece(self.processor.task_prompts_without_inputs[question])]
        for task, wording in self.processor.task_prompts_with_input.items():
            if question.startswith(task):
                text = wording.format(input=question.removeprefix(task).strip())
                return [Piece(text, PROMPT, True)]
        return super().ask(question.removeprefix("<VQA>") if "<VQA>" in self.template else question)
