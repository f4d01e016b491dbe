"""`--image-size`, `--min-pixels` and `--max-pixels`, for each way that a processor sizes images and frames."""

import math
from argparse import Namespace
from typing import Any

from transformers.image_utils import SizeDict

from vlm_ddp.util.errors import UserError


def fixed(processor: Any, config: Any, args: Namespace) -> None:
    side = processor.image_processor.size.height or processor.image_processor.size.shortest_edge
    if args.image_size not in (None, side):
        raise UserError(
            f"--image-size {args.image_size}: this model only takes {side}; leave the flag out"
        )
    if args.min_pixels or args.max_pixels:
        raise UserError(
            f"--min-pixels, --max-pixels: this model only takes {side} by {side}; leave them out"
        )


def tiles(processor: Any, config: Any, args: Namespace) -> None:
    """SmolVLM cuts an image into square tiles, and a frame is one tile. Few enough pixels shrink the tile itself."""
    if args.min_pixels:
        raise UserError(
            "--min-pixels: this model scales every image up to a whole tile; leave the flag out"
        )
    images, edge = processor.image_processor, args.image_size or math.isqrt(args.max_pixels or 0)
    if not edge:
        return
    whole, per_token = (
        config.vision_config.image_size,
        config.vision_config.patch_size * config.scale_factor,
    )
    tile = min(whole, max(1, edge // per_token) * per_token) if args.max_pixels else whole
    if tile != images.max_image_size["longest_edge"]:
        processor.image_seq_len = (tile // per_token) ** 2
        for sizer in sizers(processor):
            sizer.size, sizer.max_image_size = SizeDict(longest_edge=tile), {"longest_edge": tile}
    images.size = SizeDict(longest_edge=edge if tile == whole else tile)


def areas(processor: Any, config: Any, args: Namespace) -> None:
    """Qwen2-VL keeps an image's shape, and scales its area into a range. `transformers` calls those limits edges."""
    for sizer in sizers(processor):
        most = (
            args.max_pixels
            or (args.image_size or 0) ** 2
            or max(sizer.size.longest_edge, args.min_pixels or 0)
        )
        sizer.size = SizeDict(
            shortest_edge=args.min_pixels or min(sizer.size.shortest_edge, most), longest_edge=most
        )


def sizers(processor: Any) -> list[Any]:
    return [
        getattr(processor, name)
        for name in ("image_processor", "video_processor")
        if hasattr(processor, name)
    ]
