"""The exceptions, by `model_type`. A model that is not listed here needs none.

docs/models.md has the level that each type of `transformers` runs at.
"""

import inspect
from dataclasses import dataclass
from typing import Literal

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from vlm_ddp.inputs import PromptEncoder
from vlm_ddp.inputs.special_chats import Idefics2Encoder, OneVisionEncoder, OwnBosEncoder
from vlm_ddp.inputs.without_chat import FlorenceEncoder
from vlm_ddp.util.errors import UserError

# What is shared between an image's questions. At `whole` nothing is, and the model can't even be
# run step by step: it gets the processor's tensors, and returns logits.
LEVELS = ("prefix", "features", "none", "whole")


@dataclass(frozen=True)
class Family:
    tested: bool = False  # the tests show that it is exact at `highest_level`
    highest_level: str = "prefix"
    why_no_higher: str = ""
    encoder: type[PromptEncoder] | None = None  # by default its chat template, if it has one
    marks_answers: bool = False  # its token types mark the answer, not the images
    # Set if the image features are just the projector's output, as one tensor or in a list. Then
    # the tower's output can be cached while the projector trains.
    projector_gives: Literal["tensor", "list"] | None = None


TESTED = Family(tested=True)
FAMILIES = {
    "florence2": Family(
        tested=True,
        highest_level="features",
        why_no_higher="its image tokens attend to the question",
        encoder=FlorenceEncoder,
        projector_gives="tensor",
    ),
    "paligemma": Family(
        tested=True,
        highest_level="features",
        why_no_higher="its image tokens attend to the question",
        marks_answers=True,
    ),
    "idefics3": Family(tested=True, projector_gives="tensor"),
    "smolvlm": Family(tested=True, projector_gives="tensor"),
    "gemma3": Family(tested=True, projector_gives="tensor"),
    "internvl": Family(tested=True, projector_gives="tensor"),
    "llava": Family(tested=True, projector_gives="list"),
    "qwen2_vl": Family(tested=True, projector_gives="list"),
    "qwen2_5_vl": TESTED,
    "qwen3_vl": TESTED,
    "qwen3_vl_moe": TESTED,
    "qwen3_5": TESTED,
    "qwen3_5_moe": TESTED,
    "gemma4": TESTED,
    "mistral3": TESTED,
    "llava_onevision": Family(tested=True, encoder=OneVisionEncoder),
    "lfm2_vl": TESTED,
    "glm_ocr": TESTED,
    "paddleocr_vl": TESTED,
    "idefics2": Family(encoder=Idefics2Encoder),
    "emu3": Family(encoder=OwnBosEncoder),
    "molmo2": Family(encoder=OwnBosEncoder),
    "mllama": Family(
        highest_level="whole",
        why_no_higher="it sees images by cross-attention",
        encoder=OwnBosEncoder,
    ),
}
REFUSED = {
    "diffusion_gemma": "learns by diffusion, not by predicting the next token",
    "shieldgemma2": "classifies images, and its processor writes its own prompts",
}

# Their activations or gradients pass 65,504, the largest number of fp16.
OVERFLOW_FP16 = ("gemma3", "gemma3n", "gemma4", "qwen3_5", "qwen3_5_moe")


def of(config: PretrainedConfig) -> Family:
    if config.model_type in FAMILIES:
        return FAMILIES[config.model_type]
    model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    arguments = inspect.signature(model_class.forward).parameters if model_class else None
    if arguments and "mm_encoder_outputs" not in arguments:
        return Family(highest_level="whole", why_no_higher="its `forward` takes no image features")
    if config.is_encoder_decoder:
        return Family(highest_level="features", why_no_higher="it is an encoder-decoder")
    if getattr(config.get_text_config(), "attention_chunk_size", None):
        # A short example can't show this, so the check at the start would miss it.
        return Family(highest_level="features", why_no_higher="it attends in fixed chunks")
    return Family()


def takes_images(config: PretrainedConfig) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def check_supported(config: PretrainedConfig) -> None:
    if config.model_type in REFUSED:
        raise UserError(f"a {config.model_type} model {REFUSED[config.model_type]}")
    if not takes_images(config):
        raise UserError(
            f"{config.name_or_path} is a {config.model_type} model, which is not one of the "
            "image-text-to-text types of transformers"
        )
