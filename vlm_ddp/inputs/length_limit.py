"""Fit one sequence within --max-length, and within the positions that the model has."""

from dataclasses import dataclass

import numpy as np

from vlm_ddp.inputs.tokens import PROMPT, SYSTEM, ImageInput, Tokens
from vlm_ddp.util.errors import BadRow, UserError

NO_LIMIT = 2**31


@dataclass(frozen=True)
class LengthLimit:
    max_length: int
    model_limit: int

    def __post_init__(self) -> None:
        if self.max_length > self.model_limit:
            raise UserError(
                f"--max-length {self.max_length} is more than this model's limit of "
                f"{self.model_limit}"
            )

    def refuse_too_long(self, kinds: np.ndarray, images: list[ImageInput]) -> None:
        """If the tokens wouldn't fit even with one token of prompt text."""
        is_prompt = np.isin(kinds, (SYSTEM, PROMPT))
        needed = np.count_nonzero(~is_prompt) + int(is_prompt.any())
        if needed > self.max_length:
            image_tokens = sum(len(image.tokens) for image in images)
            raise BadRow(
                f"it needs {needed} tokens ({image_tokens} for images) with one token of its "
                f"prompt, over the limit of {self.max_length}; raise --max-length or lower "
                "--image-size, if the model allows"
            )

    def shortened(
        self, ids: np.ndarray, kinds: np.ndarray, images: list[ImageInput], room: int = 0
    ) -> Tokens:
        """Cut the end of the prompt text if the tokens are too many."""
        self.refuse_too_long(kinds, images)
        prompt = np.flatnonzero(np.isin(kinds, (SYSTEM, PROMPT)))
        # Room to generate comes out of the prompt only where the model itself has none left.
        for_answer = min(len(ids) + room - self.model_limit, len(prompt) // 2)
        cut = max(0, len(ids) - self.max_length, for_answer)
        removed = prompt[len(prompt) - cut :]
        return Tokens(np.delete(ids, removed), np.delete(kinds, removed), images, cut)
