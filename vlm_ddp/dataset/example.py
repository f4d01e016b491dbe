"""The one example type that every row format becomes."""

from dataclasses import dataclass, replace
from typing import Any

from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.dataset.media.video import Clip

IMAGE = "\ufffc"  # marks the place of an image in a question
type Media = Picture | Clip


@dataclass(slots=True)
class Example:
    """A question, or a conversation. Its answers train; validation generates the last one."""

    images: tuple[Media, ...]
    # (question, answer) pairs. The questions hold one IMAGE mark for each image.
    turns: tuple[tuple[str, str], ...]
    answers: tuple[str, ...]  # all accepted answers to the last question; none if it is unlabelled
    system: str = ""
    id: int | str = ""
    field: str = ""  # the key of a record, or the column of a sheet, that the answer belongs to
    where: str = ""  # the file and row, for messages
    untrained: tuple[int, ...] = ()  # turns whose answer is only read
    rejected: str | None = None  # in a preference row, the worse answer to the last question
    schema: dict[str, Any] | None = None  # the last answer is JSON that fits this

    @property
    def question(self) -> str:
        return self.turns[-1][0].replace(IMAGE, "")

    @property
    def trained_turns(self) -> int:
        return len(self.turns) - len(self.untrained)

    def answered(self, text: str) -> "Example":
        """With this as its last answer. An empty one says that the document has no such value."""
        question, _ = self.turns[-1]
        return replace(self, turns=(*self.turns[:-1], (question, text)), answers=(text,))

    def without_first_turn(self) -> "Example":
        """For a prompt that is too long. The images stay."""
        (dropped, _), (question, answer), *rest = self.turns
        turns = ((IMAGE * dropped.count(IMAGE) + question, answer), *rest)
        return replace(self, turns=turns, untrained=())

    def until(self, last: int) -> "Example":
        """The conversation up to and including the turn `last`, with the images of those turns."""
        turns = self.turns[: last + 1]
        image_count = sum(question.count(IMAGE) for question, _ in turns)
        images = self.images[:image_count]
        _, last_answer = turns[-1]
        answers = (last_answer,) if last_answer else ()
        untrained = tuple(turn for turn in self.untrained if turn <= last)
        return replace(self, images=images, turns=turns, answers=answers, untrained=untrained)

    def as_line(self) -> dict[str, object]:
        """How a line of predictions starts. The DocVQA challenge wants a numeric id as a number."""
        name = self.id
        numeric = isinstance(name, str) and name.isdecimal() and name == str(int(name))
        return {
            "questionId": int(name) if numeric else name,
            "question": self.question,
            "answers": list(self.answers),
        }
