"""Is a module as the libraries have made it, or has someone edited it?"""

from collections.abc import Iterable
from typing import Any

from torch import nn

LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "kernels", "vlm_ddp")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def package_of(code: Any) -> str:
    """Of a class, a function, or a `partial` of one."""
    code = getattr(code, "func", code)
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_from_a_library(code: Any) -> bool:
    return package_of(code) in LIBRARIES


def edits_of(module: nn.Module) -> list[Any]:
    """Someone's hooks and `forward`, on this module itself."""
    hooks = [hook for name in HOOKS for hook in getattr(module, name).values()]
    return [code for code in (*hooks, module.forward) if not is_from_a_library(code)]


def edits_in(module: nn.Module, but: Iterable[nn.Module] = ()) -> list[Any]:
    """Those of a module and of all within it, `but` those modules."""
    return [edit for _, part in module.named_modules(memo=set(but)) for edit in edits_of(part)]
