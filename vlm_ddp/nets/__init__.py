"""Loading models and running them: families, generation, adapters, the feature cache."""

from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.model_files import ModelFiles

__all__ = ["Backbone", "ModelFiles"]
