"""Load a vision-language model, choose what trains, and compute the answers' log-probabilities.

The layers are those of `transformers`. What is ours is how a micro-batch goes through them:

    each distinct image -> vision tower -> projector -> features, shared by all its questions
    ids and features -> the model's own `forward` -> logits at the answer positions only
"""

from argparse import Namespace
from collections.abc import Callable

import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig

from vlm_ddp.inputs import MicroBatch
from vlm_ddp.inputs.padding import Padded
from vlm_ddp.nets import Backbone, ModelFiles, adapters, loading, model_files, trainable
from vlm_ddp.util.console import log

LOGITS_AT_ONCE = 2**25  # 128 MB in float32


class VLM(Backbone):
    """The module that DDP wraps. `self.net` is the `transformers` model."""

    def forward[T](self, batch: MicroBatch, work: Callable[["VLM", MicroBatch], T]) -> T:
        """DDP and FSDP only see what runs inside `forward`, so a task hands in its loss."""
        return work(self, batch)

    def token_logprobs(self, batch: MicroBatch) -> Tensor:
        """[answer tokens]: the log-probability of each."""
        assert batch.inputs is not None
        if self.level == "none":
            logits = self.answer_logits(batch)
            return -F.cross_entropy(logits, batch.inputs.targets, reduction="none")
        return self.logprobs(self.answer_states(batch), batch.inputs.targets)

    def answer_logits(self, batch: MicroBatch) -> Tensor:
        """[answer tokens, vocabulary], all at once."""
        if isinstance(batch.inputs, Padded) and self.level == "none":
            return self.plain_logits(batch, batch.inputs).float()
        return self.logits(self.answer_states(batch)).float()

    def answer_states(self, batch: MicroBatch) -> Tensor:
        """[answer tokens, width]: the last hidden state at the token before each answer token."""
        assert batch.inputs is not None
        # Each image is encoded once. The gradients of all its questions add up in its features.
        features = self.encode_images(batch)
        hidden = self.hidden_states(batch, batch.inputs, features)
        return hidden.index_select(0, batch.inputs.answer_at)

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Logits are [tokens, vocabulary], which for long answers is gigabytes. So they come in
        chunks, and each chunk is computed again in the backward pass instead of being kept."""

        def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            logits = self.logits(hidden).float()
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
    """The model on the CPU, in the precision that it is stored in, until `place` moves it.

    `vocabulary` is the number of tokens, if some of them are new to the model.
    """
    config = files.config()
    if args.dropout is not None:
        set_dropout(config, args.dropout)
    options = {"config": config} | loading.attention_options(args.attention)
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
