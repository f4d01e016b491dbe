"""Which weights train: by part, by name pattern, and which layers get an adapter."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

from vlm_ddp.util.errors import UserError


class Parts(NamedTuple):
    """Where a model keeps its three parts."""

    vision: str
    projector: str
    language: str

    def of(self, name: str) -> str:
        for part in ("projector", "vision"):  # the projector may lie inside the tower
            if is_within(name, [getattr(self, part)]):
                return part
        return "language"


def is_within(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def matching(flag: str, patterns: list[str], names: Iterable[str], parts: Parts) -> set[str]:
    """A pattern is a part, or whole pieces of a dotted name with wildcards: `layers.1?.mlp`."""
    names = list(names)
    found = set()
    for pattern in patterns:
        if pattern in parts._fields:
            matches = {name for name in names if parts.of(name) == pattern}
        else:
            matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            endings = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in names})
            raise UserError(
                f"{flag} {pattern} matches nothing; use vision, projector, language, or one of "
                f"{', '.join(endings[:24])}"
            )
        found |= matches
    return found


def choose(
    net: nn.Module, parts: Parts, freeze: list[str], unfreeze: list[str]
) -> tuple[set[str], set[str]]:
    """(frozen, unfrozen) parameter names. `unfreeze` wins. A tied weight goes by all its names."""
    parameters = dict(net.named_parameters(remove_duplicate=False))

    def with_tied(flag: str, patterns: list[str]) -> set[str]:
        chosen = {id(parameters[name]) for name in matching(flag, patterns, parameters, parts)}
        return {name for name, parameter in parameters.items() if id(parameter) in chosen}

    unfrozen = with_tied("--unfreeze", unfreeze)
    return with_tied("--freeze", freeze) - unfrozen, unfrozen


def modules_of(parameter_names: set[str], unused: tuple[str, ...]) -> list[str]:
    """The outermost modules that hold these. An adapter saves whole modules."""
    owners = {name.rpartition(".")[0] for name in parameter_names if not name.startswith(unused)}
    return sorted(name for name in owners if not is_within(name, owners - {name}))


def lora_targets(
    net: nn.Module,
    parts: Parts,
    patterns: list[str],
    frozen: set[str],
    in_full: list[str],
    unused: tuple[str, ...],
) -> list[str]:
    linear = [
        name for name, module in net.named_modules() if isinstance(module, nn.Linear | Conv1D)
    ]
    if "lm_head" in linear and "lm_head" not in patterns:  # it is large, and often tied
        linear.remove("lm_head")
    targets = []
    for name in sorted(matching("--lora-targets", patterns, linear, parts)):
        is_unused = f"{name}.".startswith(unused)
        if f"{name}.weight" not in frozen and not is_unused and not is_within(name, in_full):
            targets.append(name)
    if not targets:
        raise UserError(
            "--freeze and --unfreeze leave no layer for an adapter; change them, or drop --use-lora"
        )
    return targets


def embedding_names(net: PreTrainedModel) -> list[str]:
    """Of the layers that have a row for each token."""
    embeddings = (net.get_input_embeddings(), net.get_output_embeddings())
    return [name for name, module in net.named_modules() if module in embeddings]


def check_new_tokens(net: PreTrainedModel, vocabulary: int) -> None:
    embeddings = net.get_input_embeddings().weight
    if len(embeddings) < vocabulary or not embeddings.requires_grad:
        raise UserError(
            "the processor has new tokens, whose embeddings must train: pass --unfreeze "
            f"{' '.join(embedding_names(net))}. If --model is an adapter, export it first"
        )


def summary(net: nn.Module, parts: Parts) -> str:
    trained: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for name, parameter in net.named_parameters():
        count = parameter.numel()
        if hasattr(parameter, "quant_state"):  # two 4-bit values to a byte
            count *= 2
        total[parts.of(name)] += count
        if parameter.requires_grad:
            trained[parts.of(name)] += count
    present = [part for part in parts._fields if total[part]]
    return ", ".join(f"{part} {trained[part]:,} of {total[part]:,}" for part in present)
