"""`--image-size`, `--min-pixels` and `--max-pixels`, for each way that a processor sizes images."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import PretrainedConfig, ProcessorMixin
from transformers.image_utils import SizeDict

from vlm_ddp.util.errors import UserError

# A processor with one of these settings gives a larger image more tokens.
VARIABLE = ("max_soft_tokens", "max_patches", "max_tiles", "image_grid_pinpoints")
GEMMA_BUDGETS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True)
class Resolution:
    image_size: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None


def apply(processor: ProcessorMixin, config: PretrainedConfig, wanted: Resolution) -> int | None:
    """Set the processor. Returns the longest edge that we must shrink images to, if any."""
    if wanted == Resolution():
        return None
    settings = processor.image_processor
    size = dict(getattr(settings, "size", None) or {})
    if hasattr(settings, "max_image_size"):
        tiles(processor, config, wanted)
    elif size.get("shortest_edge") and size.get("longest_edge") and hasattr(settings, "merge_size"):
        areas(processor, config, wanted)
    elif not any(hasattr(settings, name) for name in VARIABLE) and not size.get("longest_edge"):
        fixed(processor, config, wanted)
    else:
        return at_most(processor, wanted)
    return None


def at_most(processor: ProcessorMixin, wanted: Resolution) -> int | None:
    """For the processors that only have an upper limit, each in its own unit."""
    if wanted.min_pixels:
        raise UserError("--min-pixels: this model has no lower limit; leave it out")
    edge = wanted.image_size or math.isqrt(wanted.max_pixels or 0)
    settings = processor.image_processor
    if hasattr(settings, "max_soft_tokens"):  # Gemma 4 takes only a few budgets
        token_side = settings.patch_size * settings.pooling_kernel_size
        fitting = [budget for budget in GEMMA_BUDGETS if budget <= (edge / token_side) ** 2]
        settings.max_soft_tokens = max(fitting, default=GEMMA_BUDGETS[0])
    elif hasattr(settings, "max_patches"):  # InternVL scales an image up to its tiles
        settings.max_patches = max(1, (edge // settings.size.height) ** 2)
        settings.min_patches = min(settings.min_patches, settings.max_patches)
    elif dict(settings.size).get("longest_edge"):
        settings.size = SizeDict(longest_edge=edge)
    else:  # it picks its tiles by the image's own size
        return edge
    return None


def fixed(processor: ProcessorMixin, config: PretrainedConfig, wanted: Resolution) -> None:
    side = processor.image_processor.size.height or processor.image_processor.size.shortest_edge
    if wanted.image_size not in (None, side):
        raise UserError(
            f"--image-size {wanted.image_size}: this model only takes {side}; leave the flag out"
        )
    if wanted.min_pixels or wanted.max_pixels:
        raise UserError(
            f"--min-pixels, --max-pixels: this model only takes {side} by {side}; leave them out"
        )


def tiles(processor: ProcessorMixin, config: PretrainedConfig, wanted: Resolution) -> None:
    """SmolVLM cuts an image into square tiles, and a frame is one tile."""
    if wanted.min_pixels:
        raise UserError("--min-pixels: this model scales every image up to a tile; leave it out")
    edge = wanted.image_size or math.isqrt(wanted.max_pixels or 0)
    if not edge:
        return
    whole_tile = tile = config.vision_config.image_size
    token_side = config.vision_config.patch_size * config.scale_factor
    if wanted.max_pixels:  # few enough pixels shrink the tile itself
        tile = min(whole_tile, max(1, edge // token_side) * token_side)
    if tile != processor.image_processor.max_image_size["longest_edge"]:
        processor.image_seq_len = (tile // token_side) ** 2
        for part in media_processors(processor):
            part.size = SizeDict(longest_edge=tile)
            part.max_image_size = {"longest_edge": tile}
    processor.image_processor.size = SizeDict(longest_edge=edge if tile == whole_tile else tile)


def areas(processor: ProcessorMixin, config: PretrainedConfig, wanted: Resolution) -> None:
    """Qwen2-VL scales an image's area into a range. `transformers` calls those limits edges."""
    for part in media_processors(processor):
        if wanted.max_pixels or wanted.image_size:
            most = wanted.max_pixels or (wanted.image_size or 0) ** 2
        else:
            most = max(part.size.longest_edge, wanted.min_pixels or 0)
        least = wanted.min_pixels or min(part.size.shortest_edge, most)
        part.size = SizeDict(shortest_edge=least, longest_edge=most)


def media_processors(processor: ProcessorMixin) -> list[Any]:
    names = ("image_processor", "video_processor")
    return [getattr(processor, name) for name in names if hasattr(processor, name)]
