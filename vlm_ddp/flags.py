"""The flags of every command. A task may add its own. Nothing heavy is imported here."""

import argparse
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from vlm_ddp.util import scripts_folder
from vlm_ddp.util.errors import UserError
from vlm_ddp.util.parsing import Parser, bounded, read_config

DEFAULT_MODEL = "florence-community/Florence-2-large-ft"
# docs/performance.md has the sweeps behind these two.
FULL_LR = 1e-5
LORA_LR = 3e-4
DEFAULT_RECORD_FORMAT = "questions"
SWITCH = argparse.BooleanOptionalAction


def parse_ratios(text: str) -> tuple[float, ...]:
    ratios = tuple(map(float, text.split(",")))
    in_range = all(0 <= ratio < math.inf for ratio in ratios)
    if len(ratios) not in (2, 3) or not in_range or ratios[0] == 0:
        raise ValueError(f"{text!r} is not two or three shares such as 949,50,1")
    if len(ratios) == 2:
        return (*ratios, 0.0)  # no test split
    return ratios


POSITIVE = bounded(int, lambda n: n > 0, "a whole number from 1")
COUNT = bounded(int, lambda n: 0 <= n < 2**63, "a whole number from 0")
AMOUNT = bounded(float, lambda x: 0 <= x < math.inf, "a number from 0")
FRACTION = bounded(float, lambda x: 0 <= x < 1, "a number from 0 to under 1")
PAIR = bounded(str, lambda text: "=" in text, "of the form ROLE=COLUMN")
RATIOS = bounded(parse_ratios, bool, "two or three shares such as 949,50,1")
SHARE = bounded(float, lambda x: 0 < x <= 1, "a number over 0 and up to 1")
TEMPLATE = bounded(
    str, lambda text: text.count("{question}") == 1, "a text with {question} in it once"
)
NAME = bounded(str, lambda text: bool(re.fullmatch(r"[^./\\][^/\\]*", text)), "a plain folder name")


def parser_for(name: str, description: str | None, config: bool = True) -> Parser:
    """Its help shows the command as this user types it: `vlm-ddp train`, or the script."""
    command = scripts_folder.command(name)
    description = (description or "").replace(scripts_folder.BY_HAND[name], command)
    return Parser(command, description, config)


def add_shared(parser: Parser) -> None:
    """The flags that training and evaluation both take."""
    add = parser.group("data")
    add(
        "--dataset",
        metavar="SOURCE",
        help="docvqa, cauldron[:CONFIG,...], vqainstruct, demo, a file, a folder, "
        "a Hub id[:CONFIG], or a mixture file",
    )
    add(
        "--columns",
        nargs="+",
        type=PAIR,
        default=[],
        metavar="ROLE=COLUMN",
        help="for columns with unusual names",
    )
    add(
        "--fields",
        nargs="+",
        default=[],
        metavar="COLUMN",
        help="columns that each answer one question",
    )
    add(
        "--record-format",
        choices=("questions", "json"),
        help="a question for each field, or one JSON answer "
        f"(default: the checkpoint's, or {DEFAULT_RECORD_FORMAT})",
    )
    add(
        "--ignore-columns",
        nargs="+",
        default=[],
        metavar="COLUMN",
        help="read the rows as if without these",
    )
    add(
        "--skip-empty-cells",
        action=SWITCH,
        default=False,
        help="an empty field is unlabelled, not absent",
    )
    add(
        "--image-root",
        metavar="DIR",
        help="image paths are relative to this (default: the file's folder)",
    )
    add(
        "--prompts-file", metavar="FILE", help="prompts to draw from for captions, one on each line"
    )
    add(
        "--max-rows",
        type=POSITIVE,
        metavar="N",
        help="of each file, split or config; fetches only what it needs",
    )
    add(
        "--split-ratios",
        type=RATIOS,
        metavar="A,B,C",
        help="train, validation and test shares, for data without",
    )
    add(
        "--split-by",
        metavar="COLUMN",
        help="keep rows with the same value in one split (default: by document)",
    )
    add(
        "--data-dir",
        metavar="DIR",
        help="holds local copies named DocumentVQA, the_cauldron or Docmatix",
    )
    add("--skip-bad-rows", action=SWITCH, default=False, help="count bad rows and leave them out")

    add = parser.group("model")
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a Hub id, a model's folder, a checkpoint or a run's folder",
    )
    add(
        "--processor",
        metavar="DIR",
        help="a folder or Hub id with another processor (default: the model's)",
    )
    add(
        "--prompt-template",
        type=TEMPLATE,
        metavar="TEXT",
        help="wraps each {question} (default: the model's)",
    )
    add(
        "--image-size",
        type=POSITIVE,
        metavar="N",
        help="the longest edge, or for Qwen and the like an area of N x N "
        "(default: the processor's)",
    )
    add(
        "--min-pixels",
        type=POSITIVE,
        metavar="N",
        help="of an image or frame; Qwen3-VL has 1,024 to a token",
    )
    add(
        "--max-pixels",
        type=POSITIVE,
        metavar="N",
        help="of an image or frame, instead of --image-size",
    )
    add(
        "--image-fit",
        choices=("pad", "stretch"),
        help="make images square first (default: the processor's way)",
    )
    add(
        "--video-frames",
        type=POSITIVE,
        metavar="N",
        help="evenly spaced frames of each clip (default: 8)",
    )
    add(
        "--max-length",
        type=POSITIVE,
        metavar="N",
        help="turns that don't fit are dropped (default: the model's limit)",
    )
    add(
        "--max-new-tokens",
        type=POSITIVE,
        metavar="N",
        help="of an answer (default: fits the training answers)",
    )
    add(
        "--temperature",
        type=AMOUNT,
        metavar="T",
        help="over 0 samples (default: greedy answers, and 1 for clips)",
    )
    add(
        "--top-p",
        type=SHARE,
        default=1.0,
        metavar="P",
        help="sample from the likeliest tokens that add up to this",
    )

    add = parser.group("machine")
    add("--nproc", type=POSITIVE, metavar="N", help="processes (default: one for each GPU, else 1)")
    add(
        "--precision",
        choices=("auto", "bf16", "fp16", "tf32", "fp32"),
        default="auto",
        help="what the model computes in",
    )
    add(
        "--sharing",
        choices=("auto", "prefix", "features", "none"),
        default="auto",
        help="what an image's questions share; auto is the most that is exact for the model",
    )
    add(
        "--attention",
        choices=("auto", "sdpa", "eager"),
        default="auto",
        help="kernels that can isolate examples",
    )
    add(
        "--speed-ups",
        action=SWITCH,
        default=True,
        help="replace stock layers with faster ones that compute the same",
    )
    add(
        "--eval-batch-size",
        type=POSITIVE,
        default=128,
        metavar="N",
        help="questions in one rank's micro-batch",
    )
    add(
        "--pack-tokens",
        type=POSITIVE,
        default=16384,
        metavar="N",
        help="a micro-batch with more tokens is split",
    )
    add(
        "--pack-images",
        type=POSITIVE,
        default=32,
        metavar="N",
        help="a micro-batch with more images is split",
    )
    add(
        "--num-workers",
        type=COUNT,
        metavar="N",
        help="loader workers per rank (default: up to 4 on a GPU, else 0)",
    )
    add(
        "--feature-cache",
        action=SWITCH,
        default=True,
        help="keep a frozen vision tower's output on disk",
    )
    add(
        "--cache-gb",
        type=AMOUNT,
        metavar="GB",
        help="its budget (default: 50, or half the free space if less)",
    )
    add(
        "--timeout-minutes",
        type=AMOUNT,
        default=30,
        metavar="M",
        help="how long a rank waits for the others",
    )


def train_parser(description: str | None = None) -> Parser:
    parser = parser_for("train", description)
    add_shared(parser)

    add = parser.group("what trains")
    add(
        "--task",
        metavar="NAME",
        help="a file in tasks/; with --help, its flags show (default: question answering)",
    )
    add("--use-lora", action=SWITCH, default=False, help="train adapters, and freeze the rest")
    add("--lora-rank", type=POSITIVE, default=8, metavar="R", help="the adapters' width")
    add(
        "--lora-alpha",
        type=POSITIVE,
        default=8,
        metavar="A",
        help="they are scaled by alpha / sqrt(rank)",
    )
    add("--lora-dropout", type=FRACTION, default=0.05, metavar="P", help="on their input")
    add(
        "--lora-targets",
        nargs="+",
        default=["language"],
        metavar="PATTERN",
        help="linear layers that get one",
    )
    add("--dora", action=SWITCH, default=False, help="LoRA with a learned magnitude")
    add("--qlora", action=SWITCH, default=False, help="LoRA on a language model held in 4 bits")
    add(
        "--freeze",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="vision, projector, language, or a name pattern",
    )
    add(
        "--unfreeze",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="trains in full, despite --freeze or --use-lora",
    )
    add(
        "--prefix",
        choices=("trained", "detached", "frozen"),
        default="trained",
        help="the language model's pass over the leading images: with a gradient, without one, "
        "or with the starting weights and from the cache",
    )
    add(
        "--train-on-held-out",
        action=SWITCH,
        default=False,
        help="the documents that an earlier run of --model held out may train",
    )
    add(
        "--augment",
        action=SWITCH,
        default=False,
        help="vary the training images mildly, as scans vary",
    )
    add(
        "--dropout",
        type=FRACTION,
        metavar="P",
        help="replaces the model's dropout and drop path rates",
    )

    add = parser.group("optimizer")
    add("--epochs", type=POSITIVE, default=10, metavar="N", help="passes over the data")
    add(
        "--max-steps",
        type=POSITIVE,
        metavar="N",
        help="overrides the epochs, and sets the schedule's length",
    )
    add(
        "--batch-size",
        type=POSITIVE,
        default=6,
        metavar="N",
        help="questions in one rank's micro-batch",
    )
    add(
        "--global-batch-size",
        type=POSITIVE,
        metavar="N",
        help="questions per step (default: batch size x ranks)",
    )
    add(
        "--questions-per-image",
        type=POSITIVE,
        default=4,
        metavar="N",
        help="the most that stay together",
    )
    add("--lr", type=AMOUNT, help=f"the peak rate (default: {FULL_LR:g}; with LoRA {LORA_LR:g})")
    for part in ("vision", "projector"):
        add(f"--{part}-lr", type=AMOUNT, metavar="LR", help=f"the {part} part's own peak rate")
    add(
        "--schedule",
        choices=("linear", "cosine", "constant"),
        default="linear",
        help="after the warm-up",
    )
    add(
        "--warmup-ratio",
        type=FRACTION,
        default=0.0,
        metavar="R",
        help="the share of steps that warm up",
    )
    add("--min-lr", type=AMOUNT, default=0.0, metavar="LR", help="where the schedule ends")
    add("--betas", type=FRACTION, nargs=2, default=[0.9, 0.999], metavar="B", help="AdamW's")
    add("--weight-decay", type=AMOUNT, default=0.0, metavar="W", help="spares norms and biases")
    add("--max-grad-norm", type=AMOUNT, default=1.0, metavar="N", help="0 turns clipping off")
    add(
        "--seed",
        type=COUNT,
        default=42,
        help="for the order of examples, adapters, dropout and augmentation",
    )

    add = parser.group("scaling")
    add(
        "--parallel",
        choices=("ddp", "zero", "fsdp"),
        default="ddp",
        help="zero shards the optimizer, fsdp all",
    )
    add(
        "--tensor-parallel",
        type=POSITIVE,
        default=1,
        metavar="N",
        help="ranks that split each language layer",
    )
    add(
        "--activation-checkpointing",
        action=SWITCH,
        default=False,
        help="less memory for a third more time",
    )
    add("--compile", action=SWITCH, default=False, help="torch.compile each layer")
    add("--deterministic", action=SWITCH, default=False, help="GPU kernels that repeat bit for bit")

    add = parser.group("validation and logging")
    add(
        "--val-dataset",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]SOURCE",
        help="repeatable",
    )
    add(
        "--validation",
        action=SWITCH,
        default=True,
        help="with no validation data, some images are held out",
    )
    add("--val-metrics", choices=("all", "loss"), default="all", help="loss skips generation")
    add(
        "--eval-steps",
        type=POSITIVE,
        default=1000,
        metavar="N",
        help="also at step 0 and at each epoch's end",
    )
    add(
        "--max-val-item-count",
        type=POSITIVE,
        default=1000,
        metavar="N",
        help="questions of each set",
    )
    add(
        "--log-steps",
        type=POSITIVE,
        default=10,
        metavar="N",
        help="steps between rows of metrics.jsonl",
    )
    add("--log-gradients", action=SWITCH, default=False, help="also log param_norm and zero_grads")
    add(
        "--report-to",
        nargs="+",
        choices=("wandb", "tensorboard", "none"),
        default=["wandb"],
        help="trackers",
    )
    add(
        "--log-predictions",
        action=SWITCH,
        default=False,
        help="send questions and answers to wandb as a table",
    )
    add(
        "--benchmark",
        action=SWITCH,
        default=False,
        help="report rates, time waiting for data and peak memory",
    )
    add(
        "--preview",
        nargs="?",
        const="preview.html",
        metavar="FILE",
        help="show what the model would see, and exit",
    )

    add = parser.group("saving and resuming")
    add(
        "--run-name",
        type=NAME,
        metavar="NAME",
        help="the same name resumes (default: two friendly words)",
    )
    add(
        "--output-dir",
        default="./model_checkpoints",
        metavar="DIR",
        help="holds one folder for each run",
    )
    add("--save-steps", type=POSITIVE, metavar="N", help="also save every N steps")
    add(
        "--save-minutes",
        type=AMOUNT,
        default=30,
        metavar="M",
        help="the longest time between checkpoints",
    )
    add(
        "--keep-checkpoints", type=POSITIVE, default=3, metavar="N", help="step_N folders that stay"
    )
    add("--exit-after-minutes", type=AMOUNT, metavar="M", help="then save and exit with status 75")
    add("--resume-from", metavar="PATH", help="continue this checkpoint")
    add(
        "--overwrite",
        action=SWITCH,
        default=False,
        help="move the run's folder aside and start over",
    )
    add("--push-to-hub", metavar="REPO", help="upload the best checkpoint")
    add("--public", action=SWITCH, default=False, help="allow that repository to be public")
    return parser


def task_named(argv: Sequence[str] | None) -> str | None:
    """The task adds flags of its own, so it is needed before the rest can be parsed."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--task", "--config"):
        parser.add_argument(flag, nargs="?")
    known, _ = parser.parse_known_args(argv)
    if known.task:
        return known.task
    if known.config:
        return read_config(known.config).get("task")
    return None


def parse_train(
    argv: Sequence[str] | None = None, description: str | None = None, task: Any = None
) -> Namespace:
    parser = train_parser(description)
    if task:
        task.add_flags(parser)
    args = parser.parse(argv)
    args.use_lora = args.use_lora or args.dora or args.qlora
    args.lr_is_default = args.lr is None
    if args.lr_is_default and args.use_lora:
        args.lr = task.lora_lr if task else LORA_LR
    elif args.lr_is_default:
        args.lr = task.full_lr if task else FULL_LR
    check_training_flags(args)
    check_image_sizes(args)
    return args


def check_training_flags(args: Namespace) -> None:
    if not args.dataset:
        raise UserError("--dataset is required (see --help)")
    if args.val_dataset and not args.validation:
        raise UserError("--no-validation contradicts --val-dataset")
    if args.overwrite and args.resume_from:
        raise UserError("--overwrite starts over, and --resume-from continues: pass one")
    if not (args.lr or args.vision_lr or args.projector_lr):
        raise UserError("--lr 0 would change no weight. To score a model, use evaluate.py")
    if args.min_lr > args.lr:
        raise UserError("--min-lr is above --lr")
    if args.qlora and (args.parallel == "fsdp" or args.tensor_parallel > 1):
        raise UserError("--qlora's 4-bit weights can't be sharded; use --parallel ddp or zero")
    if args.qlora and "language" in args.unfreeze:
        raise UserError("--qlora's 4-bit weights can't train; drop 'language' from --unfreeze")
    if args.dora and args.tensor_parallel > 1:
        raise UserError("--dora needs whole weight rows, which --tensor-parallel splits")


def check_image_sizes(args: Namespace) -> None:
    if args.image_size and args.max_pixels:
        raise UserError("--image-size and --max-pixels set the same limit: pass one")
    max_pixels = args.image_size**2 if args.image_size else args.max_pixels
    if args.min_pixels and max_pixels and args.min_pixels > max_pixels:
        raise UserError("--min-pixels is above the most pixels allowed")


def evaluate_parser(description: str | None = None) -> Parser:
    parser = parser_for("evaluate", description)
    add_shared(parser)
    add = parser.group("what to answer")
    add("--split", help="of --dataset (default: validation, or all of a file)")
    add("--limit", type=POSITIVE, metavar="N", help="score a fixed subset of N questions")
    add(
        "--loss", action=SWITCH, default=False, help="also compute the loss of the expected answers"
    )
    add(
        "--image",
        "--video",
        metavar="PATH",
        help="a document, a clip or a folder of them, instead of --dataset",
    )
    add(
        "--question",
        "--prompt",
        action="extend",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="repeatable (default: those of training)",
    )
    add("--questions-file", metavar="FILE", help="the same, one on each line")
    add(
        "--by-page",
        action=SWITCH,
        help="each page of a file is a document (default: unless the model trained on several)",
    )
    add(
        "--min-confidence",
        type=bounded(float, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
        default=0.9,
        metavar="P",
        help="the sheet marks answers below this as doubtful",
    )
    add(
        "--output",
        metavar="DIR",
        help="for the results (default: ./evaluation; one image prints them)",
    )
    return parser


def parse_evaluate(argv: Sequence[str] | None = None, description: str | None = None) -> Namespace:
    args = evaluate_parser(description).parse(argv)
    asks = bool(args.image or args.question or args.questions_file)
    if bool(args.dataset) == asks:
        raise UserError("pass either --dataset, or --image (see --help)")
    if args.image and os.path.isdir(args.image):
        args.skip_bad_rows = True  # no score depends on a bad file, and the sheet names it
    check_image_sizes(args)
    return args


def export_parser(description: str | None = None) -> Parser:
    parser = parser_for("export", description, config=False)
    add = parser.add_argument
    add("checkpoint", help="a checkpoint, a run's folder, or an adapter on the Hub")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="the others halve the size, and round away a part of what an adapter learnt",
    )
    add(
        "--without-edits",
        action="store_true",
        help="write the weights although the model was trained with an edited forward pass",
    )
    add("--push-to-hub", metavar="REPO", help="also upload it")
    add("--public", action="store_true", help="allow that repository to be public")
    return parser


def add_layout(add: Callable[..., Any]) -> None:
    add(
        "--layout",
        type=POSITIVE,
        nargs=3,
        default=[64, 464, 2064],
        metavar="N",
        help="where a row's text ends, its first frame, and the row",
    )


def tokenize_parser(description: str | None = None) -> Parser:
    parser = parser_for("tokenize", description, config=False)
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="rows with a video and a caption, in any format that training reads",
    )
    add("--output", required=True, metavar="DIR", help="for the tokens and their tokenizer")
    add_layout(add)
    add("--codes", type=POSITIVE, default=1024, metavar="N", help="entries of a new codebook")
    add("--patch", type=POSITIVE, default=8, metavar="N", help="pixels along the side of a token")
    return parser


def settings(args: Namespace) -> dict[str, Any]:
    """The flags that describe a run, as `--config` reads them."""
    one_off = ("config", "argv", "overwrite", "resume_from", "preview", "lr_is_default")
    lasting = {key: value for key, value in vars(args).items() if key not in one_off}
    return json.loads(json.dumps(lasting))  # tuples become lists, as they are when read back
