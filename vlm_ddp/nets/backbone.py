"""A `transformers` model with its parts, its level of sharing, and the steps of its forward pass.

`VLM` in models.py spells the same steps out, for you to read and edit. These stay as they are: the
Python API runs them, and the check compares with them to tell your edit from a fault of ours.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_ddp.inputs import ImageInput, MicroBatch
from vlm_ddp.inputs.padding import Padded
from vlm_ddp.nets import experts, families, heads, image_tokens, placing
from vlm_ddp.nets.changes import SpeedUp
from vlm_ddp.nets.image_features import Features
from vlm_ddp.nets.loading import trainable
from vlm_ddp.nets.sharing import attention, feature_cache, recurrent, towers
from vlm_ddp.parallel import layers
from vlm_ddp.util.checkpoint_info import Verdict

if TYPE_CHECKING:
    from vlm_ddp.nets.detaching.detached import Detached


class Backbone(nn.Module):
    def __init__(self, net: PreTrainedModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = net
        self.dtype = dtype  # that it computes in
        self.family = families.of(net.config)
        self.parts = trainable.find_parts(net)
        self.lora: peft.LoraConfig | None = None
        self.trained: set[str] = set()  # the parts with a weight that trains; `train` sets it
        self.library_weights = set(net.state_dict())  # by name
        self.own_weights: list[str] = []  # the names of those that an edit has added

        self.level = "whole" if self.family.highest_level == "whole" else "none"
        self.one_at_a_time = False  # even padding changes its results
        self.speed_ups: list[SpeedUp] = []
        self.cache: feature_cache.FeatureCache | None = None
        self.memory: dict[str, Any] | None = None  # see `remembering`
        self.prefix: Detached | None = None  # under --prefix detached or frozen
        self.may_skip: Callable[[], bool] = bool  # see speed/idle.py

        self.plain_attention: str = net.config.get_text_config()._attn_implementation
        self.own_attention: str | None = None  # someone's function, in place of the plain one
        self.kernel: attention.Kernel = attention.sdpa  # for packed rows
        recurrent.fork_states(layers.find(self.part("language")))

    # The steps, as models.py explains them.

    def encode_images(self, images: list[ImageInput]) -> list[Features]:
        return towers.encode(self, images)

    def edit_features(self, features: Tensor) -> Tensor:
        return features

    def language_model(self, **arguments: Any) -> Any:
        return self.net.base_model(**arguments)

    def head(self, hidden: Tensor) -> Tensor:
        return heads.logits(self.net, hidden)

    def edit_layers(self) -> None:
        pass

    def image_features(self, batch: MicroBatch) -> list[Features]:
        encoded = self.encode_images(batch.images)
        return [image_tokens.edited(self.net, one, self.edit_features) for one in encoded]

    def answer_states(self, batch: MicroBatch) -> Tensor:
        features = self.image_features(batch)
        inputs, hidden = placing.hidden_states(
            self, batch, batch.inputs, features, only_answers=True
        )
        return hidden.index_select(0, inputs.answer_at)

    def answer_logits(self, batch: MicroBatch) -> Tensor:
        """[answer tokens, vocabulary], all at once."""
        if self.level == "whole":
            assert isinstance(batch.inputs, Padded)
            return heads.whole_forward(self.net, batch.inputs).float()
        return self.head(self.answer_states(batch)).float()

    def token_logprobs(self, batch: MicroBatch) -> Tensor:
        assert batch.inputs is not None
        return -F.cross_entropy(self.answer_logits(batch), batch.inputs.targets, reduction="none")

    def forward[T](self, batch: MicroBatch, work: Callable[[Self, MicroBatch], T]) -> T:
        """DDP and FSDP only see what runs inside `forward`, so a task hands in its loss."""
        if experts.needs_balance(self.net):
            return experts.with_balance(self.net, batch.count, partial(work, self, batch))
        return work(self, batch)

    # Its parts.

    @property
    def device(self) -> torch.device:
        return self.net.device

    @property
    def needs_image(self) -> bool:
        """Weights that only images reach train, so a batch without one would leave DDP waiting."""
        return bool(self.trained & {"vision", "projector"} or self.own_weights)

    def part(self, name: str) -> nn.Module:
        return self.net.get_submodule(getattr(self.parts, name))

    def named_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """By the library's names, and with those that an edit has added."""
        for name, weight in self.named_parameters():
            yield name.removeprefix("net."), weight

    # How it runs.

    def set_level(self, level: str) -> None:
        text_config = self.net.config.get_text_config()
        configs = [text_config, *attention.configs_of(self.part("language"))]
        if text_config._attn_implementation == "eager" and self.kernel is attention.sdpa:
            self.plain_attention, self.kernel = "eager", attention.eager
        for config in configs:
            if not attention.is_stock(config._attn_implementation):  # an edit has set it
                self.own_attention = config._attn_implementation
                attention.give_a_mask(config._attn_implementation)

        self.level = level
        name = self.own_attention or self.plain_attention
        if level == "prefix":
            name = attention.register(self.kernel, self.own_attention)
        elif self.prefix:
            name = attention.asking_the_row(name)
        for config in configs:
            config._attn_implementation_internal = name

    def use(self, verdict: Verdict) -> None:
        """What the check has found, at this start or an earlier one."""
        for speed_up in self.speed_ups:
            speed_up.turn(speed_up.name not in verdict.left_out)
        self.set_level(verdict.level)
        self.one_at_a_time = verdict.one_at_a_time
        unused = set(verdict.unused)
        for name, weight in self.named_weights():
            if name in unused:
                weight.requires_grad_(False)  # or DDP would wait for its gradient
        self.train(self.training)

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

    @contextmanager
    def remembering(self, memory: dict[str, Any] | None) -> Iterator[None]:
        """In this block each image is encoded once, and its features are kept in `memory`.

        It is for a rank's own thread, while no weight changes: a validation batch, for one.
        """
        self.memory = memory
        try:
            yield
        finally:
            self.memory = None

    def close(self) -> None:
        """Wait for the cache's last writes."""
        if self.cache:
            self.cache.close()
