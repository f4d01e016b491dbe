"""A `transformers` model with what we add to it: its level of sharing, precision and cache.

Every level goes through the model's own `forward`:

    none      the processor's tensors, padded
    features  the vision tower runs once for each image, and its output is passed in
    prefix    the language model, too, runs once over an image, in a packed row (prefix.py)
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import Any, Self

import peft
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_ddp.inputs import ImageInput, MicroBatch
from vlm_ddp.inputs.packing import Packed
from vlm_ddp.inputs.padding import Padded
from vlm_ddp.inputs.prompts import TOKEN_TYPES
from vlm_ddp.nets import (
    attention,
    families,
    feature_cache,
    image_features,
    prefix,
    recurrent,
    trainable,
)
from vlm_ddp.nets.image_features import Features
from vlm_ddp.parallel import layers, sharding

TOWER_BATCH = 8  # images


class Backbone(nn.Module):
    def __init__(self, net: PreTrainedModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = net
        self.dtype = dtype  # that it computes in
        self.family = families.of(net.config)
        self.parts = trainable.find_parts(net)
        self.lora: peft.LoraConfig | None = None
        self.cache: feature_cache.FeatureCache | None = None
        self.trained: set[str] = set()  # the parts with a weight that trains; `train` sets it

        self.level = "none"
        self.one_at_a_time = False  # even padding changes its results
        self.plain_attention: str = net.config.get_text_config()._attn_implementation
        self.kernel: attention.Kernel = attention.sdpa
        if self.plain_attention == "eager":
            self.kernel = attention.eager
        recurrent.fork_states(layers.find(self.part("language")))

    def set_level(self, level: str) -> None:
        self.level = level
        name = attention.register(self.kernel) if level == "prefix" else self.plain_attention
        set_attention(self.part("language"), name)
        self.net.config.get_text_config()._attn_implementation_internal = name

    def use(self, sharing: dict[str, Any]) -> None:
        """What the check at the start has found, in this run or before its resume."""
        self.set_level(sharing["level"])
        self.one_at_a_time = sharing["one_at_a_time"]
        unused = set(sharing["unused"])
        for name, weight in self.net.named_parameters():
            if name in unused:
                weight.requires_grad_(False)  # or DDP would wait for its gradient
        self.train(self.training)

    @property
    def device(self) -> torch.device:
        return self.net.device

    @property
    def needs_image(self) -> bool:
        """Weights that only images reach train, so a batch without one would leave DDP waiting."""
        return bool(self.trained & {"vision", "projector"})

    def part(self, name: str) -> nn.Module:
        return self.net.get_submodule(getattr(self.parts, name))

    def towers(self) -> list[nn.Module]:
        return [self.part("vision"), self.part("language")] if self.parts.vision else [self.net]

    # From images to features.

    def encode_images(self, batch: MicroBatch) -> list[Features]:
        """For each of the batch's distinct images."""
        if "features" in batch.computed:
            return list(batch.computed["features"])
        if self.caches_features:
            features = self.frozen_features(batch.images)
        else:
            features = self.in_batches(partial(image_features.compute, self.net), batch.images)
        if not torch.is_grad_enabled():
            batch.computed["features"] = features
        return features

    def in_batches(
        self, encode: Callable[[list[ImageInput]], Features], images: list[ImageInput]
    ) -> list[Features]:
        """Images go through the tower together where we know how to part their features again."""
        together = self.family.tested and ("vision" in self.trained or self.batches_frozen_tower)
        any_size = not self.stops_at_projector  # only after it are a batch's images told apart
        groups: dict[object, list[int]] = {}
        for number, image in enumerate(images):
            kind = image_features.batching_key(self.net, image, any_size) if together else number
            groups.setdefault(kind, []).append(number)

        features: dict[int, Features] = {}
        for group in groups.values():
            for numbers in batched(group, TOWER_BATCH):
                joined = encode([images[number] for number in numbers])
                parts = image_features.split(joined, len(numbers)) if numbers[1:] else [joined]
                features |= dict(zip(numbers, parts, strict=True))
        return [features[number] for number in range(len(images))]

    @property
    def batches_frozen_tower(self) -> bool:
        """In a batch, an image's last bits depend on the others, and so on what the cache held."""
        return self.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()

    @property
    def stops_at_projector(self) -> bool:
        return self.caches_features and "projector" in self.trained

    @property
    def caches_features(self) -> bool:
        """Whether the frozen parts end at a place where their output can be kept."""
        if self.level == "none" or "vision" in self.trained:
            return False
        return "projector" not in self.trained or self.family.projector_gives is not None

    def frozen_features(self, images: list[ImageInput]) -> list[Features]:
        encode = partial(self.in_batches, self.run_frozen_parts)
        if self.cache:
            features = self.cache.features(images, encode, self.training)
        else:
            features = encode(images)
        if self.stops_at_projector:
            return [self.projected(part["projector_input"]) for part in features]
        return features

    def projected(self, tower_output: Tensor) -> Features:
        output = self.net.get_submodule(self.parts.projectors[0])(tower_output)
        if self.family.projector_gives == "list":
            return {"pooler_output.0": output.flatten(0, -2)}
        return {"pooler_output": output}

    @torch.no_grad()
    def run_frozen_parts(self, images: list[ImageInput]) -> Features:
        """Up to the first part that trains."""
        if self.stops_at_projector:
            projector = self.net.get_submodule(self.parts.projectors[0])
            features = image_features.before_projector(self.net, projector, images)
        else:
            features = image_features.compute(self.net, images)
        return {
            name: tensor.to(self.dtype) if tensor.is_floating_point() else tensor
            for name, tensor in features.items()
        }

    def use_cache(
        self, test_image: Callable[[], ImageInput], gigabytes: float | None, writers: int
    ) -> None:
        if not self.caches_features or gigabytes == 0:
            return
        frozen = {"vision", "projector"} - self.trained
        state = self.net.state_dict()
        weights = [state[name] for name in state if self.parts.of(name) in frozen]
        key = feature_cache.digest(weights, self.batches_frozen_tower)
        self.cache = feature_cache.FeatureCache(key, test_image(), self.device, gigabytes, writers)

    def close(self) -> None:
        """Wait for the cache's last writes."""
        if self.cache:
            self.cache.close()

    # From features and ids to logits.

    def arguments(
        self, batch: MicroBatch, inputs: Packed | Padded, features: list[Features]
    ) -> dict[str, Any]:
        """For the model's `forward`, or its `generate`."""
        ids, types = inputs.ids, inputs.types
        if isinstance(inputs, Packed):
            ids, types = ids[None], types[None]
        arguments = image_features.taken_by(self.net.forward, dict.fromkeys(TOKEN_TYPES, types))
        if isinstance(inputs, Padded):
            arguments["attention_mask"] = inputs.real.long()
            if self.level == "none":
                return arguments | inputs.media | {"input_ids": ids}

        images = [batch.images[number] for number in inputs.image_order]
        in_order = [features[number] for number in inputs.image_order]
        arguments |= image_features.as_arguments(self.net, ids, images, in_order)
        if isinstance(inputs, Padded):
            sizes = image_features.for_positions(self.net, images)
            arguments |= {name: size.to(self.device) for name, size in sizes.items()}
        return arguments

    def hidden_states(
        self, batch: MicroBatch, inputs: Packed | Padded, features: list[Features]
    ) -> Tensor:
        """[tokens, width]: the last layer's, at the levels `features` and `prefix`."""
        arguments = self.arguments(batch, inputs, features)
        if isinstance(inputs, Packed):
            output = prefix.forward(self.net, inputs, arguments)
        else:
            if self.net.config.is_encoder_decoder and self.family.tested:
                arguments |= ready_masks(inputs, self.dtype)
            output = self.net.base_model(**arguments, **decoder_input(inputs), use_cache=False)
        if self.net.config.is_encoder_decoder and not torch.is_grad_enabled():
            batch.computed["encoded"] = output.encoder_last_hidden_state
        if getattr(output, "router_logits", None):
            batch.computed["balance"] = self.balancing_loss(output.router_logits, inputs)

        hidden = output.last_hidden_state.flatten(0, 1)
        if features and not inputs.image_order:  # a blank image gives its weights a zero gradient
            hidden = hidden + 0 * sum(tensor.sum() for tensor in features[0].values())
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's `forward` from its last hidden state on: it may scale or cap its logits."""
        with returning(self.net.base_model, HiddenOnly(hidden[None])):
            return self.net(input_ids=torch.zeros_like(hidden[None, :, 0]).long()).logits[0]

    def plain_logits(self, batch: MicroBatch, inputs: Padded) -> Tensor:
        """[answer tokens, vocabulary], at the level `none`."""
        arguments = self.arguments(batch, inputs, []) | decoder_input(inputs)
        arguments |= image_features.taken_by(self.net.forward, {"logits_to_keep": inputs.tail})
        output = self.net(**arguments, use_cache=False)  # a cache would break checkpointing
        if isinstance(getattr(output, "aux_loss", None), Tensor):
            batch.computed["balance"] = output.aux_loss
        # Counted from the right, since a model may put its image in front of the ids.
        width = (inputs.ids if inputs.decoder_ids is None else inputs.decoder_ids).shape[1]
        return output.logits[inputs.answer_at // width, inputs.answer_at % width - width]

    def balancing_loss(self, router_logits: tuple[Tensor, ...], inputs: Packed | Padded) -> Tensor:
        """That of the plain batch, where a shared token would occur once for each sequence."""
        if isinstance(inputs, Packed):
            places = torch.cat([torch.from_numpy(path) for path in inputs.paths])
            weights = places.bincount(minlength=len(inputs.ids))[None].to(self.device)
        else:
            weights = inputs.real.long()
        function = sys.modules[type(self.net.base_model).__module__].load_balancing_loss_func
        experts = router_logits[0].shape[-1]
        top_k = self.net.config.get_text_config().num_experts_per_tok
        return function(router_logits, experts, top_k, weights)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Again, because with Hub kernels on, a change of mode resets these layers' `forward`.
        recurrent.fork_states(layers.find(self.part("language")))
        names = [name for name, weight in self.net.named_parameters() if weight.requires_grad]
        self.trained = set(map(self.parts.of, names))
        if self.parts.vision and "vision" not in self.trained:
            self.part("vision").eval()  # or its drop path would be cached
            for name, module in self.net.named_modules():
                if name in self.parts.projectors:
                    module.train(mode and "projector" in self.trained)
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
        """A sharded module must run equally often on all ranks, and the vision tower doesn't. So a
        frozen one stays whole, and one that trains is gathered once, with the embeddings."""
        plan = sharding.Plan(self.place, layers.find(self.part("language")))
        plan.split_styles = self.net.config.get_text_config().base_model_tp_plan or {}
        if "vision" not in self.trained:
            frozen = {"vision", "projector"} - self.trained
            for name, parameter in self.net.named_parameters():
                if self.parts.of(name) in frozen:
                    plan.kept_whole.add(parameter)
        return plan


class HiddenOnly:
    """Stands in for a base model's output. All its other fields are None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        return None


@contextmanager
def returning(module: nn.Module, output: object) -> Iterator[None]:
    """Meanwhile the module computes nothing, and returns this."""
    module.forward = lambda *args, **kwargs: output
    try:
        yield
    finally:
        del module.forward


def decoder_input(inputs: Padded) -> dict[str, Tensor]:
    return {} if inputs.decoder_ids is None else {"decoder_input_ids": inputs.decoder_ids}


def ready_masks(inputs: Padded, dtype: torch.dtype) -> dict[str, Tensor]:
    """From a 2D mask, an encoder-decoder builds a square one and reads back if it has padding."""
    assert inputs.decoder_ids is not None
    length = inputs.decoder_ids.shape[1]
    causal = inputs.real.new_ones(1, 1, length, length).tril()
    return {
        "attention_mask": attention.additive(inputs.real[:, None, None], dtype),
        "decoder_attention_mask": attention.additive(causal, dtype),
    }


def set_attention(part: nn.Module, name: str) -> None:
    for module in part.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation_internal = name  # type: ignore[union-attr]
