"""A view of a module has the module's weights and children, and attributes of its own.

So one call can run a module in another way, and other threads still see it as it is.
"""

from collections import OrderedDict
from typing import Any

from torch import nn


def of(module: nn.Module, kind: type | None = None) -> Any:
    """With the methods of the class `kind`, if one is given."""
    view: Any = object.__new__(kind or type(module))
    vars(view).update(vars(module))
    return view


def without_hooks(module: nn.Module) -> Any:
    view = of(module)
    view._forward_pre_hooks = OrderedDict()
    view._forward_hooks = OrderedDict()
    return view
