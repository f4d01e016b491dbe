"""What the log says when a run starts."""

import shlex
import textwrap
from argparse import Namespace
from typing import Any

from vlm_ddp import flags
from vlm_ddp.nets import Backbone, speed
from vlm_ddp.nets.loading import trainable
from vlm_ddp.util import parsing
from vlm_ddp.util.checkpoint_info import Verdict
from vlm_ddp.util.console import log


def describe_model(model: Backbone, verdict: Verdict) -> None:
    summary = trainable.summary(model.net, model.parts)
    beside = [w for name, w in model.named_parameters() if not name.startswith("net.")]
    added = sum(weight.numel() for weight in beside if weight.requires_grad)
    if added:
        summary += f", and {added:,} that an edit has added"
    log.info(f"Parameters that train: {summary}.")
    for line in (*speed.describe(model), *verdict.report):
        log.info(line)


def describe_config(args: Namespace) -> None:
    now = flags.settings(args)
    keys = [key for key in parsing.read_config(args.config) if now.get(key)]
    text = f"Settings: {', '.join(f'{key}={now[key]}' for key in keys)}."
    log.info(textwrap.fill(text, 120, subsequent_indent="  ", break_on_hyphens=False))


def describe_changes(changes: list[str], steps_before: int, steps: int) -> None:
    if changes:
        log.info(f"Changed: {'; '.join(changes)}.")
    if steps_before != steps:
        log.info(f"The schedule is recomputed for {steps} steps instead of {steps_before}.")


def describe_migration(added_flags: dict[str, Any], data_before: str, data: str) -> None:
    words = []
    for name, value in added_flags.items():
        words.append("--" + name.replace("_", "-"))
        if isinstance(value, list):
            words += value
    log.info(f"This run began in format 1. It keeps its split, and gets {shlex.join(words)}.")
    if data != data_before:
        log.info(
            f"Its rows now read differently, and it goes on with today's reading: {data}, "
            f"where it had {data_before}."
        )
