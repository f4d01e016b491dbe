"""Scores for a clip from a linear head on the language model, after VideoScore (Mantis).

python train_ddp.py --config recipes/video_score_small.yaml
python evaluate.py --model model_checkpoints/NAME --video clip.mp4 --prompt "what it should show"
"""

import dataclasses
import math
import re
from argparse import Namespace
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
import tasks
from models import VLM
from vlm_ddp import flags
from vlm_ddp.dataset import Example, Examples, Options, Splits, documents
from vlm_ddp.dataset.example import IMAGE
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.dataset.rows import cells, formats
from vlm_ddp.dataset.rows.columns import Reading
from vlm_ddp.inputs import Encoded, ImageInput, MicroBatch, micro_batch, packing
from vlm_ddp.nets import ModelFiles, placing
from vlm_ddp.nets.loading.model_files import HEAD
from vlm_ddp.parallel import Ranks
from vlm_ddp.scoring import Line
from vlm_ddp.scoring.metrics import spearman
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
    frames = tuple(item for item in media if isinstance(item, Picture))
    if len(frames) > 1:
        media = (Clip(frames),)
    columns = reading.layout(tuple(row)).get("fields", [])
    labels = tuple(read_label(row[column], column, classes) for column in columns)
    prompt = cells.text(values.get("question", values.get("caption"))) or NO_PROMPT
    turn = (IMAGE * len(media) + prompt, " ".join(labels))
    return [Example(media, (turn,), labels, id=values.get("id", ""))]


def read_label(cell: Any, column: str, classes: Sequence[str]) -> str:
    typed = cells.text(cell)
    if not typed:
        raise BadRow(f"its {column!r} is empty")
    if classes:
        for name in classes:
            if name.casefold() in (typed.casefold(), typed.removesuffix(".0")):
                return name
        raise BadRow(
            f"its {column!r} is {typed!r}, which is not one of --classes {' '.join(classes)}"
        )
    number = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", typed)  # a decimal comma; 1,000 stays an error
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number)
    if not is_number or not math.isfinite(float(number)):
        raise BadRow(
            f"its {column!r} is {typed!r}, which is not a number; for categories, pass --classes"
        )
    return number


def values(labels: Sequence[str], classes: Sequence[str]) -> list[float]:
    return [classes.index(label) if classes else float(label) for label in labels]


class Collator(data.Collator):
    """The model reads the prompt alone. The scores to learn go in `batch.extra`."""

    def encode(self, index: int, example: Example, images: list[ImageInput]) -> Encoded:
        return micro_batch.encode(self.encoder, index, example, images, loss=False, generate=1)

    def collate(self, chunk: list[Encoded]) -> MicroBatch:
        batch = micro_batch.assemble(self.encoder, self.level, chunk, False, 1, self.needs_image)
        if self.loss:
            answers = [self.examples.example(index).answers for index in batch.indices]
            labels = torch.tensor([values(labels, self.args.classes) for labels in answers])
            batch.extra = labels.view(-1, len(self.args.scores))  # [clips, aspects]
            batch.count = labels.numel()
        return batch


class Task(tasks.Task):
    line_scores = ()
    remembered = ("scores", "classes", "pooling")
    try_out = ("--video", "CLIP.mp4")
    collator_class = Collator

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        self.main_metric = "accuracy" if args.classes else "spearman"

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        add = parser.group("video_score")
        aspects = list(videofeedback.ASPECTS)
        add("--scores", nargs="+", default=aspects, metavar="COLUMN", help="one for each aspect")
        add("--classes", nargs="+", default=[], metavar="NAME", help="categories, from low to high")
        add("--pooling", choices=("last", "mean"), default="last", help="the tokens the head reads")

    def open_dataset(self, dataset: str, options: Options) -> Splits:
        parser = partial(parse, self.args.classes)
        options = dataclasses.replace(options, fields=self.args.scores, parse=parser)
        name, _, configs = dataset.partition(":")
        if name not in ("videofeedback", videofeedback.REPO):
            return data.open_dataset(dataset, options)
        read = partial(videofeedback.read, (configs or "annotated").split(","), options=options)
        return Splits(name, ["train", "test"], read, options)

    def from_command_line(self, files: ModelFiles, questions: list[str]) -> Examples:
        if not self.args.image or len(questions) > 1:
            raise UserError("this model scores clips: pass --video, and at most one --prompt")
        row = {"prompt": "".join(questions)}
        return documents.ask(Path(self.args.image), row, partial(parse, ()))

    def load_processor(self, files: ModelFiles, examples: Examples) -> None:
        super().load_processor(files, examples)
        if self.encoder.config.is_encoder_decoder:
            raise UserError("scores need a decoder-only model, such as SmolVLM2 or Qwen2-VL")
        sample = range(0, len(examples), len(examples) // 1000 + 1)
        scores = [values(examples.example(index).answers, self.args.classes) for index in sample]
        self.mean_scores = torch.tensor(scores).float().mean(0)

    def load_model(self, files: ModelFiles, ranks: Ranks, training: bool) -> VLM:
        model = super().load_model(files, ranks, training)
        aspects, classes = self.args.scores, self.args.classes
        head = nn.Linear(model.net.lm_head.in_features, len(aspects) * max(len(classes), 1))
        before = files.info.task_flags
        if before.get("scores") == aspects and before.get("classes") == classes:
            head.load_state_dict(load_file(files.folder / f"{HEAD}.safetensors"))
        else:  # start near the mean score, or near even chances
            if "scores" in before:
                log.info(f"{files.name} has a head for other scores, so a new one is trained.")
            head.bias.data[:] = 0 if classes else self.mean_scores
        model.net.add_module(HEAD, head)
        for parameter in model.net.lm_head.parameters():
            if parameter is not model.net.get_input_embeddings().weight:
                parameter.requires_grad_(False)  # never used here, and DDP would wait for it
        return model.train(training)

    def outputs(self, model: VLM, batch: MicroBatch) -> Tensor:
        """[clips, aspects, classes], where a regression has one class."""
        row = batch.prompts
        if not isinstance(row, packing.Packed):
            raise UserError(f"scores need --sharing prefix, and this model runs at {model.level}")
        row, hidden = placing.hidden_states(model, batch, row, model.image_features(batch))
        assert isinstance(row, packing.Packed)
        hidden = hidden.float()
        head = model.net.get_submodule(HEAD)
        # In float32, since bf16 has only 64 steps between the scores 2 and 3.
        with torch.autocast(hidden.device.type, enabled=False):
            if self.args.pooling == "mean":
                in_prompt = packing.sees(row.lasts, row.ends).float()  # [clips, tokens]
                pooled = in_prompt @ hidden / in_prompt.sum(1, keepdim=True)
            else:
                pooled = hidden[row.lasts]
            outputs = F.linear(pooled, head.weight.float(), head.bias.float())
        return outputs.unflatten(1, (len(self.args.scores), -1))[: len(batch.indices)]

    def loss(self, model: VLM, batch: MicroBatch) -> dict[str, Tensor]:
        outputs, labels = self.outputs(model, batch), batch.extra
        if model.memory is not None:  # validation predicts from the same pass
            model.memory["scores"] = outputs
        if self.args.classes:
            targets = labels.flatten().long()
            return {"loss": F.cross_entropy(outputs.flatten(0, 1), targets, reduction="sum")}
        return {"loss": F.mse_loss(outputs[..., 0], labels, reduction="sum")}

    def predict(
        self, model: VLM, batch: MicroBatch, examples: Examples, ranks: Ranks
    ) -> list[Line]:
        classes = self.args.classes
        outputs = (model.memory or {}).get("scores")
        if outputs is None:
            outputs = self.outputs(model, batch)
        guesses = outputs.argmax(-1) if classes else outputs[..., 0]
        lines = []
        for index, guess in zip(batch.indices, guesses.tolist(), strict=True):
            shown = [classes[value] if classes else round(value, 4) for value in guess]
            scores = dict(zip(self.args.scores, shown, strict=True))
            truth = values(examples.example(index).answers, classes) or guess
            text = "\n".join(f"{aspect}: {value}" for aspect, value in scores.items())
            lines.append({"prediction": text, "scores": scores, "error": math.dist(guess, truth)})
        return lines

    def metrics(self, predictions: list[Line]) -> dict[str, float]:
        classes = self.args.classes
        labelled = [line for line in predictions if line["answers"]]
        if not labelled:
            return {}
        truths = np.array([values(line["answers"], classes) for line in labelled])
        guesses = np.array([values(list(line["scores"].values()), classes) for line in labelled])
        by_aspect = {}
        for aspect, truth, guess in zip(self.args.scores, truths.T, guesses.T, strict=True):
            by_aspect["spearman_" + re.sub(r"\W", "_", aspect)] = spearman(truth, guess)
        metrics = {"accuracy": float((truths == guesses).mean())} if classes else {}
        metrics["spearman"] = float(np.mean(list(by_aspect.values())))
        return metrics | by_aspect
