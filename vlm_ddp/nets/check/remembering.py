"""The check gives the vision tower the same pixels many times, and that is most of its work."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vlm_ddp.nets import edits
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change
from vlm_ddp.nets.sharing import attention, feature_cache, towers


def tower(model: Backbone) -> list[Change]:
    """The tower runs only for what it has not had: other arguments, another precision, other
    speed-ups within it, or a pass that needs its gradient."""
    if not model.family.tested or edits.in_layers(model):  # it runs with them and without them
        return []
    tower = model.part("vision")
    trains = any(weight.requires_grad for weight in tower.parameters())
    if trains and towers.stops_at_projector(model):  # which lies within it, and must be reached
        return []
    parts = set(map(id, [*tower.modules(), *attention.configs_of(tower)]))
    within = [one for one in model.speed_ups if any(id(c.target) in parts for c in one.changes)]
    forward = tower.forward
    outputs: dict[str, Any] = {}

    def remembering(*args: Any, **kwargs: Any) -> Any:
        given = dict([*enumerate(args), *sorted(kwargs.items())])
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        options = {name: v for name, v in given.items() if name not in tensors and v}
        mode = (model.dtype, tower.training, [speed_up.is_on for speed_up in within])
        key = feature_cache.digest(tensors.values(), (list(tensors), options, mode))
        if key in outputs and not (trains and torch.is_grad_enabled()):
            return detached_copy(outputs[key])
        output = forward(*args, **kwargs)
        outputs[key] = detached_copy(output)  # the model may change it
        return output

    return [Change(tower, "forward", remembering)]


def detached_copy(output: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    return copy.deepcopy(output, {id(tensor): tensor.detach().clone() for tensor in tensors})
