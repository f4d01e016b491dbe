"""The reference of DPO and GRPO, which is the model that a run started from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from vlm_ddp.dataset import Examples
from vlm_ddp.dataset.index import checksum
from vlm_ddp.nets import Backbone
from vlm_ddp.parallel import sharding
from vlm_ddp.run import Run
from vlm_ddp.util import checkpoint_format
from vlm_ddp.util.errors import UserError

# With one of these flags changed, the model would read other tokens than the reference did.
INPUT_FLAGS = ("image_size", "min_pixels", "max_pixels", "image_fit", "video_frames", "max_length")


def score_names(sets: list[Examples], run: Run) -> list[str]:
    """The name in a checkpoint of each set's scores. A resume can't compute any that it lacks."""
    inputs = [getattr(run.args, flag) for flag in INPUT_FLAGS]
    names = [f"reference_{checksum(repr([one.fingerprint(), inputs])):x}" for one in sets]
    run.info.reference_scores = names
    if run.checkpoint:
        saved = checkpoint_format.read_info(run.checkpoint).reference_scores
        if not set(names) <= set(saved):
            raise UserError(
                f"can't resume {run.checkpoint}: its reference has scored other validation pairs, "
                "or images or lengths of another size. Put those flags back, or start a new run "
                "from it with --model"
            )
    return names


def copy_of_weights(model: Backbone) -> dict[str, Tensor]:
    """Of those that train, sharded as they are. The frozen ones are the reference's already."""
    return {
        f"reference.{name}": weight.detach().clone()
        for name, weight in model.named_weights()
        if weight.requires_grad
    }


@contextmanager
def using(model: Backbone, weights: dict[str, Tensor]) -> Iterator[None]:
    """In this block the model has the weights from `copy_of_weights`."""
    swap(model, weights)
    try:
        yield
    finally:
        swap(model, weights)


@torch.no_grad()
def swap(model: Backbone, weights: dict[str, Tensor]) -> None:
    for module in model.modules():
        sharding.release(module)  # or FSDP would go on with the copy that it has gathered
    for name, weight in model.named_weights():
        if weight.requires_grad:
            other = weights[f"reference.{name}"]
            own = weight.clone()
            weight.copy_(other)
            other.copy_(own)
