"""The one example type that every row format becomes."""

from dataclasses import dataclass

from vlm_ddp.images import Picture

IMAGE = "\ufffc"  # marks the place of an image in a question


@dataclass(slots=True)
class Example:
    """A question, or a conversation. Every answer trains; validation generates the last one."""

    images: tuple[Picture, ...]
    turns: tuple[tuple[str, str], ...]  # (question, answer); the questions hold one IMAGE mark per image
    answers: tuple[str, ...]  # all accepted answers to the last question; none if it is unlabelled
    system: str = ""
    id: int | str = ""
    field: str = ""  # the column that the answer came from, in a sheet with a column per field
    where: str = ""  # the file and row, for messages

    @property
    def question(self) -> str:
        return self.turns[-1][0].replace(IMAGE, "")

    @classmethod
    def asking(cls, question: str, picture: Picture) -> "Example":
        return cls((picture,), ((IMAGE + question.replace(IMAGE, "").strip(), ""),), (), where=str(picture))
