"""Leave a forward pass of validation when the run is told to stop. One can take minutes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from vlm_ddp.parallel import layers, stopping
from vlm_ddp.parallel.ranks import Ranks


class Interrupted(Exception):
    pass


@contextmanager
def on_stop(parts: list[nn.Module], ranks: Ranks) -> Iterator[None]:
    """Leave the block at the next layer of these `parts`, once a stop has been asked for.

    Sharded layers run on all ranks together, so the ranks decide together, before the first one.
    """

    @torch.compiler.disable
    def together(*_: Any) -> None:
        if ranks.any(stopping.requested.is_set()):
            raise Interrupted

    @torch.compiler.disable
    def alone(*_: Any) -> None:
        if stopping.requested.is_set():
            if ranks.sharded:
                ranks.any(True)  # the others meet this in `together`
            raise Interrupted

    hooks = []
    for part in parts:
        found = layers.find(part)
        if found and isinstance(found[0], FSDPModule):
            hooks.append(found[0].register_forward_pre_hook(together, prepend=True))
        else:
            hooks += [layer.register_forward_pre_hook(alone) for layer in found]
    try:
        yield
    except Interrupted:
        pass
    finally:
        for hook in hooks:
            hook.remove()
