"""`--prefix detached` and `--prefix frozen`: training without the gradient of the prefix.

The prefix is what comes before the question's text: the system prompt and the leading images. The
language model is called twice. The first call reads the prefix, without a gradient, and only its
keys, values and recurrent states are kept. The second reads the rest, and takes those as constants.

    detached    the first call has the current weights
    frozen      it has the weights that the run started from, so its result can be cached

packed.py has the rows that compute this fast, and plain.py one that does so plainly.
The check compares the two.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from vlm_ddp.inputs import PromptEncoder
from vlm_ddp.nets import changes
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change
from vlm_ddp.nets.detaching.detached import Detached
from vlm_ddp.nets.detaching.frozen import Frozen
from vlm_ddp.util.errors import UserError


def detach_prefix(
    model: Backbone, mode: str, encoder: PromptEncoder | None, from_base: bool, sharded: bool
) -> dict[str, Tensor]:
    """For a model on its device. `from_base` is true if the run began with a new adapter.

    Returns the starting weights that each checkpoint must keep.
    """
    if encoder is None:
        raise UserError(f"--prefix {mode} doesn't suit this task: it has no images and prompts")
    if model.family.highest_level != "prefix":
        raise UserError(f"--prefix {mode} doesn't suit this model: {model.family.why_no_higher}")
    if model.trained & {"vision", "projector"}:
        raise UserError(
            f"with --prefix {mode} no gradient reaches the vision tower or the projector. "
            "Leave the flag out, or train the language model alone"
        )
    if mode == "frozen":
        model.prefix = Frozen(model, sharded, encoder, from_base)
    else:
        model.prefix = Detached(model, sharded)
    model.set_level(model.level)
    return model.prefix.starting_weights


@contextmanager
def as_in_training(model: Backbone) -> Iterator[None]:
    """In this block a pass without a gradient detaches too. So it can fill the cache."""
    with changes.made([Change(model.prefix, "without_gradient", True)] if model.prefix else []):
        yield
