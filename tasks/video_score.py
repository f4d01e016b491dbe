"""Scores for a clip from a linear head on the language model, after VideoScore (Mantis).

python train_ddp.py --config recipes/video_score_small.yaml
python evaluate.py --model model_checkpoints/NAME --video clip.mp4 --prompt "what the clip should show"
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

import data
import evaluate
from vlm_ddp import flags
from vlm_ddp.dataset import documents, sources
from vlm_ddp.dataset.example import IMAGE, Example
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.dataset.rows import cells, formats
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.inputs import packing
from vlm_ddp.inputs.micro_batch import MicroBatch
from vlm_ddp.inputs.prompts import ImageInput, Tokens
from vlm_ddp.nets import model_files
from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.scoring.report import Table
from vlm_ddp.tasklib import videofeedback
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow, UserError

NO_PROMPT = "Score this clip."


def parse(classes: Sequence[str], row: Any, reading: Reading) -> list[Example]:
    """One example for a row, whose answers are its scores."""
    values, media = formats.by_role(row, reading)
    if not media:
        raise BadRow(
            f"there is no clip among the columns {', '.join(row)}; pass --columns video=NAME"
        )
    if len(frames := tuple(item for item in media if isinstance(item, Picture))) > 1:
        media = (Clip(frames),)
    labels = tuple(
        label(row[column], column, classes)
        for column in reading.layout(tuple(row)).get("fields", [])
    )
    prompt = cells.text(values.get("question", values.get("caption"))) or NO_PROMPT
    return [
        Example(
            media,
            ((IMAGE * len(media) + prompt, " ".join(labels)),),
            labels,
            id=values.get("id", ""),
        )
    ]


def label(cell: Any, column: str, classes: Sequence[str]) -> str:
    if not (typed := cells.text(cell)):
        raise BadRow(f"its {column!r} is empty")
    if classes:
        if found := [
            name
            for name in classes
            if name.casefold() in (typed.casefold(), typed.removesuffix(".0"))
        ]:
            return found[0]
        raise BadRow(
            f"its {column!r} is {typed!r}, which is not one of --classes {' '.join(classes)}"
        )
    number = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", typed)  # a decimal comma; 1,000 stays an error
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number) or not math.isfinite(
        float(number)
    ):
        raise BadRow(
            f"its {column!r} is {typed!r}, which is not a number; for categories, pass --classes"
        )
    return number


def values(labels: Sequence[str], classes: Sequence[str]) -> list[float]:
    return [classes.index(label) if classes else float(label) for label in labels]


def spearman(a: Sequence[float], b: Sequence[float]) -> float:
    """The correlation of the ranks, where ties share their mean rank. It is 0 if either side is constant."""

    def ranks(numbers: Sequence[float]) -> np.ndarray:
        _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        return (np.cumsum(counts) - counts / 2)[places]

    return (
        float(np.corrcoef(ranks(a), ranks(b))[0, 1]) if len(set(a)) > 1 and len(set(b)) > 1 else 0.0
    )


class VideoFeedback(data.Splits):
    def __init__(self, dataset: str, options: sources.Options) -> None:
        self.name, _, configs = dataset.partition(":")
        self.kind, self.configs, self.options = (
            self.name,
            (configs or "annotated").split(","),
            options,
        )
        self.own, self.made = ["train", "test"], {}

    def read(self, split: str) -> Examples:
        return videofeedback.read(self.configs, split, self.options)


class Collator(data.Collator):
    def encode(
        self, example: Example, pages: list[ImageInput]
    ) -> tuple[list[Tokens], list[Tokens]]:
        return [self.encoder.prompt(example, pages)], []  # the prompt alone

    def batch(self, members: list[data.Member]) -> MicroBatch:
        rows = [
            values(self.examples.example(number).answers, self.args.classes)
            for number, _, _ in members
        ]
        batch = data.Collator.batch(dataclasses.replace(self, loss=True, generate=0), members)
        batch.labels = (
            torch.tensor(rows).view(-1, len(self.args.scores)) if self.loss else None
        )  # [clips, aspects]
        return batch

    def targets(self, batch: MicroBatch) -> int:
        return int(batch.labels.numel())


class Task(evaluate.Task):
    remembered = ("scores", "classes", "pooling")
    try_out = ("--video", "CLIP.mp4")
    collates = Collator

    @property
    def main_metric(self) -> str:  # type: ignore[override]
        return "accuracy" if self.args.classes else "spearman"

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        add = parser.group("video_score")
        add(
            "--scores",
            nargs="+",
            default=list(videofeedback.ASPECTS),
            metavar="COLUMN",
            help="one for each aspect",
        )
        add(
            "--classes",
            nargs="+",
            default=[],
            metavar="NAME",
            help="classify into these, listed from low to high",
        )
        add(
            "--pooling",
            choices=("last", "mean"),
            default="last",
            help="the head reads the last token, or all",
        )

    def splits(self, dataset: str, options: sources.Options) -> data.Splits:
        options = dataclasses.replace(
            options, fields=self.args.scores, parse=partial(parse, self.args.classes)
        )
        named = dataset.partition(":")[0] in ("videofeedback", videofeedback.REPO)
        return (VideoFeedback if named else data.Splits)(dataset, options)

    def asked(self, stored: model_files.ModelFiles, questions: list[str]) -> Examples:
        if not self.args.image or len(questions) > 1:
            raise UserError("this model scores clips: pass --video, and at most one --prompt")
        return documents.ask(
            Path(self.args.image), {"prompt": "".join(questions)}, partial(parse, ())
        )

    def set_up(self, stored: model_files.ModelFiles, examples: Examples) -> None:
        super().set_up(stored, examples)
        if self.encoder.config.is_encoder_decoder:
            raise UserError(
                "scores need a decoder-only model; pass --model with SmolVLM2 or Qwen2-VL"
            )
        some = [
            examples.example(n).answers for n in range(0, len(examples), len(examples) // 1000 + 1)
        ]
        self.means = (
            torch.tensor([values(labels, self.args.classes) for labels in some]).float().mean(0)
        )

    def load_model(self, stored: model_files.ModelFiles, ranks: Ranks, training: bool) -> Any:
        model, classes = super().load_model(stored, ranks, training), self.args.classes
        head = nn.Linear(
            model.net.lm_head.in_features, len(self.args.scores) * max(len(classes), 1)
        )
        before = stored.info.get("task_flags", {})
        if (before.get("scores"), before.get("classes")) == (self.args.scores, classes):
            head.load_state_dict(load_file(stored.folder / f"{model_files.HEAD}.safetensors"))
        else:  # start near the mean score, or near even chances
            if "scores" in before:
                log.info(
                    f"{stored.name} has a head for other scores or classes, so a new one is trained."
                )
            head.bias.data[:] = 0 if classes else self.means
        model.net.add_module(model_files.HEAD, head)
        for (
            parameter
        ) in model.net.lm_head.parameters():  # never used here, and DDP would wait for its gradient
            if parameter is not model.net.get_input_embeddings().weight:
                parameter.requires_grad_(False)
        return model.train(training)

    def outputs(self, model: Any, batch: MicroBatch) -> Tensor:
        """[clips, aspects, classes], where a regression has one class."""
        row: Any = batch.inputs
        hidden = model.hidden_states(row, model.look(batch.pages))[0].float()
        head = model.net.get_submodule(model_files.HEAD)
        with torch.autocast(
            hidden.device.type, enabled=False
        ):  # bf16 has only 64 steps between scores of 2 and 3
            if self.args.pooling == "mean":
                own = packing.sees(row.lasts, row.ends).float()
                pooled = own @ hidden / own.sum(1, keepdim=True)
            else:
                pooled = hidden[row.lasts]
            outputs = F.linear(pooled, head.weight.float(), head.bias.float())
        return outputs.unflatten(1, (len(self.args.scores), -1))[: len(batch.numbers)]

    def summed(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.args.classes:
            return F.cross_entropy(outputs.flatten(0, 1), labels.flatten().long(), reduction="sum")
        return F.mse_loss(outputs[..., 0], labels, reduction="sum")

    def loss(self, model: Any, batch: MicroBatch) -> Tensor:
        return self.summed(self.outputs(model, batch), batch.labels)

    def predict(
        self, model: Any, batch: MicroBatch, collator: data.Collator, ranks: Ranks
    ) -> evaluate.Predicted:
        outputs, classes, lines = self.outputs(model, batch), self.args.classes, []
        guesses = outputs.argmax(-1) if classes else outputs[..., 0]
        for number, guess in (
            zip(batch.numbers, guesses.tolist(), strict=True) if collator.generate else ()
        ):
            shown = [classes[value] if classes else round(value, 4) for value in guess]
            scores = dict(zip(self.args.scores, shown, strict=True))
            truth = values(collator.examples.example(number).answers, classes) or guess
            text = "\n".join(f"{aspect}: {value}" for aspect, value in scores.items())
            lines.append({"prediction": text, "scores": scores, "error": math.dist(guess, truth)})
        return {"loss": self.summed(outputs, batch.labels)} if collator.loss else {}, lines

    def metrics(self, predictions: Table) -> dict[str, float]:
        labelled, classes = [line for line in predictions if line["answers"]], self.args.classes
        if not labelled:
            return {}
        truths = np.array([values(line["answers"], classes) for line in labelled]).T
        guesses = np.array([values(list(line["scores"].values()), classes) for line in labelled]).T
        rhos = {
            "spearman_" + re.sub(r"\W", "_", aspect): spearman(truth, guess)
            for aspect, truth, guess in zip(self.args.scores, truths, guesses, strict=True)
        }
        accuracy = {"accuracy": float((truths == guesses).mean())} if classes else {}
        return accuracy | {"spearman": float(np.mean(list(rhos.values())))} | rhos
