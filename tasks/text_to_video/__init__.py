"""A causal transformer that continues a caption with frames of tokens, after CogVideo's first
stage.

python train_ddp.py --config recipes/text_to_video_small.yaml
python evaluate.py --model model_checkpoints/NAME --prompt "a red square moves left" --output clips
"""

import base64
import math
import re
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, DynamicCache, Gemma2Config

import data
import tasks
from models import VLM
from tasks.text_to_video import token_rows
from tasks.text_to_video.video_tokenizer import Layout, VideoTokenizer, gif
from vlm_ddp import flags
from vlm_ddp.dataset import Example, Examples, Options, Splits, sources, splits
from vlm_ddp.inputs import Encoded, ImageInput, MicroBatch, check
from vlm_ddp.nets import ModelFiles
from vlm_ddp.nets.generation import Sampling
from vlm_ddp.parallel import Ranks
from vlm_ddp.scoring import Line, Scores
from vlm_ddp.util import storage
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow, UserError

GIF = "data:image/gif;base64,"


def architecture(layers: int, width: int, heads: int, vocabulary: int, length: int) -> Gemma2Config:
    """Gemma 2 has a norm before and after each sublayer, as CogVideo has."""
    if width % (2 * heads):
        raise UserError(f"--width {width} must be a multiple of twice --heads {heads}")
    return Gemma2Config(
        vocab_size=vocabulary,
        hidden_size=width,
        # 8/3 of the width, so that its three matrices weigh as much as two of 4 times the width.
        intermediate_size=math.ceil(width / 24) * 64,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        query_pre_attn_scalar=width // heads,
        max_position_embeddings=length,
        # No rotary wave is much longer than a row.
        rope_parameters={"rope_type": "default", "rope_theta": float(length)},
        # Its window and its soft caps are turned off.
        layer_types=["full_attention"] * layers,
        sliding_window=length,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
    )


def hidden_states(model: VLM, ids: Tensor, cache: Cache | None = None) -> Tensor:
    """All rows are equally long, so there is nothing to pack."""
    output = model.language_model(input_ids=ids, cache=cache, use_cache=cache is not None)
    return output.last_hidden_state


def sample(
    model: VLM, text: Tensor, count: int, codes: int, sampling: Sampling, seeds: list[int]
) -> Tensor:
    """[rows, count] tokens, all below `codes`."""
    cache, ids, drawn = DynamicCache(), text, []
    for place in range(count):
        logits = model.head(hidden_states(model, ids, cache)[:, -1])[:, :codes]
        ids = sampling.choose(logits, [(seed, place) for seed in seeds])[:, None]
        drawn.append(ids)
    return torch.cat(drawn, dim=1)


class Collator(data.Collator):
    """The rows of ids go in `batch.extra`."""

    def encode(self, index: int, example: Example, images: list[ImageInput]) -> Encoded:
        return Encoded(index)

    def fits(self, chunk: list[Encoded]) -> bool:
        return len(chunk) <= self.examples_per_batch()

    def examples_per_batch(self) -> int:
        return max(1, min(self.batch_size, self.args.pack_tokens // self.args.layout[-1]))

    def collate(self, chunk: list[Encoded]) -> MicroBatch:
        text, _, length = self.args.layout
        indices = [encoded.index for encoded in chunk]
        rows = [self.row(index) for index in indices] or [np.zeros(length)]  # or a dummy
        batch = MicroBatch(indices, count=len(indices) * (length - text) if self.loss else 0)
        batch.extra = torch.from_numpy(np.array(rows, np.int64))  # [rows, tokens]
        batch.stats.update(examples=len(indices), tokens=len(indices) * length)
        return batch

    def row(self, index: int) -> np.ndarray:
        return self.examples.source(index).rows[int(self.examples.index["row"][index])]


def direction(pixels: np.ndarray) -> str | None:
    """Where a shape on a plain background goes in every step, further than it goes sideways."""
    background = np.median(pixels, axis=(0, 1, 2))
    in_shape = np.abs(pixels - background).sum(-1) > 96
    if not in_shape.any(axis=(1, 2)).all():
        return None
    centres = [np.argwhere(frame).mean(0) for frame in in_shape]
    steps = np.diff(centres, axis=0)  # [frames - 1, (down, right)]
    ways = {"down": (0, 1), "up": (0, -1), "right": (1, 1), "left": (1, -1)}
    for name, (axis, sign) in ways.items():
        if len(steps) and (sign * steps[:, axis] > np.abs(steps[:, 1 - axis])).all():
            return name
    return None


class Task(tasks.Task):
    main_metric = "right_direction"
    line_scores = ()
    remembered = ("layout", "layers", "width", "heads", "vocab_size")
    try_out = ("--prompt", "a red square moves left")
    collator_class = Collator
    has_prompts = False

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        add = parser.group("text_to_video (the sizes are for a new model, made without --model)")
        flags.add_layout(add)
        whole_number = partial(add, type=flags.POSITIVE, metavar="N")
        for name, default in {"layers": 12, "width": 768, "heads": 12}.items():
            whole_number(f"--{name}", default=default, help="of the transformer")
        whole_number("--vocab-size", help="patches and text (default: the tokenizer's)")
        parser.set_defaults(
            model=None, lr=2e-4, questions_per_image=1, split_ratios=(949.0, 50.0, 1.0)
        )

    def open_dataset(self, dataset: str, options: Options) -> Splits:
        kind, _, name = dataset.partition(":")
        if kind == "demo" and name not in ("squares", "discs"):
            raise UserError(f"this task's drawn data is demo:squares and demo:discs, not {dataset}")
        if options.split_by:
            raise UserError("--split-by needs a column, and rows of tokens have none")
        path = token_rows.drawn_folder() / f"{name}.npy" if kind == "demo" else Path(dataset)

        def read(split: str) -> Examples:
            examples = token_rows.read(path, Layout(*self.args.layout), options.max_rows)
            self.use_tokenizer(token_sources(examples)[0].tokenizer, dataset)
            return examples

        return Splits(sources.name_of(path), ["all"], read, options)

    def use_tokenizer(self, tokenizer: VideoTokenizer | None, owner: str) -> None:
        """The same id must mean the same patch in all the data and in the model."""
        if tokenizer is None:
            return
        if self.processor and not tokenizer.same_as(self.processor):
            raise UserError(
                f"{owner} has another tokenizer than the rest; tokenize all clips into one --output"
            )
        if tokenizer.layout != Layout(*self.args.layout):
            raise UserError(f"{owner} was tokenized with --layout {tokenizer.layout}; pass that")
        self.processor = tokenizer

    def use_tokenizer_of(self, files: ModelFiles) -> None:
        files.download()
        self.use_tokenizer(VideoTokenizer.load(files.folder), files.name)

    def from_command_line(self, files: ModelFiles, questions: list[str]) -> Examples:
        self.use_tokenizer_of(files)
        if not self.processor or self.args.image:
            raise UserError(
                "this model draws clips: pass --prompt alone, and a checkpoint with its tokenizer"
            )
        try:
            rows = np.stack([self.processor.encode(question) for question in questions])
        except BadRow as error:
            raise UserError(f"--prompt: {error}") from None
        source = token_rows.TokenSource("prompts", rows, self.args.layout[0], self.processor)
        return source.indexed()

    def base_model(self) -> ModelFiles:
        args = self.args
        if args.model:
            return super().base_model()
        if args.use_lora or not (args.vocab_size or self.processor):
            raise UserError(
                "a new model trains without LoRA, and needs --vocab-size or a tokenizer beside "
                "its data"
            )
        vocabulary = args.vocab_size or self.processor.vocabulary
        config = architecture(args.layers, args.width, args.heads, vocabulary, args.layout[-1])

        def draw(folder: Path) -> None:
            torch.manual_seed(args.seed)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

        # Written once, so that ranks map it from its files, and none holds all of it.
        key = repr((config.to_dict(), args.seed)).encode()
        folder = storage.cached_folder("new_models", key, draw)
        return ModelFiles(str(folder), folder, info=Info(trained_from="a new transformer"))

    def load_processor(self, files: ModelFiles, examples: Examples) -> None:
        if self.args.dataset:  # otherwise `from_command_line` has done it
            self.use_tokenizer_of(files)
        config, length = files.config(), self.args.layout[-1]
        if config.model_type not in ("gemma2", "llama", "mistral", "qwen2"):
            raise UserError(
                f"{files.name} is a {config.model_type} model, and this task takes one like "
                "Gemma 2 or Llama"
            )
        window = getattr(config, "sliding_window", None) or length
        if length > min(config.max_position_embeddings, window):
            raise UserError(f"rows of {length} tokens are too long for {files.name}")
        self.vocabulary = config.vocab_size
        if self.processor and self.processor.vocabulary > self.vocabulary:
            raise UserError(
                f"the tokenizer has {self.processor.vocabulary} ids, and the model only "
                f"{self.vocabulary}"
            )

    def usable(self, examples: Examples) -> Examples:
        highest_id = np.zeros(len(examples), np.uint64)
        for number, source in enumerate(token_sources(examples)):
            from_source = examples.index["source"] == number
            highest_id[from_source] = source.highest[examples.index["row"][from_source]]
        bad = highest_id >= self.vocabulary
        cause = f"a token is outside 0 to {self.vocabulary - 1}"
        faults = [f"{examples.where(index)}: {cause}" for index in np.flatnonzero(bad).tolist()]
        if faults and not self.args.skip_bad_rows:  # name those of the other splits too
            faults = [
                f"{source.where(row)}: {cause}"
                for source in token_sources(examples)
                for row in np.flatnonzero(source.highest >= self.vocabulary).tolist()
            ]
        check.report(faults, self.args.skip_bad_rows)
        return examples.select(~bad)

    def preview(self, path: Path, train_set: Examples, val_sets: dict[str, Examples]) -> None:
        for name, examples in ({"training": train_set} | val_sets).items():
            some = splits.subset(examples, 3)
            captions = [some.example(index).question for index in range(len(some))]
            log.info("\n  ".join([f"{name}: {examples.describe()}", *filter(None, captions)]))

    def loss(self, model: VLM, batch: MicroBatch) -> dict[str, Tensor]:
        """Each token of each frame, from all before it. The caption is only read."""
        rows, text = batch.extra, self.args.layout[0]
        real = len(batch.indices)  # none in a dummy
        hidden = hidden_states(model, rows[:, :-1])[:real, text - 1 :]
        return {"loss": -model.logprobs(hidden.flatten(0, 1), rows[:real, text:].flatten()).sum()}

    def predict(
        self, model: VLM, batch: MicroBatch, examples: Examples, ranks: Ranks
    ) -> list[Line]:
        if not self.processor:  # nothing can turn the ids into pixels
            return []
        args = self.args
        text, _, length = args.layout
        # Greedy decoding would paint the background for ever.
        sampling = Sampling(1.0 if args.temperature is None else args.temperature, args.top_p)
        captions, seeds = batch.extra[:, :text], batch.indices or [0]
        clips = sample(model, captions, length - text, self.processor.codes, sampling, seeds)
        lines = []
        for index, codes in zip(batch.indices, clips, strict=False):
            pixels = self.processor.pixels(codes)
            moved = direction(pixels)
            picture = GIF + base64.b64encode(gif(pixels)).decode()
            line: Line = {"prediction": moved or "", "picture": picture}
            caption = examples.example(index).question.lower()
            named = re.findall(r"\bmoves (left|right|up|down)\b", caption)
            if len(named) == 1:
                line |= {"answers": named, "error": int(moved not in named)}
            lines.append(line)
        return lines

    def metrics(self, predictions: list[Line]) -> dict[str, float]:
        judged = [1 - line["error"] for line in predictions if line["answers"]]
        return {"right_direction": fmean(judged)} if judged else {}

    def write_files(self, folder: Path, scores: Scores) -> list[str]:
        names = [f"clip_{number + 1}.gif" for number in range(len(scores.predictions))]
        for name, line in zip(names, scores.predictions, strict=True):
            (folder / name).write_bytes(base64.b64decode(line["picture"].removeprefix(GIF)))
        return names if len(names) < 4 else [f"{names[0]} to {names[-1]}"]


def token_sources(examples: Examples) -> list[token_rows.TokenSource]:
    return [source for source in examples.sources if isinstance(source, token_rows.TokenSource)]
