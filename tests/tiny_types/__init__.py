"""A tiny random model, with its real processor, of each image-text-to-text type.

To write them all and try each in plain `transformers`:

    PYTHONPATH=tests python -m tiny_types FOLDER [MODEL_TYPE ...]
"""

from tiny_types.build import TYPES, NotBuilt, write

__all__ = ["TYPES", "NotBuilt", "write"]
