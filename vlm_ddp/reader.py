"""The Python API: load a model, ask it about documents, and extract their records.

It answers as `evaluate.py` does, but needs no process group and changes no global setting.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from vlm_ddp.dataset import Example, documents, given
from vlm_ddp.dataset.given import Document, Input
from vlm_ddp.dataset.rows import records
from vlm_ddp.dataset.rows.records import Question
from vlm_ddp.inputs import Encoded, PromptEncoder, micro_batch, remembered
from vlm_ddp.nets import Backbone, edits, speed
from vlm_ddp.nets.check import Check
from vlm_ddp.nets.check.sample import Sample
from vlm_ddp.nets.loading import model_files, pretrained
from vlm_ddp.parallel import machine
from vlm_ddp.scoring import Line, answers
from vlm_ddp.util import remote_code
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow, UserError, first_line

PRECISIONS = ("auto", "bf16", "fp16", "fp32")
# As in `evaluate.py`, a batch also ends at this many questions or tokens.
MOST_QUESTIONS = 128
MOST_TOKENS = 16384
PASS_ITS_CLASS = "Import `models` from scripts that have that edit, and pass model_class=models.VLM"


@dataclass
class Answer:
    question: str
    text: str
    confidence: float  # from 0 to 1: the chance that it is right
    cut_off: bool  # by `max_new_tokens`. Its confidence is then 0
    source: str | None  # the file, if the document was one
    page: int | None  # if the file was read page by page
    error: str | None = None  # why the document couldn't be read. The text is then empty


@dataclass
class Record:
    values: dict[str, Any]  # None where the document has no such value
    confidence: dict[str, float]  # of each field
    cut_off: list[str]  # the fields that are unfinished
    source: str | None
    page: int | None
    error: str | None = None  # why the document couldn't be read. It then has no values


type Answered = tuple[Document, list[Line]]  # a line for each question, or none after an error


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    precision: str = "auto",
    batch_size: int = 16,
    max_new_tokens: int | None = None,
    image_size: int | None = None,
    speed_ups: bool = True,
    model_class: type[Backbone] = Backbone,
) -> "Reader":
    """`model` is a run's folder, a checkpoint, an export or a Hub id.

    The default device is a GPU if there is one. A batch holds up to `batch_size` images. The answer
    length and the image size default to those of training. A model that trained with an edited
    forward pass needs `model_class=models.VLM`, from the scripts that have the edit.
    """
    if precision not in PRECISIONS:
        raise UserError(f"the precision {precision!r} is not one of {', '.join(PRECISIONS)}")
    if any(size is not None and size < 1 for size in (batch_size, max_new_tokens, image_size)):
        raise UserError("batch_size, max_new_tokens and image_size must be at least 1")
    device = usable_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    # An adapter is drawn at random before its weights are read, which must not use up your seed.
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),  # the check needs gradients
        remote_code.hub_kernels_blocked(),
    ):
        files = model_files.locate(os.fspath(model))
        if any(files.folder.glob("task_*")):  # a head for scores, or a tokenizer of clips
            raise UserError(f"{files.name} doesn't answer in text; use it through evaluate.py")
        encoder = pretrained.load_encoder(files, pretrained.PromptOptions(image_size=image_size))
        files.download()
        dtype = machine.compute_dtype(files.precision(precision), device)
        backbone = pretrained.load_model(files, dtype, device, model_class=model_class)
        edits.require(backbone, files.info, PASS_ITS_CLASS)
        if speed_ups:
            speed.speed_up(backbone)
        check, verdict = Check(backbone), files.info.sharing
        if not verdict or not check.holds(verdict):
            verdict = check.on_prompts(Sample(backbone, encoder))
    backbone.use(verdict)
    for line in verdict.report:
        log.info(line)
    limit = max_new_tokens or files.info.max_new_tokens or remembered.SHORTEST_LIMIT
    return Reader(backbone, encoder, files.info, batch_size, limit)


def usable_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UserError(
            f'can\'t use the device "{name}": {first_line(error).rstrip(".")}. Pass "cpu", or '
            '"cuda" if there is a GPU'
        ) from None
    return device


@dataclass(repr=False)
class Reader:
    """One document gives one result. A list, a folder or `by_page` gives a list of them, in order.

    In a list, a document that can't be read gets a result with its `error`. Alone, it raises.
    Several threads may call one `Reader`.
    """

    model: Backbone
    encoder: PromptEncoder
    info: Info  # what the checkpoint remembers
    batch_size: int
    max_new_tokens: int
    # A tokenizer keeps the options of a call in itself, so threads take turns with it.
    encoding: threading.Lock = field(default_factory=threading.Lock)

    def ask(
        self,
        documents: Input | Iterable[Input],
        questions: str | Iterable[str] | None = None,
        *,
        by_page: bool | None = None,
    ) -> Any:
        """A document's result is a list with an `Answer` for each question.

        The questions default to those of training.
        """
        results = list(self.ask_each(documents, questions, by_page=by_page))
        return results if by_page or is_many(documents) else results[0]

    def extract(self, documents: Input | Iterable[Input], *, by_page: bool | None = None) -> Any:
        """A document's result is a `Record` of the fields that the model was trained on."""
        results = list(self.extract_each(documents, by_page=by_page))
        return results if by_page or is_many(documents) else results[0]

    def ask_each(
        self,
        documents: Input | Iterable[Input],
        questions: str | Iterable[str] | None = None,
        *,
        by_page: bool | None = None,
    ) -> Iterator[list[Answer]]:
        """As `ask`, but yields each result once it is there, so an interruption loses none."""
        if questions is None:
            asked = self.trained_questions()
        else:
            texts = [questions] if isinstance(questions, str) else questions
            asked = records.as_questions(texts, self.info)
        if not asked or not all(question.text for question in asked):
            raise UserError("pass one or more questions, none of them empty")
        return (as_answers(*one, asked) for one in self.read(documents, asked, by_page))

    def extract_each(
        self, documents: Input | Iterable[Input], *, by_page: bool | None = None
    ) -> Iterator[Record]:
        """As `extract`, but yields each result once it is there."""
        asked = self.trained_questions()
        return (as_record(*one, asked) for one in self.read(documents, asked, by_page))

    def trained_questions(self) -> list[Question]:
        asked = records.trained_questions(self.info)
        if not asked:
            raise UserError(
                "this model has no fields or questions of its own; train it on some, or call "
                "ask(document, questions)"
            )
        return asked

    def read(
        self, inputs: Input | Iterable[Input], questions: list[Question], by_page: bool | None
    ) -> Iterator[Answered]:
        """Yields each document once it has all its answers. Only one batch is ever in memory."""
        waiting: deque[Answered] = deque()
        batch: list[tuple[Example, Encoded, list[Line]]] = []

        def finished() -> Iterator[Answered]:
            while waiting and (waiting[0][0].error or len(waiting[0][1]) == len(questions)):
                yield waiting.popleft()

        knows_single_pages = bool(self.info.format) and not self.info.several_pages
        failure: list[Exception] = []
        for document in until_failure(given.find(inputs, by_page, knows_single_pages), failure):
            asked = self.encode_or_note_error(document, questions)
            if document.error and not is_many(inputs) and document.page in (None, 1):
                raise UserError(document.error)
            if document.error:
                log.warning(f"Not answered: {document.error}")
            lines: list[Line] = []
            waiting.append((document, lines))
            for example, encoded in asked:
                if batch and not self.fits([*(one for _, one, _ in batch), encoded]):
                    self.answer(batch)
                    batch = []
                    yield from finished()
                batch.append((example, encoded, lines))
        if batch:
            self.answer(batch)
        yield from finished()
        if failure:  # of the caller's generator, whose earlier documents are answered by now
            raise failure[0]

    def encode_or_note_error(
        self, document: Document, questions: list[Question]
    ) -> list[tuple[Example, Encoded]]:
        if document.error:
            return []
        try:
            with self.encoding:
                return list(self.encode(document, questions))
        except UserError as error:
            document.error = str(error)
            return []

    def encode(
        self, document: Document, questions: list[Question]
    ) -> Iterator[tuple[Example, Encoded]]:
        """Each image is processed once for all questions."""
        encoder, media = self.encoder, document.media
        if len(media) > encoder.max_images:
            raise UserError(
                f"{document.source or 'a document'} has {len(media)} pages, and this model takes "
                f"{encoder.max_images} at once; pass by_page=True"
            )
        keep_source = self.model.level == "whole"
        opened = [encoder.open(one, one.digest(), keep_source=keep_source) for one in media]
        for question in questions:
            example = documents.as_example(question, media, self.info.system)
            encoded = micro_batch.encode(encoder, 0, example, opened, False, self.max_new_tokens)
            if encoded.shortened:
                raise BadRow(
                    f"the question {question.text[:40]!r} and its images are over the model's "
                    f"limit of {encoder.max_length:,} tokens"
                )
            yield example, encoded

    def fits(self, chunk: list[Encoded]) -> bool:
        level = self.model.level
        tokens, image_count = micro_batch.size(level, chunk)
        _, of_one_document = micro_batch.size(level, chunk[:1])
        if self.model.one_at_a_time or image_count > max(self.batch_size, of_one_document):
            return False
        within_memory = len(chunk) <= MOST_QUESTIONS and tokens <= MOST_TOKENS
        return within_memory and micro_batch.go_together(level, chunk)

    def answer(self, asked: list[tuple[Example, Encoded, list[Line]]]) -> None:
        """Each question comes with the lines of its document, to which its own is added."""
        model, encoder = self.model, self.encoder
        examples = [example for example, _, _ in asked]
        chunk = [encoded for _, encoded, _ in asked]
        batch = micro_batch.assemble(encoder, model.level, chunk, False, self.max_new_tokens)
        calibration = self.info.calibration
        with torch.autocast(model.device.type, model.dtype, enabled=model.dtype != torch.float32):
            found = answers.predict(model, batch.to(model.device), examples, encoder, calibration)
        for (_, _, lines), line in zip(asked, found, strict=True):
            lines.append(line)


def until_failure(found: Iterator[Document], failure: list[Exception]) -> Iterator[Document]:
    try:
        yield from found
    except Exception as error:
        failure.append(error)


def is_many(inputs: Input | Iterable[Input]) -> bool:
    return given.is_list(inputs) or given.is_folder(inputs)


def as_answers(document: Document, lines: list[Line], questions: list[Question]) -> list[Answer]:
    place = (document.source, document.page)
    if document.error:
        return [Answer(one.text, "", 0.0, False, *place, document.error) for one in questions]
    found = []
    for question, line in zip(questions, lines, strict=True):
        said = (line["prediction"], line["confidence"], line["cut_off"])
        found.append(Answer(question.text, *said, *place))
    return found


def as_record(document: Document, lines: list[Line], questions: list[Question]) -> Record:
    record = Record({}, {}, [], document.source, document.page, document.error)
    for question, line in zip(questions, lines, strict=False):
        for name, cell in answers.as_cells(line, question.text).items():
            record.values[name] = cell["value"]
            record.confidence[name] = cell["confidence"]
            if cell["cut_off"]:
                record.cut_off.append(name)
    return record
