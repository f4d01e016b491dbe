"""Which weights train: by part, by name pattern, and which layers get an adapter."""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

from vlm_ddp.nets import families
from vlm_ddp.util.errors import UserError

PART_NAMES = ("vision", "projector", "language")
TOWERS = re.compile(r"(vis(ion|ual)(_model|_tower|_encoder|_embed_tokens)?|vqmodel)$")
PROJECTORS = re.compile(r"merger|projector|connector|aligner|adapter|resampler")


class Parts(NamedTuple):
    """Where a model keeps its parts."""

    vision: str  # empty in a language model alone
    projectors: tuple[str, ...]  # all that lies between the tower and the language model
    language: str

    def of(self, name: str) -> str:
        if is_within(name, self.projectors):  # they may lie inside the tower
            return "projector"
        return "vision" if is_within(name, [self.vision]) else "language"


def find_parts(net: PreTrainedModel) -> Parts:
    paths = {module: name for name, module in net.named_modules()}
    base = net.base_model
    children = {paths[child]: child for child in base.children()}
    towers = [path for path in children if TOWERS.search(path)]
    tower = net.get_encoder(modality="image") if families.takes_images(net.config) else net
    vision = towers[0] if towers else "" if tower in (net, base) else paths[tower]
    if not vision:
        return Parts("", (), paths[base])

    stacks = [path for path in children if re.search(r"(language|text)_(model|decoder)$", path)]
    language = stacks[0] if stacks else paths[net.get_decoder()]
    head = paths.get(net.get_output_embeddings())
    projectors = [
        path for path in children if not is_within(vision, [path]) and path not in (language, head)
    ]
    if not is_within(language, children):  # the language model's own modules lie beside the tower
        projectors = [path for path in projectors if PROJECTORS.search(path)]
    prefix = f"{paths[base]}." if paths[base] else ""
    projectors += [prefix + name for name, _ in base.named_parameters(recurse=False)]
    for name, _ in net.get_submodule(vision).named_children():
        if PROJECTORS.search(name):
            projectors.append(f"{vision}.{name}")
    return Parts(vision, tuple(projectors), language)


def is_within(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def matching(flag: str, patterns: list[str], names: Iterable[str], parts: Parts) -> set[str]:
    """A pattern is a part, or whole pieces of a dotted name with wildcards: `layers.1?.mlp`."""
    names = list(names)
    found = set()
    for pattern in patterns:
        if pattern in PART_NAMES:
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


def modules_of(parameter_names: set[str]) -> list[str]:
    """The outermost modules that hold these. An adapter saves whole modules."""
    owners = {name.rpartition(".")[0] for name in parameter_names}
    return sorted(name for name in owners if not is_within(name, owners - {name}))


def lora_targets(
    net: PreTrainedModel,
    parts: Parts,
    patterns: list[str],
    frozen: set[str],
    in_full: list[str],
) -> list[str]:
    linear = []
    for name, module in net.named_modules():
        is_router = type(module).__name__.endswith("Router")  # of experts; it returns a tuple
        if isinstance(module, nn.Linear | Conv1D) and not is_router:
            linear.append(name)
    if "lm_head" not in patterns:  # the output layer is large, and often tied
        rows = [module.weight for module in net.modules() if isinstance(module, nn.Embedding)]
        heads = {id(weight) for weight in rows}
        heads.add(id(getattr(net.get_output_embeddings(), "weight", None)))
        linear = [name for name in linear if id(net.get_submodule(name).weight) not in heads]
    targets = []
    for name in sorted(matching("--lora-targets", patterns, linear, parts)):
        if f"{name}.weight" not in frozen and not is_within(name, in_full):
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
    present = [part for part in PART_NAMES if total[part]]
    return ", ".join(f"{part} {trained[part]:,} of {total[part]:,}" for part in present)
