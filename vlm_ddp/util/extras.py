"""Packages that only some features need."""

import importlib
from argparse import Namespace
from types import ModuleType

from vlm_ddp.util.errors import UserError

# For each package: the extra that installs it, and how the error message starts.
EXTRAS = {
    "av": ("video", "Video files need"),
    "bitsandbytes": ("qlora", "QLoRA needs"),
    "tensorboard": ("tensorboard", "--report-to tensorboard needs"),
}


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        extra, feature = EXTRAS[package]
        raise UserError(
            f"{feature} the '{extra}' extra of vlm-ddp. Install it with: pip install {package}"
        ) from None


def check(args: Namespace) -> None:
    """Report a missing package at once, before anything slow has happened."""
    if args.qlora:
        require("bitsandbytes")
    if "tensorboard" in args.report_to:
        require("tensorboard")
