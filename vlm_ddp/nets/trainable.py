"""Which weights train: by part, by name pattern, and which layers get an adapter."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

import peft
from torch import nn
from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

from vlm_ddp.util.errors import UserError


class Parts(NamedTuple):
    """Where a model keeps its three parts."""

    vision: str
    projector: str
    language: str

    def of(self, name: str) -> str:
        inside = [
            part
            for part in ("projector", "vision")
            if f"{name}.".startswith(f"{getattr(self, part)}.")
        ]
        return inside[0] if inside else "language"


def matching(flag: str, patterns: list[str], names: Iterable[str], parts: Parts) -> set[str]:
    """A pattern is a part, or whole pieces of a dotted name with * as a wildcard: `q_proj`, `layers.1?.mlp`."""
    names, found = list(names), set()
    for pattern in patterns:
        if pattern in parts._fields:
            own = {name for name in names if parts.of(name) == pattern}
        else:
            own = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not own:
            endings = ", ".join(
                sorted({name.removesuffix(".weight").rpartition(".")[2] for name in names})[:24]
            )
            raise UserError(
                f"{flag} {pattern} matches nothing; use vision, projector, language, or one of {endings}"
            )
        found |= own
    return found


def choose(net: nn.Module, parts: Parts, args: Namespace) -> tuple[set[str], set[str]]:
    """(frozen, unfrozen) parameter names. `--unfreeze` wins. A tied weight is meant under any of its names."""
    parameters = dict(net.named_parameters(remove_duplicate=False))

    def with_tied(flag: str, patterns: list[str]) -> set[str]:
        chosen = {id(parameters[name]) for name in matching(flag, patterns, parameters, parts)}
        return {name for name, parameter in parameters.items() if id(parameter) in chosen}

    unfrozen = with_tied("--unfreeze", args.unfreeze)
    return with_tied("--freeze", args.freeze) - unfrozen, unfrozen


def lora_config(
    net: nn.Module, parts: Parts, args: Namespace, unused: tuple[str, ...]
) -> peft.LoraConfig:
    frozen, unfrozen = choose(net, parts, args)
    owners = {name.rpartition(".")[0] for name in unfrozen if not name.startswith(unused)}
    whole = sorted(
        name for name in owners if not name.startswith(tuple(f"{owner}." for owner in owners))
    )
    linear = [
        name for name, module in net.named_modules() if isinstance(module, nn.Linear | Conv1D)
    ]
    # The output layer is large and often tied, so it gets an adapter only when it is named.
    layers = [name for name in linear if name != "lm_head" or name in args.lora_targets]
    targets = [
        name
        for name in sorted(matching("--lora-targets", args.lora_targets, layers, parts))
        if f"{name}.weight" not in frozen
        and not f"{name}.".startswith((*unused, *(f"{owner}." for owner in whole)))
    ]
    if not targets:
        raise UserError(
            "--freeze and --unfreeze leave no layer for an adapter; change them, or drop --use-lora"
        )
    return peft.LoraConfig(
        r=args.lora_rank,
        lora_alpha=args.lora_alpha,
        lora_dropout=args.lora_dropout,
        use_rslora=True,
        use_dora=args.dora,
        init_lora_weights="gaussian",
        target_modules=targets,
        modules_to_save=whole or None,
    )


def summary(net: nn.Module, parts: Parts) -> str:
    trained, total = Counter[str](), Counter[str]()
    for name, parameter in net.named_parameters():
        count = parameter.numel() * (
            2 if hasattr(parameter, "quant_state") else 1
        )  # two 4-bit values to a byte
        total[parts.of(name)] += count
        trained[parts.of(name)] += count * parameter.requires_grad
    return ", ".join(
        f"{part} {trained[part]:,} of {total[part]:,}" for part in parts._fields if total[part]
    )
