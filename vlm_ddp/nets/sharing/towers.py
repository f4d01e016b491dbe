"""Running the vision tower and the projector: in batches, and from the cache if they are frozen."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vlm_ddp.inputs import ImageInput
from vlm_ddp.nets import image_features, stock
from vlm_ddp.nets.changes import Change, SpeedUp
from vlm_ddp.nets.image_features import Features
from vlm_ddp.nets.sharing import feature_cache

if TYPE_CHECKING:
    from vlm_ddp.nets.backbone import Backbone

TOWER_BATCH = 8  # images
CACHE = "the feature cache"


def encode(model: "Backbone", images: list[ImageInput]) -> list[Features]:
    memory = model.memory
    if memory is None or not may_remember(model):
        return compute(model, images)
    new = [image for image in images if image.key not in memory]
    memory.update(zip([image.key for image in new], compute(model, new), strict=True))
    return [feature_cache.cloned(memory[image.key]) for image in images]


def may_remember(model: "Backbone") -> bool:
    if not model.trained & {"vision", "projector"}:
        return True
    return not torch.is_grad_enabled() and not model.lora  # a task may turn an adapter off


def compute(model: "Backbone", images: list[ImageInput]) -> list[Features]:
    if not can_cache(model):
        return in_batches(model, partial(image_features.compute, model.net), images)
    encode = partial(frozen_features, model)
    if model.cache and uses_cache(model):
        features = model.cache.features(images, encode, mode_of(model))
    else:
        features = encode(images)
    if stops_at_projector(model):
        return [projected(model, part["projector_input"]) for part in features]
    return features


def mode_of(model: "Backbone") -> Hashable:
    """When this changes, the frozen parts may compute something else."""
    return model.training, *(speed_up.is_on for speed_up in model.speed_ups)


def edits_of_tower(model: "Backbone") -> list[Any]:
    """Hooks and the like, on the vision tower and the projector."""
    found = []
    for part in model.net.base_model.children():
        found += stock.edits_in(part, but=[model.part("language")])
    return found


def uses_cache(model: "Backbone") -> bool:
    """A hook that comes later, as within a task's loss, may do something else at each step."""
    if model.cache is None or model.level in ("none", "whole"):
        return False
    return edits_of_tower(model) == model.cache.edits


def open_cache(model: "Backbone") -> None:
    """Find the cache's folder for the model's mode now, and not at its first use."""
    if model.cache and uses_cache(model):
        model.cache.folder_of_tower(partial(frozen_features, model), mode_of(model))


def frozen_features(model: "Backbone", images: list[ImageInput]) -> list[Features]:
    return in_batches(model, partial(run_frozen_parts, model), images)


def in_batches(
    model: "Backbone", encode: Callable[[list[ImageInput]], Features], images: list[ImageInput]
) -> list[Features]:
    """Images go through the tower together where we know how to part their features again."""
    together = model.family.tested and ("vision" in model.trained or batches_frozen_tower(model))
    any_size = not stops_at_projector(model)  # only after it are a batch's images told apart
    groups: dict[object, list[int]] = {}
    for number, image in enumerate(images):
        kind = image_features.batching_key(model.net, image, any_size) if together else number
        groups.setdefault(kind, []).append(number)

    features: dict[int, Features] = {}
    for group in groups.values():
        for numbers in batched(group, TOWER_BATCH):
            joined = encode([images[number] for number in numbers])
            parts = image_features.split(joined, len(numbers)) if numbers[1:] else [joined]
            features |= dict(zip(numbers, parts, strict=True))
    return [features[number] for number in range(len(images))]


def batches_frozen_tower(model: "Backbone") -> bool:
    """In a batch, an image's last bits depend on the others, and so on what the cache held."""
    return model.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


def can_cache(model: "Backbone") -> bool:
    """Whether the frozen parts end at a place where their output can be kept."""
    if "vision" in model.trained:
        return False
    return "projector" not in model.trained or model.family.projector_gives is not None


def stops_at_projector(model: "Backbone") -> bool:
    return can_cache(model) and "projector" in model.trained


def projected(model: "Backbone", tower_output: Tensor) -> Features:
    output = model.net.get_submodule(model.parts.projectors[0])(tower_output)
    if model.family.projector_gives == "list":
        return {"pooler_output.0": output.flatten(0, -2)}
    return {"pooler_output": output}


@torch.no_grad()
def run_frozen_parts(model: "Backbone", images: list[ImageInput]) -> Features:
    """Up to the first part that trains."""
    if stops_at_projector(model):
        projector = model.net.get_submodule(model.parts.projectors[0])
        features = image_features.before_projector(model.net, projector, images)
    else:
        features = image_features.compute(model.net, images)
    return {
        name: tensor.to(model.dtype) if tensor.is_floating_point() else tensor
        for name, tensor in features.items()
    }


def use_cache(
    model: "Backbone", test_image: Callable[[], ImageInput], gigabytes: float | None, writers: int
) -> None:
    """From now on the frozen parts' output is kept on disk. So many ranks are its `writers`."""
    if not can_cache(model) or model.family.highest_level == "whole" or gigabytes == 0:
        return
    frozen = {"vision", "projector"} - model.trained
    state = model.net.state_dict()
    weights = [state[name] for name in state if model.parts.of(name) in frozen]
    key = feature_cache.digest(weights, batches_frozen_tower(model))
    cache = feature_cache.FeatureCache(key, test_image(), model.device, gigabytes, writers)
    cache.edits = edits_of_tower(model)
    model.speed_ups.append(SpeedUp(CACHE, [Change(model, "cache", cache)]))
