"""Pixels travel as bytes, a quarter of their size as floats, and are normalized on the device."""

from typing import Any

import torch
from torch import Tensor

# These resize bytes, and after normalizing only rearrange them. Others may pad with zeros then.
EXACT_FOR = {
    f"{name}ImageProcessor" for name in ("CLIP", "Idefics3", "SmolVLM", "Qwen2VL", "Siglip")
}
EXACT_FOR |= {"Idefics3ImageProcessorPil", "SmolVLMImageProcessorPil"}  # see "Versions" in the docs


def statistics(processor: Any) -> Tensor | None:
    """[2, channels, 1]: the mean and the deviation, in bytes. None if floats have to travel."""
    if type(processor).__name__ not in EXACT_FOR:
        return None
    if not processor.do_rescale or not processor.do_normalize:
        return None
    both = [torch.tensor(value).expand(3) for value in (processor.image_mean, processor.image_std)]
    return torch.stack(both)[..., None] * (1.0 / processor.rescale_factor)


def normalized(pixels: Tensor, statistics: Tensor) -> Tensor:
    """`pixels` are [..., channels, height, width], or Qwen's [patches, channels * values]."""
    mean, deviation = statistics
    values = pixels.shape[-1] // 3 if pixels.ndim == 2 else pixels.shape[-2] * pixels.shape[-1]
    return (pixels.reshape(-1, 3, values) - mean).div_(deviation).view(pixels.shape)
