"""Packages that only some features need."""

import importlib
from argparse import Namespace
from typing import Any

from vlm_ddp.util.errors import UserError

EXTRAS = {"av": ("video", "Video files need"), "bitsandbytes": ("qlora", "QLoRA needs")}
EXTRAS["tensorboard"] = ("tensorboard", "--report-to tensorboard needs")


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        extra, feature = EXTRAS[package]
        raise UserError(
            f"{feature} the '{extra}' extra of vlm-ddp. Install it with: pip install {package}"
        ) from None


def check(args: Namespace) -> None:
    """Before anything slow has happened."""
    for package, needed in {
        "bitsandbytes": args.qlora,
        "tensorboard": "tensorboard" in args.report_to,
    }.items():
        if needed:
            require(package)
