"""What someone has changed in a model. An edit must take effect, or the run must say why not."""

import dis
from collections import OrderedDict
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import Tensor

from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change
from vlm_ddp.nets.loading import adapters, downloads, model_files
from vlm_ddp.nets.sharing import attention
from vlm_ddp.nets.stock import HOOKS, is_from_a_library
from vlm_ddp.util import scripts_folder
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError

STEPS = ("encode_images", "edit_features", "image_features", "language_model", "head")
OWN_WEIGHTS = "weights of its own"
FILE = "edit_weights.safetensors"


@cache
def instructions(code: CodeType) -> list[Any]:
    """What a function does, whatever its comments, docstring and line numbers are."""
    found = []
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if isinstance(value, CodeType):
            value = instructions(value)
        found.append((instruction.opname, value))
    return found


def code_of(model: Backbone, method: str) -> list[Any]:
    code = getattr(getattr(model, method), "__code__", None)
    return instructions(code) if code else []


def is_edited(model: Backbone, method: str) -> bool:
    return code_of(model, method) != instructions(getattr(Backbone, method).__code__)


def in_methods(model: Backbone) -> list[str]:
    return [name for name in (*STEPS, "edit_layers") if is_edited(model, name)]


def asks_if_training(model: Backbone, method: str) -> bool:
    return "'training'" in repr(code_of(model, method))


def in_layers(model: Backbone) -> dict[str, list[Change]]:
    """Edits to the library's modules, each with the changes that would take it back, if any do."""
    if "forward" in vars(model.net):
        raise UserError(
            "the library's top-level `forward` has been replaced, and only its head would run. "
            "Edit `language_model` or `head` in models.py instead"
        )
    found: dict[str, list[Change]] = {}
    for module in model.net.modules():
        kind = type(module).__name__
        for name in HOOKS:
            hooks = getattr(module, name)
            stock = [(key, hook) for key, hook in hooks.items() if is_from_a_library(hook)]
            if len(stock) < len(hooks):
                without = Change(module, name, OrderedDict(stock))
                found.setdefault(f"a hook on {kind}", []).append(without)
        if not is_from_a_library(module.forward):
            found[f"the forward of {kind}"] = []
        if isinstance(module, LoraLayer) and module.active_adapters != ["default"]:
            found["another adapter"] = []

    for config in attention.configs_of(model.net):
        name = config._attn_implementation
        if not attention.is_stock(name):
            plain = Change(config, "_attn_implementation_internal", "sdpa")
            found.setdefault(f"the attention function {name}", []).append(plain)
    if model.own_attention:
        plain = Change(model, "own_attention", None)
        found.setdefault(f"the attention function {model.own_attention}", []).append(plain)
    return found


def require(model: Backbone, info: Info, advice: str) -> None:
    """Refuse to go on without the edits that a checkpoint has trained with."""
    place = f"The run that trained it keeps its scripts in {info.scripts or 'scripts'}"
    missing = absent(model, info.edits)
    if missing:
        raise UserError(f"{lacking(missing)}. {advice}. {place}")
    has_edits = info.edits or in_methods(model)
    if has_edits and info.models_checksum not in ("", models_checksum(model)):
        log.warning(f"Note: models.py has changed since this model trained. {place}.")


def warn_of_absent(model: Backbone, info: Info) -> None:
    """To start a new run without them may be the experiment."""
    missing = absent(model, info.edits)
    if missing:
        log.warning(f"Note: {lacking(missing)}. This run goes on without that edit.")


def models_checksum(model: Backbone) -> str:
    """Of the file that defines the model's steps. A notebook has none."""
    file = Path(model.edit_features.__code__.co_filename)
    return downloads.digest([file]) if file.is_file() else ""


def absent(model: Backbone, edits: list[str]) -> list[str]:
    if not edits:
        return []
    present = {in_package(), *in_methods(model), *in_layers(model)}
    if model.own_weights:
        present.add(OWN_WEIGHTS)
    return [edit for edit in edits if edit not in present]


def in_package() -> str:
    """Names an edit that shows only in the model's output."""
    return f"the code in vlm_ddp/ with the checksum {code_checksum()}"


def code_checksum() -> str:
    files = scripts_folder.sources().values()
    return downloads.digest([file for file in files if file.suffix == ".py"])


def lacking(edits: list[str]) -> str:
    return f"this model was trained with an edited forward pass ({', '.join(edits)})"


# The weights that an edit adds, or makes train beside an adapter. They have a file of their own.


def apply(model: Backbone, folder: Path, trains: bool = False) -> None:
    """Call `edit_layers`, and load the weights that it adds from the checkpoint in `folder`."""
    before = {name: t.requires_grad for name, t in model.net.state_dict(keep_vars=True).items()}
    weights = {name: (one, one._version) for name, one in model.net.named_parameters()}
    model.edit_layers()
    if trains:
        refuse_what_would_not_load(model, weights, before)
    model.set_level(model.level)
    for name, tensor in all_tensors(model).items():
        is_new = name not in before
        if is_new or (model.lora and tensor.requires_grad and not before[name]):
            model.own_weights.append(name)

    if (folder / FILE).exists() and model.own_weights:
        wanted, saved = own_tensors(model), load_file(folder / FILE)
        shapes = [{(name, t.shape) for name, t in one.items()} for one in (wanted, saved)]
        model_files.refuse_missing(str(folder / FILE), [name for name, _ in shapes[0] ^ shapes[1]])
        for name, tensor in wanted.items():
            tensor.data = saved[name].to(tensor.device)


def refuse_what_would_not_load(
    model: Backbone, weights: dict[str, tuple[Tensor, int]], trained: dict[str, bool]
) -> None:
    """A checkpoint loads into the library's layers first, and `edit_layers` runs on them again."""
    now = dict(model.net.named_parameters(remove_duplicate=False))
    for name, (weight, version) in weights.items():
        if name not in now:
            raise UserError(
                f"`edit_layers` has moved or removed {name}, so no checkpoint of this run would "
                "load. Leave each layer in its place, and wrap or skip it with a forward hook"
            )
        is_saved = trained[name] or not model.lora
        if is_saved and (now[name] is not weight or weight._version != version):
            raise UserError(
                f"`edit_layers` has changed the weight {name}, and would do so again each time "
                "that a checkpoint loads. Change it once, in `choose_what_trains` of models.py"
            )


def refuse_unsaved(model: Backbone) -> None:
    in_adapter = adapters.tensors(model.net, model.lora) if model.lora else {}
    for name, weight in model.named_weights():
        if not weight.requires_grad or name in model.own_weights:
            continue
        if model.lora:
            is_saved = adapters.stored_name(name) in in_adapter
        else:
            is_saved = name in model.library_weights
        if not is_saved and not name.startswith(model_files.HEAD):
            raise UserError(
                f"{name} would train, and no checkpoint would hold it. Make it, or unfreeze it, "
                "in `edit_layers` of models.py"
            )


def all_tensors(model: Backbone) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name.removeprefix("net."): tensor for name, tensor in state.items()}


def own_tensors(model: Backbone) -> dict[str, Tensor]:
    tensors = all_tensors(model)
    return {name: tensors[name] for name in model.own_weights}


def save(tensors: dict[str, Tensor], folder: Path) -> None:
    if tensors:
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / FILE)
