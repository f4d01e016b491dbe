"""Running a model: the steps of its forward pass, generation, and what an edit has changed.

loading/ makes a model, sharing/ and speed/ make it faster, and check/ shows that it is the same.
detaching/ is for --prefix, which trains it on less than the whole gradient.
"""

from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.loading.model_files import ModelFiles

__all__ = ["Backbone", "ModelFiles"]
