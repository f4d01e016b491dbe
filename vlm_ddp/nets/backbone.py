"""A `transformers` model with what we add to it: its parts, its precision and its feature cache."""

from collections.abc import Callable
from typing import Self

import peft
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_ddp.inputs import ImageInput, MicroBatch
from vlm_ddp.nets import feature_cache
from vlm_ddp.nets.families import Family
from vlm_ddp.parallel import layers, sharding
from vlm_ddp.util.errors import UserError


class Backbone(nn.Module):
    def __init__(self, net: PreTrainedModel, family: type[Family], dtype: torch.dtype) -> None:
        super().__init__()
        self.net = net
        self.dtype = dtype  # that it computes in
        self.family = family(net, dtype)
        self.parts = family.parts
        self.lora: peft.LoraConfig | None = None
        self.cache: feature_cache.FeatureCache | None = None
        self.trained: set[str] = set()  # the parts with a weight that trains, as of `train()`

    @property
    def device(self) -> torch.device:
        return self.net.device

    @property
    def needs_image(self) -> bool:
        """Weights that only images reach train, so a batch without one would leave DDP waiting."""
        return bool(self.trained & {"vision", "projector"})

    def part(self, name: str) -> nn.Module:
        return self.family.part(name)

    def towers(self) -> list[nn.Module]:
        return [self.part(name) for name in ("vision", "language") if getattr(self.parts, name)]

    def encode_images(self, batch: MicroBatch) -> Tensor | None:
        """[image tokens, width] for the batch's distinct images, in order."""
        if not batch.images:
            return None
        if "features" in batch.computed:
            return batch.computed["features"]
        if "vision" in self.trained:
            features = self.family.tower(batch.images)
        else:
            features = torch.cat([self.frozen_features(image) for image in batch.images])
        if self.needs_image:
            features = self.part("projector")(features)
        features = features.flatten(0, -2)

        places = sum(image.tokens.count(self.net.config.image_token_id) for image in batch.images)
        if len(features) != places:
            raise UserError(
                f"the processor doesn't fit this model: {places} image tokens for "
                f"{len(features)} features"
            )
        if not torch.is_grad_enabled():
            batch.computed["features"] = features
        return features

    def frozen_features(self, image: ImageInput) -> Tensor:
        if self.cache:
            return self.cache.features(image, self.run_frozen_parts, self.training)
        return self.run_frozen_parts(image)

    @torch.no_grad()
    def run_frozen_parts(self, image: ImageInput) -> Tensor:
        """Up to the first part that trains.

        One image at a time, so the batch has no effect on it.
        """
        features = self.family.tower([image])
        if "projector" not in self.trained:
            features = self.part("projector")(features)
        return features.to(self.dtype)

    def use_cache(
        self, test_image: Callable[[], ImageInput], gigabytes: float | None, writers: int
    ) -> None:
        if "vision" in self.trained or gigabytes == 0:
            return
        frozen = {"vision", "projector"} - self.trained
        state = self.net.state_dict()
        key = feature_cache.digest(state[name] for name in state if self.parts.of(name) in frozen)
        self.cache = feature_cache.FeatureCache(key, test_image(), self.device, gigabytes, writers)

    def close(self) -> None:
        """Wait for the cache's last writes."""
        if self.cache:
            self.cache.close()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if mode:
            names = [name for name, weight in self.net.named_parameters() if weight.requires_grad]
            self.trained = set(map(self.parts.of, names))
        if self.parts.vision and "vision" not in self.trained:
            self.part("vision").eval()  # or its drop path would be cached
            self.part("projector").train(mode and "projector" in self.trained)
        return self

    def place(self, device: torch.device, module: nn.Module | None = None) -> Self:
        """Move the model, or one `module` of it, to the device and into its precision."""
        for layer in (module or self).modules():
            for parameter in layer.parameters(recurse=False):
                if type(parameter) is nn.Parameter:  # not quantized, and not sharded already
                    parameter.data = parameter.data.to(device, self.dtype_for(layer, parameter))
            for name, buffer in layer.named_buffers(recurse=False):
                dtype = torch.float32 if buffer.is_floating_point() else None
                setattr(layer, name, buffer.to(device, dtype))
        return self

    def dtype_for(self, layer: nn.Module, parameter: nn.Parameter) -> torch.dtype:
        """float32 for what trains. A frozen weight takes the compute precision if it may."""
        if parameter.requires_grad or isinstance(layer, nn.LayerNorm):
            return torch.float32
        will_be_saved = self.lora is None and self.trained
        if will_be_saved and not torch.equal(parameter.to(self.dtype).to(parameter), parameter):
            return torch.float32
        return self.dtype

    def sharding_plan(self) -> sharding.Plan:
        """A frozen vision tower stays whole. Cache hits skip it, and a sharded module must run on
        all ranks or on none."""
        plan = sharding.Plan(self.place, layers.find(self.part("language")))
        if "vision" in self.trained:
            plan.vision_layers = layers.find(self.part("vision"))
        else:
            frozen = {"vision", "projector"} - self.trained
            for name, parameter in self.net.named_parameters():
                if self.parts.of(name) in frozen:
                    plan.kept_whole.add(parameter)
        return plan
