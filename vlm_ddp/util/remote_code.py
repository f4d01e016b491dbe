"""No code is fetched to be run, unless the user asks for it.

The `kernels` package downloads compiled code from the Hub and loads it. On a CPU with bf16,
importing bitsandbytes calls it, and peft imports bitsandbytes in every LoRA run. transformers calls
it for some models. Both have code of their own to fall back on, and bitsandbytes has no switch.
"""

import logging
import os
import sys
from typing import Any, NoReturn


def block_hub_kernels() -> None:
    """USE_HUB_KERNELS is transformers' own switch. We only turn its default around."""
    if os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE"):
        return
    os.environ["USE_HUB_KERNELS"] = "NO"
    modules: dict[str, Any] = sys.modules
    if modules.get("kernels") is None:
        modules["kernels"] = None  # Python now treats the package as not installed
    else:  # transformers was imported before us, and counts on the package being there
        modules["kernels"].get_kernel = refuse
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(is_not_advice_to_install)


def refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise ImportError(f"{name} is code from the Hub; USE_HUB_KERNELS=1 allows it to run")


def is_not_advice_to_install(record: logging.LogRecord) -> bool:
    """bitsandbytes takes our refusal for a broken installation. Its other warnings are shown."""
    return "pip install kernels" not in record.getMessage()
