"""From examples to tensors: prompts, image sizes, packing, and the check of rows."""

from vlm_ddp.inputs.micro_batch import Encoded, MicroBatch
from vlm_ddp.inputs.prompts import PromptEncoder
from vlm_ddp.inputs.tokens import ImageInput

__all__ = ["Encoded", "ImageInput", "MicroBatch", "PromptEncoder"]
