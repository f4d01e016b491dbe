"""A causal transformer that continues a caption with frames of tokens, after CogVideo's first stage.

python train_ddp.py --config recipes/text_to_video_small.yaml
python evaluate.py --model model_checkpoints/NAME --prompt "a red square moves left" --output clips
"""

import base64
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, Gemma2Config

import data
import evaluate
import models
from vlm_ddp import flags
from vlm_ddp.dataset import sources, splits
from vlm_ddp.dataset.index import Examples
from vlm_ddp.inputs import check
from vlm_ddp.inputs.micro_batch import MicroBatch, Request, Share
from vlm_ddp.nets import model_files
from vlm_ddp.nets.sampling import Sampling
from vlm_ddp.nets.trainable import Parts
from vlm_ddp.parallel import layers
from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.scoring.report import Table
from vlm_ddp.synthetic import demo
from vlm_ddp.tasklib import token_rows
from vlm_ddp.tasklib.video_tokenizer import Layout, VideoTokenizer, gif
from vlm_ddp.util import storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow, UserError

GIF = "data:image/gif;base64,"


def architecture(layers: int, width: int, heads: int, vocabulary: int, length: int) -> Any:
    """Gemma 2 has a norm before and after each sublayer, as CogVideo has. Its window and soft caps are turned off."""
    if width % (2 * heads):
        raise UserError(f"--width {width} must be a multiple of twice --heads {heads}")
    return Gemma2Config(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=-(-width // 24)
        * 64,  # 8/3 of the width: three matrices that weigh as much as two of 4
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        query_pre_attn_scalar=width // heads,
        max_position_embeddings=length,
        layer_types=["full_attention"] * layers,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": float(length),
        },  # no wave is much longer than a row
        sliding_window=length,
        **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping")),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    )


class Transformer(models.VisionLanguageModel):
    """A language model alone. All rows are equally long, so there is nothing to pack."""

    parts = Parts("", "", "model")

    def run(self, ids: Tensor, cache: Any = None) -> Tensor:
        return self.part("language")(
            ids, whole_rows=True, cache=cache, use_cache=cache is not None
        )[0]

    def sample(
        self, text: Tensor, count: int, codes: int, sampling: Sampling, seeds: list[int]
    ) -> Tensor:
        """[rows, count] tokens, all below `codes`."""
        cache, ids, drawn = DynamicCache(), text, []
        for place in range(count):
            logits = self.net.lm_head(self.run(ids, cache)[:, -1])[:, :codes]
            drawn.append(ids := sampling.choose(logits, [(seed, place) for seed in seeds])[:, None])
        return torch.cat(drawn, dim=1)


class TokenSplits(data.Splits):
    def __init__(self, dataset: str, options: sources.Options, layout: Layout) -> None:
        kind, _, name = dataset.partition(":")
        if kind == "demo" and name not in ("squares", "discs"):
            raise UserError(f"this task's drawn data is demo:squares and demo:discs, not {dataset}")
        self.path = demo.folder("moving") / f"{name}.npy" if kind == "demo" else Path(dataset)
        self.kind, self.name = "tokens", sources.name_of(self.path)
        self.options, self.layout, self.own, self.made = options, layout, ["all"], {}
        if options.split_by:
            raise UserError("--split-by needs a column, and rows of tokens have none")

    def read(self, split: str) -> Examples:
        return token_rows.read(self.path, self.layout, self.options.max_rows)


class Collator(data.Collator):
    def __getitem__(self, request: Request) -> Share:
        share, numbers = Share(request), request.numbers.tolist()
        size = self.one_pass()
        share.batches = [
            self.batch(numbers[start : start + size]) for start in range(0, len(numbers), size)
        ]
        share.tokens = len(numbers) * self.args.layout[-1]
        return self.counted(share)

    def row(self, number: int) -> np.ndarray:
        return self.examples.source(number).rows[int(self.examples.index["row"][number])]

    def batch(self, members: list[Any]) -> MicroBatch:
        rows = np.array(
            [self.row(number) for number in members] or [np.zeros(self.args.layout[-1])], np.int64
        )
        return MicroBatch(members, [], None, None, labels=torch.from_numpy(rows))  # [rows, tokens]

    def targets(self, batch: MicroBatch) -> int:
        return len(batch.numbers) * (self.args.layout[-1] - self.args.layout[0])

    def one_pass(self) -> int:
        return max(1, min(self.batch_size, self.args.pack_tokens // self.args.layout[-1]))


def direction(pixels: np.ndarray) -> str | None:
    """Where a shape on a plain background goes: the same way in every step, and further than sideways."""
    marked = np.abs(pixels - np.median(pixels, axis=(0, 1, 2))).sum(-1) > 96
    if not marked.any(axis=(1, 2)).all():
        return None
    steps = np.diff(
        [np.argwhere(frame).mean(0) for frame in marked], axis=0
    )  # [frames - 1, (down, right)]
    for name, (axis, sign) in {
        "down": (0, 1),
        "up": (0, -1),
        "right": (1, 1),
        "left": (1, -1),
    }.items():
        if len(steps) and (sign * steps[:, axis] > np.abs(steps[:, 1 - axis])).all():
            return name
    return None


class Task(evaluate.Task):
    remembered = ("layout", "layers", "width", "heads", "vocab_size")
    try_out = ("--prompt", "a red square moves left")
    main_metric = "right_direction"
    family = Transformer
    collates = Collator

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        add = parser.group(
            "text_to_video (the sizes are those of a new model, made unless --model is given)"
        )
        flags.add_layout(add)
        for name, default in {"layers": 12, "width": 768, "heads": 12}.items():
            add(
                f"--{name}",
                type=flags.POSITIVE,
                default=default,
                metavar="N",
                help="of the transformer",
            )
        add(
            "--vocab-size",
            type=flags.POSITIVE,
            metavar="N",
            help="patches and text (default: the tokenizer's)",
        )
        parser.set_defaults(
            model=None, lr=2e-4, questions_per_image=1, split_ratios=(949.0, 50.0, 1.0)
        )

    def splits(self, dataset: str, options: sources.Options) -> data.Splits:
        source = TokenSplits(dataset, options, Layout(*self.args.layout))
        self.use(
            VideoTokenizer.load(source.path if source.path.is_dir() else source.path.parent),
            dataset,
        )
        return source

    def use(self, tokenizer: VideoTokenizer | None, owner: str) -> None:
        """The same id must mean the same patch in all the data and in the model."""
        if tokenizer and self.processor and not tokenizer.same_as(self.processor):
            raise UserError(
                f"{owner} has another tokenizer than the rest; tokenize all clips into one --output"
            )
        if tokenizer and tokenizer.layout != Layout(*self.args.layout):
            raise UserError(f"{owner} was tokenized with --layout {tokenizer.layout}; pass that")
        self.processor = self.processor or tokenizer

    def asked(self, stored: model_files.ModelFiles, questions: list[str]) -> Examples:
        stored.download()
        self.use(VideoTokenizer.load(stored.folder), stored.name)
        if not self.processor or self.args.image:
            raise UserError(
                "this model draws clips: pass --prompt alone, and a checkpoint that holds its tokenizer"
            )
        try:
            rows = np.stack([self.processor.encode(question) for question in questions])
        except BadRow as error:
            raise UserError(f"--prompt: {error}") from None
        return token_rows.TokenSource(
            "prompts", rows, self.args.layout[0], self.processor
        ).indexed()

    def base_model(self) -> model_files.ModelFiles:
        args = self.args
        if args.model:
            return super().base_model()
        if args.use_lora or not (args.vocab_size or self.processor):
            raise UserError(
                "a new model trains without LoRA, and needs --vocab-size or a tokenizer beside its data"
            )
        sizes = (
            args.layers,
            args.width,
            args.heads,
            args.vocab_size or self.processor.vocabulary,
            args.layout[-1],
        )
        config = architecture(*sizes)

        def draw(folder: Path) -> None:
            torch.manual_seed(args.seed)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

        # Written once, so that ranks map it from its files like any other model, and none holds all of it.
        folder = storage.cached_folder(
            "new_models", repr((config.to_dict(), args.seed)).encode(), draw
        )
        return model_files.ModelFiles(
            str(folder), folder, info={"trained_from": "a new transformer"}
        )

    def set_up(self, stored: model_files.ModelFiles, examples: Examples) -> None:
        stored.download()
        self.use(VideoTokenizer.load(stored.folder), stored.name)
        config, length = stored.config(), self.args.layout[-1]
        if config.model_type not in ("gemma2", "llama", "mistral", "qwen2"):
            raise UserError(
                f"{stored.name} is a {config.model_type} model, and this task takes one like Gemma 2 or Llama"
            )
        self.vocabulary, self.faults = config.vocab_size, list[str]()
        if length > min(
            config.max_position_embeddings, getattr(config, "sliding_window", None) or length
        ):
            raise UserError(f"rows of {length} tokens are too long for {stored.name}")
        if self.processor and self.processor.vocabulary > self.vocabulary:
            raise UserError(
                f"the tokenizer has {self.processor.vocabulary} ids, and the model only {self.vocabulary}"
            )

    def usable(self, examples: Examples) -> Examples:
        highest: Any = [source.highest for source in examples.sources]  # type: ignore[attr-defined]
        starts = np.cumsum([0, *map(len, highest)])
        bad = (
            np.concatenate(highest)[starts[examples.index["source"]] + examples.index["row"]]
            >= self.vocabulary
        )
        self.faults += [
            f"{examples.where(n)}: a token is outside 0 to {self.vocabulary - 1}"
            for n in np.flatnonzero(bad).tolist()
        ]
        return examples.select(~bad)

    def check(self, sets: list[Examples], labelled: bool) -> None:
        check.report([(False, fault) for fault in self.faults], self.args.skip_bad_rows)

    def preview(self, path: Path, train_set: Examples, val_sets: dict[str, Examples]) -> None:
        for name, examples in ({"training": train_set} | val_sets).items():
            some = splits.subset(examples, 3)
            captions = [some.example(number).question for number in range(len(some))]
            log.info("\n  ".join([f"{name}: {examples.describe()}", *filter(None, captions)]))

    def loss(self, model: Any, batch: MicroBatch) -> Tensor:
        """Each token of each frame, from all before it. The caption is only read."""
        rows, text, real = batch.labels, self.args.layout[0], len(batch.numbers)
        hidden = model.run(rows[:, :-1])[:real, text - 1 :]
        return layers.summed_cross_entropy(
            model.net.lm_head, hidden.flatten(0, 1), rows[:real, text:].flatten()
        )

    def predict(
        self, model: Any, batch: MicroBatch, collator: data.Collator, ranks: Ranks
    ) -> evaluate.Predicted:
        sums, lines = {"loss": self.loss(model, batch)} if collator.loss else {}, []
        if collator.generate and self.processor:
            text, _, length = self.args.layout
            # Greedy decoding would paint the background for ever.
            sampling = Sampling(
                1.0 if self.args.temperature is None else self.args.temperature, self.args.top_p
            )
            clips = model.sample(
                batch.labels[:, :text],
                length - text,
                self.processor.codes,
                sampling,
                batch.numbers or [0],
            )
            for number, codes in zip(batch.numbers, clips, strict=False):
                pixels, caption = (
                    self.processor.pixels(codes),
                    collator.examples.example(number).question,
                )
                named, moved = (
                    re.findall(r"\bmoves (left|right|up|down)\b", caption.lower()),
                    direction(pixels),
                )
                line: dict[str, Any] = {
                    "prediction": moved or "",
                    "picture": GIF + base64.b64encode(gif(pixels)).decode(),
                }
                lines.append(
                    line
                    | (
                        {"answers": named, "error": int(moved not in named)}
                        if len(named) == 1
                        else {}
                    )
                )
        return sums, lines

    def metrics(self, predictions: Table) -> dict[str, float]:
        judged = [1 - line["error"] for line in predictions if line["answers"]]
        return {"right_direction": fmean(judged)} if judged else {}

    def write_extras(self, output: Path, examples: Examples, scores: evaluate.Scores) -> list[str]:
        names = [f"clip_{number + 1}.gif" for number in range(len(scores.predictions))]
        for name, line in zip(names, scores.predictions, strict=True):
            (output / name).write_bytes(base64.b64decode(line["picture"].removeprefix(GIF)))
        return names if len(names) < 4 else [f"{names[0]} to {names[-1]}"]
