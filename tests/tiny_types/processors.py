"""Build a type's real processor, with image sizes that fit its shrunk tower."""

import inspect
from typing import Any

import transformers as hf
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tiny_types import configs, families, special_cases
from tiny_types.configs import PATCHES_PER_SIDE, QUERIES, Settings

MAX_TOKENS = 12  # for an image of any shape


def processor_class(model_type: str) -> type[hf.ProcessorMixin]:
    return part_class(model_type, "processor", PROCESSOR_MAPPING_NAMES)


def part_class(model_type: str, part: str, registry: dict[str, Any]) -> Any:
    name = special_cases.CLASSES.get(model_type, {}).get(part) or registry[model_type]
    if isinstance(name, dict):
        name = name.get("torchvision") or name["pil"]
    return getattr(hf, name)


def tiny_processor(
    model_type: str, settings: Settings, tokenizer: hf.PreTrainedTokenizerFast
) -> hf.ProcessorMixin:
    tower = vision_settings(settings)
    cls = processor_class(model_type)
    wanted = inspect.signature(cls.__init__).parameters
    offered = {
        "tokenizer": tokenizer,
        "qformer_tokenizer": tokenizer,
        "chat_template": families.of(model_type).template(),
        "patch_size": patch_size(tower),
        "spatial_merge_size": settings.get("spatial_merge_size"),
        "image_size": image_size(tower),
        "num_query_tokens": QUERIES,
        "num_image_tokens": PATCHES_PER_SIDE**2,
        "image_seq_len": QUERIES,
        "image_seq_length": QUERIES,
        "vision_feature_select_strategy": settings.get("vision_feature_select_strategy"),
        "num_additional_image_tokens": 1,  # CLIP's class token
        "downsample_rate": settings.get("downsample_rate"),
    }
    arguments = {name: value for name, value in offered.items() if name in wanted}
    registries = {
        "image_processor": IMAGE_PROCESSOR_MAPPING_NAMES,
        "video_processor": VIDEO_PROCESSOR_MAPPING_NAMES,
    }
    for part, registry in registries.items():
        if part in wanted:
            pixels_class = part_class(model_type, part, registry)
            special = special_cases.PIXELS.get(model_type, {})
            defaults = pixels_class(**special).to_dict()
            arguments[part] = pixels_class(**fitted(defaults, tower) | special)
    if "feature_extractor" in wanted:
        arguments["feature_extractor"] = part_class(model_type, "feature_extractor", {})()
    return cls(**arguments | special_cases.PROCESSOR.get(model_type, {}))


def vision_settings(settings: Settings) -> Settings:
    """The part of a config that reads the pixels."""
    for name in ("encoder", "vision_config", "sam_config"):
        settings = settings.get(name) or settings
    return settings


def patch_size(tower: Settings) -> int:
    return configs.first(tower.get("patch_size", 16))


def image_size(tower: Settings) -> int:
    return configs.first(tower.get("image_size") or PATCHES_PER_SIDE * patch_size(tower))


def frames_per_patch(tower: Settings) -> int | None:
    """None leaves the processor's default."""
    if "patch_temporal" in tower or "temporal_merge_size" in tower:
        return None
    return tower.get("temporal_patch_size", 1)


def fitted(defaults: Settings, tower: Settings) -> Settings:
    """The options of an image or video processor that must differ from its defaults."""
    side = image_size(tower)
    patch = patch_size(tower)
    square = {"height": side, "width": side}
    offered = {
        "crop_size": square,
        "image_size": side,
        "tile_size": side,
        "scale_resolution": side,
        "image_grid_pinpoints": [[side, 2 * side], [2 * side, side]],
        "max_patches": 2,
        "max_crops": 2,
        "max_slice_nums": 2,
        "min_image_tokens": 1,
        "max_image_tokens": MAX_TOKENS,
        "patch_size": patch,
        "temporal_patch_size": frames_per_patch(tower),
    }
    if isinstance(defaults.get("patch_size"), dict):
        offered["patch_size"] = {"height": patch, "width": patch}
    size = defaults.get("size") or {}
    if "merge_size" in defaults and "shortest_edge" in size:  # these "edges" are areas
        token_area = (patch * defaults["merge_size"]) ** 2
        offered["size"] = {"shortest_edge": token_area, "longest_edge": MAX_TOKENS * token_area}
    else:
        offered["size"] = dict.fromkeys(size, side)
    return {name: value for name, value in offered.items() if value and defaults.get(name)}
