"""From examples to tensors: prompts, image sizes, packing, and the check of rows."""

from vlm_ddp.inputs.micro_batch import Encoded, MicroBatch
from vlm_ddp.inputs.prompts import ImageInput, PromptEncoder

__all__ = ["Encoded", "ImageInput", "MicroBatch", "PromptEncoder"]
