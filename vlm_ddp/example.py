"""The one example type that every row format becomes."""

from dataclasses import dataclass

from vlm_ddp.images import Picture
from vlm_ddp.video import Clip

IMAGE = "\ufffc"  # marks the place of an image in a question
Media = Picture | Clip


@dataclass(slots=True)
class Example:
    """A question, or a conversation. Every answer trains; validation generates the last one."""

    images: tuple[Media, ...]
    turns: tuple[tuple[str, str], ...]  # (question, answer); the questions hold one IMAGE mark per image
    answers: tuple[str, ...]  # all accepted answers to the last question; none if it is unlabelled
    system: str = ""
    id: int | str = ""
    field: str = ""  # the column that the answer came from, in a sheet with a column per field
    where: str = ""  # the file and row, for messages

    @property
    def question(self) -> str:
        return self.turns[-1][0].replace(IMAGE, "")

    def as_line(self) -> dict[str, object]:
        """How a line of predictions starts. The DocVQA challenge wants a numeric id as a number."""
        name = self.id
        numeric = isinstance(name, str) and name.isdecimal() and name == str(int(name))
        return {"questionId": int(name) if numeric else name, "question": self.question, "answers": list(self.answers)}
