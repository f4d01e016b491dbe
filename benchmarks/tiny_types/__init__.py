"""A tiny random model, with its real processor, of each image-text-to-text type.

To write them all and try each in plain `transformers`:

    python -m benchmarks.tiny_types FOLDER [MODEL_TYPE ...]
"""

from benchmarks.tiny_types.build import TYPES, NotBuilt, write

__all__ = ["TYPES", "NotBuilt", "write"]
