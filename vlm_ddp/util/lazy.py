"""Imports that wait until the flags are read, so that --help and a typing error answer at once.

In a file that has the name `__lazy_modules__`, Python imports these modules when they are first
used. Before 3.15 the name means nothing.
"""

import atexit
import gc
import sys
from functools import cache

__lazy_modules__ = {
    "numpy",
    "safetensors",
    "torch",
    "torch.distributed",
    "torch.multiprocessing",
    "torch.nn.parallel",
    "torch.utils.data",
    "data",
    "evaluate",
    "models",
    "vlm_ddp.dataset",
    "vlm_ddp.dataset.rows",
    "vlm_ddp.inputs",
    "vlm_ddp.nets",
    "vlm_ddp.nets.check",
    "vlm_ddp.nets.check.sample",
    "vlm_ddp.nets.loading",
    "vlm_ddp.nets.sharing",
    "vlm_ddp.nets.speed",
    "vlm_ddp.parallel",
    "vlm_ddp.parallel.failures",
    "vlm_ddp.parallel.ranks",
    "vlm_ddp.run",
    "vlm_ddp.scoring",
    "vlm_ddp.scoring.journal",
    "vlm_ddp.scoring.unfinished",
}


def import_all() -> None:
    """Or a module that is first used hours into a run would be read as it has been edited since."""
    gc.disable()  # or a fifth of the imports' time goes into looking for garbage
    try:
        finished: set[str] = set()
        while waiting := with_lazy_imports() - finished:
            for name in sorted(waiting):
                for variable in list(vars(sys.modules[name])):
                    getattr(sys.modules[name], variable)
            finished |= waiting
    finally:
        freeze_once()
        gc.enable()


@cache
def freeze_once() -> None:
    """The libraries' millions of objects stay, so collections needn't visit them. What is frozen
    is never collected, and at a later call that would be a model."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton lists its objects as leaked


def with_lazy_imports() -> set[str]:
    return {
        name
        for name, module in list(sys.modules.items())
        if getattr(module, "__dict__", {}).get("__lazy_modules__") is __lazy_modules__
    }
