"""Load a vision-language model, choose what trains, and run it while looking at each image once.

The layers are those of `transformers`. What is ours is how a batch goes through them:

    pixels of each distinct image -> vision tower -> projector -> features, used by all its questions
    token embeddings and features -> language model -> logits at the answer positions only -> summed loss
"""

from argparse import Namespace
from collections.abc import Callable, Generator
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from vlm_ddp.inputs import packing, resolution
from vlm_ddp.inputs.chat import ChatEncoder
from vlm_ddp.inputs.florence import FlorenceEncoder
from vlm_ddp.inputs.micro_batch import MicroBatch
from vlm_ddp.inputs.prompts import REMEMBERED, ImageInput, PromptEncoder
from vlm_ddp.nets import adapters, attention, cpu, feature_cache, model_files, trainable
from vlm_ddp.nets.sampling import GREEDY, Sampling
from vlm_ddp.nets.trainable import Parts
from vlm_ddp.parallel import layers
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError

# Yields the last hidden state of each open answer, and is sent (the rows that stay open, their new tokens).
Decoding = Generator[Tensor, tuple[Tensor, Tensor], None]


class VisionLanguageModel(nn.Module):
    """What all families share. A family says where its parts are, and how its tower and language model run."""

    parts: Parts
    encoder: type[PromptEncoder]
    set_resolution = staticmethod(resolution.fixed)

    def __init__(self, net: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.net, self.dtype = (
            net,
            dtype,
        )  # the `transformers` model, and the precision that it computes in
        self.lora: peft.LoraConfig | None = None
        self.cache: feature_cache.FeatureCache | None = None
        self.trained: set[str] = (
            set()
        )  # the parts with a weight that trains, as of the last call of `train`

    @property
    def needs_image(self) -> bool:
        """Weights that only images reach are trained, so a pass without an image would leave DDP waiting."""
        return bool(self.trained & {"vision", "projector"})

    @property
    def device(self) -> torch.device:
        return self.net.device

    def part(self, name: str) -> Any:
        return self.net.get_submodule(getattr(self.parts, name))

    def towers(self) -> list[nn.Module]:
        return [self.part(name) for name in ("vision", "language") if getattr(self.parts, name)]

    def tower(self, pixels: Tensor, pages: list[ImageInput]) -> Tensor:
        return self.part("vision")(pixels).last_hidden_state

    def hidden_states(self, inputs: Any, features: Tensor | None) -> Tensor:
        raise NotImplementedError

    def decoding(self, prompts: Any, features: Tensor | None) -> Decoding:
        raise NotImplementedError

    def unused(self) -> tuple[str, ...]:
        """Beginnings of the names of weights that never reach the loss. DDP would wait for their gradients."""
        return ()

    def tune_for_cpu(self) -> None:
        """A family may swap in faster equivalents from vlm_ddp/nets/cpu.py."""

    def answer_loss(self, batch: MicroBatch) -> Tensor:
        """The summed loss of the batch's answer tokens. Whoever knows the count over all ranks divides."""
        return self.loss(batch.inputs, self.look(batch.pages))

    def forward(
        self, batch: MicroBatch, work: Callable[[Any, MicroBatch], Any] = answer_loss
    ) -> Any:
        """DDP and FSDP only see what runs inside `forward`, so a task hands in its loss, or its way to predict."""
        return work(self, batch)

    def loss(self, inputs: Any, features: Tensor | None) -> Tensor:
        hidden = self.hidden_states(inputs, features).flatten(0, 1)
        return layers.summed_cross_entropy(
            self.net.lm_head, hidden.index_select(0, inputs.answer_at), inputs.targets
        )

    def look(self, pages: list[ImageInput]) -> Tensor | None:
        """[image tokens, width] for the pages, in order. Gradients from all questions add up in them."""
        if not pages:
            return None
        if "vision" in self.trained:
            pixels = [
                page.pixels.to(self.device, non_blocking=True)
                for page in pages
                if page.pixels is not None
            ]
            features = self.tower(torch.cat(pixels), pages)
        else:
            features = torch.cat([self.frozen_features(page) for page in pages])
        if self.needs_image:
            features = self.part("projector")(features)
        features = features.flatten(0, -2)
        if len(features) != (
            places := sum(page.tokens.count(self.net.config.image_token_id) for page in pages)
        ):
            raise UserError(
                f"the processor doesn't fit this model: {places} image tokens for {len(features)} features"
            )
        return features

    def frozen_features(self, page: ImageInput) -> Tensor:
        if self.cache:
            return self.cache.features(page, self.run_frozen_parts, self.training)
        return self.run_frozen_parts(page)

    @torch.no_grad()
    def run_frozen_parts(self, page: ImageInput) -> Tensor:
        """Up to the first part that trains. One image at a time, so that the result doesn't depend on the batch."""
        assert page.pixels is not None
        features = self.tower(page.pixels.to(self.device, non_blocking=True), [page])
        if "projector" not in self.trained:
            features = self.part("projector")(features)
        return features.to(self.dtype)

    def embed(self, ids: Tensor, features: Tensor | None) -> Tensor:
        """Token embeddings, with feature row n wherever the id is -1 - n."""
        text = self.net.get_input_embeddings()(ids.clamp(min=0))
        if features is None:
            return text
        return torch.where(
            ids[..., None] < 0, F.embedding((-1 - ids).clamp(min=0), features.to(text.dtype)), text
        )

    def next_logits(self, hidden: Tensor) -> Tensor:
        return self.net.lm_head(hidden)

    @torch.no_grad()
    def answer(
        self,
        batch: MicroBatch,
        stop: set[int],
        sampling: Sampling = GREEDY,
        any_rank: Callable[[bool], bool] = bool,
    ) -> tuple[Tensor | None, list[list[int]]]:
        """The summed loss if the batch has answers, and answers if it has prompts, from one look at the images.

        An answer leaves the batch when it ends. A sharded model must be called equally often on all ranks, so
        decoding goes on, with one ended answer as ballast, for as long as `any_rank` has an open one.
        """
        features = self.look(batch.pages)
        loss = None if batch.inputs is None else self.loss(batch.inputs, features)
        if batch.prompts is None:
            return loss, []
        decoding = self.decoding(batch.prompts, features)
        hidden = next(decoding)
        answers: list[list[int]] = [[] for _ in range(len(hidden))]
        rows = list(zip(batch.numbers or [0], answers, batch.room, strict=True))
        while True:
            tokens = sampling.choose(
                self.next_logits(hidden), [(number, len(answer)) for number, answer, _ in rows]
            )
            for (_, answer, _), token in zip(rows, tokens.tolist(), strict=True):
                answer.append(token)
            still_open = [
                n
                for n, (_, answer, room) in enumerate(rows)
                if answer[-1] not in stop and len(answer) < room
            ]
            if not any_rank(bool(still_open) and bool(batch.numbers)):
                return loss, answers[: len(batch.numbers)]
            rows = [rows[n] for n in still_open] or [(0, [], 0)]  # ballast is as good as ended
            kept = torch.tensor(still_open or [0], device=tokens.device)
            hidden = decoding.send((kept, tokens[kept]))

    def train(self, mode: bool = True) -> "VisionLanguageModel":
        super().train(mode)
        if mode:
            self.trained = {
                self.parts.of(name)
                for name, weight in self.net.named_parameters()
                if weight.requires_grad
            }
        if self.parts.vision and "vision" not in self.trained:
            self.part("vision").eval()  # or its drop path would be cached
            self.part("projector").train(mode and "projector" in self.trained)
        return self

    def place(self, device: torch.device, module: nn.Module | None = None) -> "VisionLanguageModel":
        """Move to the device, with float32 for what trains. Frozen weights take the compute precision if they may."""
        for layer in (module or self).modules():
            for parameter in layer.parameters(recurse=False):
                if type(parameter) is nn.Parameter:  # not quantized, and not sharded already
                    narrow = not parameter.requires_grad and not isinstance(layer, nn.LayerNorm)
                    if (
                        narrow and self.lora is None and self.trained
                    ):  # it will be saved, so it must not change
                        narrow = torch.equal(
                            parameter.to(self.dtype).to(parameter.dtype), parameter
                        )
                    parameter.data = parameter.data.to(
                        device, self.dtype if narrow else torch.float32
                    )
            for name, buffer in layer.named_buffers(recurse=False):
                setattr(
                    layer,
                    name,
                    buffer.to(device, torch.float32 if buffer.is_floating_point() else None),
                )
        return self

    def use_cache(self, encoder: PromptEncoder, gigabytes: float | None, writers: int) -> None:
        if self.parts.vision and "vision" not in self.trained and gigabytes != 0:
            frozen = {"vision", "projector"} - self.trained
            state = self.net.state_dict()
            key = feature_cache.digest(
                tensor for name, tensor in state.items() if self.parts.of(name) in frozen
            )
            self.cache = feature_cache.FeatureCache(
                key, encoder.test_image(), self.device, gigabytes, writers
            )


class Florence2(VisionLanguageModel):
    """An encoder-decoder. The encoder reads image and question both ways, so questions share only the features."""

    parts = Parts("model.vision_tower", "model.multi_modal_projector", "model.language_model")
    encoder = FlorenceEncoder

    def encode(self, inputs: packing.Padded, features: Tensor | None) -> tuple[Tensor, Tensor]:
        mask = attention.additive(
            inputs.real[:, None, None, :], self.dtype
        )  # [questions, 1, 1, tokens]
        encoder = self.part("language").encoder
        return encoder(
            inputs_embeds=self.embed(inputs.ids, features), attention_mask=mask
        ).last_hidden_state, mask

    def decode(
        self, ids: Tensor, encoded: Tensor, mask: Tensor, cache: Any = None, use_cache: bool = False
    ) -> Any:
        seen = cache.get_seq_length() if cache else 0
        causal = torch.ones(
            1, 1, ids.shape[1], seen + ids.shape[1], dtype=torch.bool, device=ids.device
        ).tril(seen)
        return self.part("language").decoder(
            input_ids=ids,
            attention_mask=attention.additive(causal, self.dtype),
            encoder_hidden_states=encoded.to(self.dtype),
            encoder_attention_mask=mask,
            cache=cache,
            use_cache=use_cache,
        )

    def hidden_states(self, inputs: packing.Padded, features: Tensor | None) -> Tensor:
        # The only shift: the decoder reads the start token and the labels but the last, and predicts the labels.
        start = self.net.config.text_config.decoder_start_token_id
        return self.decode(
            F.pad(inputs.labels[:, :-1], (1, 0), value=start), *self.encode(inputs, features)
        )[0]

    def decoding(self, prompts: packing.Padded, features: Tensor | None) -> Decoding:
        config = self.net.config.text_config
        encoded, mask = self.encode(prompts, features)
        ids = prompts.ids.new_tensor([[config.decoder_start_token_id, config.bos_token_id]]).expand(
            len(mask), -1
        )
        cache = None
        while True:
            output = self.decode(ids, encoded, mask, cache, use_cache=True)
            kept, tokens = yield output.last_hidden_state[:, -1]
            ids, cache = tokens[:, None], output.cache
            if len(kept) < len(mask):
                cache.batch_select_indices(kept)
                encoded, mask = encoded[kept], mask[kept]

    def next_logits(self, hidden: Tensor) -> Tensor:
        logits = self.net.lm_head(hidden)
        logits[
            :, self.net.config.text_config.bos_token_id
        ] = -torch.inf  # forced once above; the model can loop on it
        return logits

    def tune_for_cpu(self) -> None:
        for layer in layers.find(self.part("language")):
            cpu.use_in_bart(layer)


class DecoderOnly(VisionLanguageModel):
    """A chat model. One row holds each image's prefix once, with its questions as branches: see packing.py."""

    encoder = ChatEncoder

    def run(
        self, embeddings: Tensor, positions: Tensor, masks: list[Tensor], cache: Any = None
    ) -> Tensor:
        return self.part("language")(
            inputs_embeds=embeddings[None],
            position_ids=positions.unsqueeze(-2),
            block_masks=[attention.additive(mask, self.dtype) for mask in masks],
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state

    def hidden_states(
        self, inputs: packing.Row, features: Tensor | None, cache: Any = None
    ) -> Tensor:
        return self.run(
            self.embed(inputs.ids, features), inputs.positions, packing.block_masks(inputs), cache
        )

    def decoding(self, prompts: packing.Row, features: Tensor | None) -> Decoding:
        """New tokens are appended to the same row, so all questions read one copy of their page's keys and values."""
        cache = DynamicCache()
        hidden = self.hidden_states(prompts, features, cache)[0, prompts.lasts]
        visible = packing.sees(prompts.lasts, prompts.ends)  # [open answers, tokens in the row]
        positions = prompts.positions[..., prompts.lasts]
        crowd = len(hidden)
        while True:
            kept, tokens = yield hidden
            visible = visible[kept]
            if (
                len(kept) <= crowd // 2
            ):  # a few long answers shouldn't keep reading the pages of all the others
                crowd, needed = len(kept), visible.any(0).nonzero()[:, 0]
                visible = visible[:, needed]
                for layer in cache.layers:
                    layer.keys, layer.values = layer.keys[:, :, needed], layer.values[:, :, needed]
            visible = torch.cat(
                [visible, torch.eye(len(kept), dtype=torch.bool, device=kept.device)], dim=1
            )
            positions = positions[..., kept] + 1
            hidden = self.run(self.embed(tokens, None), positions, [visible], cache)[0]


class SmolVLM(DecoderOnly):
    parts = Parts("model.vision_model", "model.connector", "model.text_model")
    set_resolution = staticmethod(resolution.tiles)


class LLaVA(DecoderOnly):
    parts = Parts("model.vision_tower", "model.multi_modal_projector", "model.language_model")

    def feature_layers(self) -> list[int]:
        chosen, depth = (
            self.net.config.vision_feature_layer,
            self.net.config.vision_config.num_hidden_layers,
        )
        return [layer % (depth + 1) for layer in ([chosen] if isinstance(chosen, int) else chosen)]

    def tower(self, pixels: Tensor, pages: list[ImageInput]) -> Tensor:
        states = self.part("vision")(pixels, output_hidden_states=True).hidden_states
        class_tokens = int(self.net.config.vision_feature_select_strategy == "default")
        return torch.cat(
            [states[layer][:, class_tokens:] for layer in self.feature_layers()], dim=-1
        )

    def unused(self) -> tuple[str, ...]:
        later = range(max(self.feature_layers()), self.net.config.vision_config.num_hidden_layers)
        blocks = [f".{layers}.{n}" for n in later for layers in ("layers", "layer")]
        endings = (".post_layernorm", ".layernorm", ".head", ".pooler", *blocks)
        tower = self.part("vision").named_modules(prefix=self.parts.vision)
        masked = f"{self.parts.vision}.embeddings.mask_token"  # DINOv2's, for its own pre-training
        return (masked, *(f"{name}." for name, _ in tower if name.endswith(endings)))


class Qwen2VL(DecoderOnly):
    parts = Parts("model.visual", "model.visual.merger", "model.language_model")
    set_resolution = staticmethod(resolution.areas)

    def tower(self, pixels: Tensor, pages: list[ImageInput]) -> Tensor:
        grids = torch.tensor([page.grid for page in pages], device=pixels.device)
        return self.part("vision")(pixels, grid_thw=grids).last_hidden_state


Family = type[VisionLanguageModel]
FAMILIES: dict[str, Family] = {
    "florence2": Florence2,
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "llava": LLaVA,
    "qwen2_vl": Qwen2VL,
}


def family(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise UserError(
            f"{config.name_or_path} is a {config.model_type} model; supported are {', '.join(FAMILIES)}"
        )
    return FAMILIES[config.model_type]


def load_encoder(stored: model_files.ModelFiles, args: Namespace) -> PromptEncoder:
    """The processor, set to the prompt and image size of the flags, or else to those that the checkpoint remembers."""
    config = stored.config()
    kind, processor = (
        family(config),
        model_files.find_processor(args.processor, config)
        if args.processor
        else stored.processor(),
    )
    kind.set_resolution(processor, config, args)
    settings = {
        name: value
        for name in REMEMBERED
        if (value := getattr(args, name) or stored.info.get(name))
    }
    encoder = kind.encoder(processor, config, settings)
    # Many models have spare rows of embeddings. A new token in one of those has to learn as well.
    tokens, rows = len(processor.tokenizer), config.text_config.vocab_size
    if tokens > rows or (args.processor and tokens > len(stored.processor().tokenizer)):
        encoder.vocabulary = max(tokens, rows)
    return encoder


def load_for_inference(
    stored: model_files.ModelFiles,
    args: Namespace,
    dtype: torch.dtype,
    device: torch.device,
    kind: Family | None = None,
) -> VisionLanguageModel:
    """An adapter that has learnt on 4-bit weights gets them again, so that it scores as it did in its run."""
    kind = kind or family(stored.config())
    options = (
        adapters.in_4_bits(kind.parts, dtype, device)
        if stored.base and stored.info.get("qlora")
        else {}
    )
    net = model_files.load(
        stored.root, attn_implementation=attention.register(args.attention), **options
    )
    model = kind(net, dtype)
    if stored.base:
        model.lora = adapters.load(net, stored.folder)
    return model.requires_grad_(False).eval()


def load_for_training(
    stored: model_files.ModelFiles,
    args: Namespace,
    dtype: torch.dtype,
    device: torch.device,
    kind: Family | None = None,
    vocabulary: int = 0,
) -> VisionLanguageModel:
    """On the CPU and as stored, until `place`. An adapter goes on training with --use-lora, and is merged without.

    `vocabulary` is the number of tokens, if some of them are new to the model.
    """
    config = stored.config()
    kind = kind or family(config)
    options = {
        "config": with_dropout(config, args.dropout),
        "attn_implementation": attention.register(args.attention),
    }
    if args.qlora:
        options |= adapters.in_4_bits(kind.parts, dtype, device)
    if stored.base and not args.use_lora:
        net = adapters.merge(model_files.load(stored.base, torch.float32, **options), stored.folder)
    else:
        net = model_files.load(stored.root, **options)
    model = kind(net, dtype)
    if stored.base and args.use_lora:
        model.lora = adapters.load(net, stored.folder, args.lora_dropout)
    else:
        model_files.grow_vocabulary(net, vocabulary)
        if vocabulary and args.use_lora:
            log.info(
                "The processor has new tokens, so the embeddings train in full and are saved with the adapter."
            )
            args = Namespace(
                **vars(args) | {"unfreeze": [*args.unfreeze, *adapters.embedding_names(net)]}
            )
        choose_what_trains(model, args)
    embeddings = net.get_input_embeddings().weight
    if vocabulary and (len(embeddings) < vocabulary or not embeddings.requires_grad):
        names = " ".join(adapters.embedding_names(net))
        raise UserError(
            f"the processor has new tokens, whose embeddings must train: pass --unfreeze {names}. "
            "If --model is an adapter, export it first"
        )
    if device.type == "cpu" and args.tensor_parallel == 1:
        model.tune_for_cpu()
    return model.train()


def choose_what_trains(model: VisionLanguageModel, args: Namespace) -> None:
    if args.use_lora:
        model.lora = trainable.lora_config(model.net, model.parts, args, model.unused())
        adapters.attach(model.net, model.lora)
    else:
        frozen, _ = trainable.choose(model.net, model.parts, args)
        for name, parameter in model.net.named_parameters():
            parameter.requires_grad_(name not in frozen and not name.startswith(model.unused()))


def with_dropout(config: Any, probability: float | None) -> Any:
    for part in model_files.configs(config) if probability is not None else ():
        for name, rate in part.to_dict().items():
            if (
                name.endswith(("dropout", "dropout_prob", "pdrop", "drop_path_rate"))
                and rate is not None
            ):
                setattr(part, name, probability)
    return config
