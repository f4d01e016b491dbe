"""The model's forward pass, step by step, and how a model is loaded to train.

The layers are those of `transformers`. Training, validation and generation all take the same four
steps through them, so an edit to a step is an edit to the model. docs/extending.md has examples.
"""

from argparse import Namespace
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig

from vlm_ddp.inputs import ImageInput, MicroBatch
from vlm_ddp.nets import Backbone, ModelFiles, edits, heads, image_tokens, placing
from vlm_ddp.nets.image_features import Features
from vlm_ddp.nets.loading import adapters, model_files, pretrained, trainable
from vlm_ddp.nets.sharing import towers
from vlm_ddp.util.console import log

LOGITS_AT_ONCE = 2**25  # 128 MB in float32


class VLM(Backbone):
    """The module that DDP wraps. `self.net` is the `transformers` model."""

    # The four steps. Edit these.

    def encode_images(self, images: list[ImageInput]) -> list[Features]:
        """1. The vision tower and the projector, or the cache. An image's tensors come by name."""
        return towers.encode(self, images)

    def edit_features(self, features: Tensor) -> Tensor:
        """2. One image's tokens: [tokens, width]. You may return fewer of them, or more."""
        return features

    def language_model(self, **arguments: Any) -> Any:
        """3. Ids and image features go in, and an output with `last_hidden_state` comes out."""
        return self.net.base_model(**arguments)

    def head(self, hidden: Tensor) -> Tensor:
        """4. From [tokens, width] to the logits: [tokens, vocabulary]."""
        return heads.logits(self.net, hidden)

    def edit_layers(self) -> None:
        """Runs whenever the model has been loaded, in `evaluate.py` too.

        Add hooks here, set an attention function, or make modules: those train and are saved.
        """

    # The steps in a row.

    def image_features(self, batch: MicroBatch) -> list[Features]:
        """Steps 1 and 2, once for each image. The gradients of its questions add up in these."""
        encoded = self.encode_images(batch.images)
        return [image_tokens.edited(self.net, one, self.edit_features) for one in encoded]

    def answer_states(self, batch: MicroBatch) -> Tensor:
        """Steps 1 to 3. [answer tokens, width]: the state at the token before each answer token."""
        features = self.image_features(batch)
        # This puts the features in the place of the image tokens, and calls `language_model`.
        # Under --prefix detached or frozen it does so twice: for the prefix, and for the rest.
        inputs, hidden = placing.hidden_states(
            self, batch, batch.inputs, features, only_answers=True
        )
        return hidden.index_select(0, inputs.answer_at)

    def token_logprobs(self, batch: MicroBatch) -> Tensor:
        """All four steps. [answer tokens]: the log-probability of each."""
        assert batch.inputs is not None
        if self.level == "whole":  # a few rare models can only run the library's `forward`
            return super().token_logprobs(batch)
        return self.logprobs(self.answer_states(batch), batch.inputs.targets)

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Logits are [tokens, vocabulary], which for long answers is gigabytes. So they come in
        chunks, and each chunk is computed again in the backward pass instead of being kept."""

        def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            logits = self.head(hidden).float()
            return -F.cross_entropy(logits, targets, reduction="none")

        rows = max(1, LOGITS_AT_ONCE // self.net.config.get_text_config(decoder=True).vocab_size)
        if len(targets) <= rows:
            return of_chunk(hidden, targets)
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def load_for_training(
    files: ModelFiles,
    args: Namespace,
    dtype: torch.dtype,
    device: torch.device,
    vocabulary: int = 0,
) -> VLM:
    """The model on the CPU, in the precision that it is stored in, until it is placed.

    `vocabulary` is the number of tokens, if some of them are new to the model.
    """
    config = files.config()
    if args.dropout is not None:
        set_dropout(config, args.dropout)
    options = {"config": config} | pretrained.attention_options(args.attention)
    if args.qlora:
        options |= adapters.in_4_bits(config, dtype, device)

    is_adapter = files.base is not None
    if is_adapter and not args.use_lora:  # merge it, and train the whole model
        net = model_files.load(files.root, torch.float32, **options)
        net = adapters.merge(net, files.folder)
    else:
        net = model_files.load(files.root, **options)
    model = VLM(net, dtype)

    if is_adapter and args.use_lora:  # train it further
        model.lora = adapters.load(net, files.folder, args.lora_dropout)
    else:
        model_files.grow_vocabulary(net, vocabulary)
        choose_what_trains(model, args, new_tokens=vocabulary > 0)
    if vocabulary:
        trainable.check_new_tokens(net, vocabulary)
    edits.apply(model, files.folder, trains=True)  # calls `edit_layers`
    return model.train()


def choose_what_trains(model: VLM, args: Namespace, new_tokens: bool = False) -> None:
    net = model.net
    unfreeze = list(args.unfreeze)
    if new_tokens and args.use_lora:
        log.info(
            "The processor has new tokens, so the embeddings train in full beside the adapter."
        )
        unfreeze += trainable.embedding_names(net)
    frozen, unfrozen = trainable.choose(net, model.parts, args.freeze, unfreeze)
    if args.prefix != "trained" and not args.use_lora:  # no gradient reaches the image features
        names = {name for name, _ in net.named_parameters()}
        frozen |= {name for name in names if model.parts.of(name) != "language"} - unfrozen

    if not args.use_lora:
        for name, parameter in net.named_parameters():
            parameter.requires_grad_(name not in frozen)
        return

    in_full = trainable.modules_of(unfrozen)
    targets = trainable.lora_targets(net, model.parts, args.lora_targets, frozen, in_full)
    model.lora = peft.LoraConfig(
        r=args.lora_rank,
        lora_alpha=args.lora_alpha,
        lora_dropout=args.lora_dropout,
        use_rslora=True,  # scale by alpha / sqrt(rank), so that one learning rate suits any rank
        use_dora=args.dora,
        init_lora_weights="gaussian",
        target_modules=targets,
        modules_to_save=in_full or None,
    )
    adapters.attach(net, model.lora)  # freezes all the rest


def set_dropout(config: PretrainedConfig, probability: float) -> None:
    for part in model_files.configs(config):
        for name, rate in part.to_dict().items():
            is_dropout = name.endswith(("dropout", "dropout_prob", "pdrop", "drop_path_rate"))
            if is_dropout and rate is not None:
                setattr(part, name, probability)
