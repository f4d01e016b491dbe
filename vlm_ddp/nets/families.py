"""How each family of models runs its vision tower and its language model."""

from collections.abc import Generator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PretrainedConfig, PreTrainedModel

from vlm_ddp.inputs import ImageInput, PromptEncoder, packing, resolution
from vlm_ddp.inputs.chat import ChatEncoder
from vlm_ddp.inputs.florence import FlorenceEncoder
from vlm_ddp.inputs.packing import Packed, Padded
from vlm_ddp.nets import attention
from vlm_ddp.nets.trainable import Parts
from vlm_ddp.util.errors import UserError

# Yields the logits of each open answer, and is sent (the rows that stay open, their new tokens).
Decoding = Generator[Tensor, tuple[Tensor, Tensor], None]


class Family:
    parts: Parts
    encoder: type[PromptEncoder]
    set_resolution = staticmethod(resolution.fixed)

    def __init__(self, net: PreTrainedModel, dtype: torch.dtype) -> None:
        self.net = net
        self.dtype = dtype

    def part(self, name: str) -> nn.Module:
        return self.net.get_submodule(getattr(self.parts, name))

    def pixels(self, images: list[ImageInput]) -> Tensor:
        tensors = [image.pixels for image in images if image.pixels is not None]
        return torch.cat([tensor.to(self.net.device, non_blocking=True) for tensor in tensors])

    def tower(self, images: list[ImageInput]) -> Tensor:
        """What the projector takes."""
        return self.part("vision")(self.pixels(images)).last_hidden_state

    def embed(self, ids: Tensor, features: Tensor | None) -> Tensor:
        """Token embeddings, with feature row n wherever the id is -1 - n."""
        text = self.net.get_input_embeddings()(ids.clamp(min=0))
        if features is None:
            return text
        image = F.embedding((-1 - ids).clamp(min=0), features.to(text.dtype))
        return torch.where(ids[..., None] < 0, image, text)

    def hidden_states(self, inputs: Any, features: Tensor | None) -> Tensor:
        raise NotImplementedError

    def decoding(self, prompts: Any, features: Tensor | None) -> Decoding:
        raise NotImplementedError

    def unused(self) -> tuple[str, ...]:
        """Beginnings of the names of weights that never reach the loss."""
        return ()


class Florence2(Family):
    """An encoder-decoder. The encoder reads both ways, so questions share only the features."""

    parts = Parts("model.vision_tower", "model.multi_modal_projector", "model.language_model")
    encoder = FlorenceEncoder

    def encode(self, inputs: Padded, features: Tensor | None) -> tuple[Tensor, Tensor]:
        mask = attention.additive(inputs.real[:, None, None, :], self.dtype)
        encoder = self.part("language").get_submodule("encoder")
        output = encoder(inputs_embeds=self.embed(inputs.ids, features), attention_mask=mask)
        return output.last_hidden_state, mask

    def decode(
        self,
        ids: Tensor,
        encoded: Tensor,
        mask: Tensor,
        cache: Cache | None = None,
        use_cache: bool = False,
    ) -> Any:
        seen = cache.get_seq_length() if cache else 0
        shape = (1, 1, ids.shape[1], seen + ids.shape[1])
        causal = torch.ones(shape, dtype=torch.bool, device=ids.device).tril(seen)
        return self.part("language").get_submodule("decoder")(
            input_ids=ids,
            attention_mask=attention.additive(causal, self.dtype),
            encoder_hidden_states=encoded.to(self.dtype),
            encoder_attention_mask=mask,
            cache=cache,
            use_cache=use_cache,
        )

    def hidden_states(self, inputs: Padded, features: Tensor | None) -> Tensor:
        # The decoder reads the start token and all labels but the last, and predicts the labels.
        start = self.net.config.text_config.decoder_start_token_id
        shifted = F.pad(inputs.labels[:, :-1], (1, 0), value=start)
        return self.decode(shifted, *self.encode(inputs, features)).last_hidden_state

    def decoding(self, prompts: Padded, features: Tensor | None) -> Decoding:
        config = self.net.config.text_config
        encoded, mask = self.encode(prompts, features)
        opening = [config.decoder_start_token_id, config.bos_token_id]
        ids, cache = prompts.ids.new_tensor([opening]).expand(len(mask), -1), None
        while True:
            output = self.decode(ids, encoded, mask, cache, use_cache=True)
            logits = self.net.lm_head(output.last_hidden_state[:, -1])
            logits[:, config.bos_token_id] = -torch.inf  # forced once; the model can loop on it
            kept, tokens = yield logits
            ids, cache = tokens[:, None], output.cache
            if len(kept) < len(mask):
                cache.batch_select_indices(kept)
                encoded, mask = encoded[kept], mask[kept]


class DecoderOnly(Family):
    """A chat model. One row holds each image once, with its questions as branches: packing.py."""

    encoder = ChatEncoder

    def run(
        self, embeddings: Tensor, positions: Tensor, masks: list[Tensor], cache: Cache | None
    ) -> Tensor:
        return self.part("language")(
            inputs_embeds=embeddings[None],
            position_ids=positions.unsqueeze(-2),
            block_masks=[attention.additive(mask, self.dtype) for mask in masks],
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state

    def hidden_states(
        self, inputs: Packed, features: Tensor | None, cache: Cache | None = None
    ) -> Tensor:
        embeddings = self.embed(inputs.ids, features)
        return self.run(embeddings, inputs.positions, packing.block_masks(inputs), cache)

    def decoding(self, prompts: Packed, features: Tensor | None) -> Decoding:
        """New tokens join the same row, so all questions read one copy of their image's keys."""
        cache = DynamicCache()
        hidden = self.hidden_states(prompts, features, cache)[0, prompts.lasts]
        visible = packing.sees(prompts.lasts, prompts.ends)  # [open answers, tokens in the row]
        positions = prompts.positions[..., prompts.lasts]
        open_at_last_trim = len(hidden)
        while True:
            kept, tokens = yield self.net.lm_head(hidden)
            visible = visible[kept]
            if len(kept) <= open_at_last_trim // 2:  # drop the keys that no open answer reads
                open_at_last_trim = len(kept)
                needed = visible.any(0).nonzero()[:, 0]
                visible = visible[:, needed]
                for layer in cache.layers:
                    layer.keys = layer.keys[:, :, needed]
                    layer.values = layer.values[:, :, needed]
            itself = torch.eye(len(kept), dtype=torch.bool, device=kept.device)
            visible = torch.cat([visible, itself], dim=1)
            positions = positions[..., kept] + 1
            hidden = self.run(self.embed(tokens, None), positions, [visible], cache)[0]


class SmolVLM(DecoderOnly):
    parts = Parts("model.vision_model", "model.connector", "model.text_model")
    set_resolution = staticmethod(resolution.tiles)


class LLaVA(DecoderOnly):
    parts = Parts("model.vision_tower", "model.multi_modal_projector", "model.language_model")

    def feature_layers(self) -> list[int]:
        chosen = self.net.config.vision_feature_layer
        if isinstance(chosen, int):
            chosen = [chosen]
        return [layer % (self.net.config.vision_config.num_hidden_layers + 1) for layer in chosen]

    def tower(self, images: list[ImageInput]) -> Tensor:
        states = self.part("vision")(self.pixels(images), output_hidden_states=True).hidden_states
        class_tokens = 1 if self.net.config.vision_feature_select_strategy == "default" else 0
        return torch.cat([states[n][:, class_tokens:] for n in self.feature_layers()], dim=-1)

    def unused(self) -> tuple[str, ...]:
        endings = [".post_layernorm", ".layernorm", ".head", ".pooler"]
        depth = self.net.config.vision_config.num_hidden_layers
        for later in range(max(self.feature_layers()), depth):
            endings += [f".layers.{later}", f".layer.{later}"]
        modules = self.part("vision").named_modules(prefix=self.parts.vision)
        names = [f"{name}." for name, _ in modules if name.endswith(tuple(endings))]
        return (*names, f"{self.parts.vision}.embeddings.mask_token")  # the last is DINOv2's


class Qwen2VL(DecoderOnly):
    parts = Parts("model.visual", "model.visual.merger", "model.language_model")
    set_resolution = staticmethod(resolution.areas)

    def tower(self, images: list[ImageInput]) -> Tensor:
        grids = torch.tensor([image.grid for image in images], device=self.net.device)
        return self.part("vision")(self.pixels(images), grid_thw=grids).last_hidden_state


FAMILIES: dict[str, type[Family]] = {
    "florence2": Florence2,
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "llava": LLaVA,
    "qwen2_vl": Qwen2VL,
}


def of(config: PretrainedConfig) -> type[Family]:
    if config.model_type not in FAMILIES:
        raise UserError(
            f"{config.name_or_path} is a {config.model_type} model; supported are "
            f"{', '.join(FAMILIES)}"
        )
    return FAMILIES[config.model_type]
