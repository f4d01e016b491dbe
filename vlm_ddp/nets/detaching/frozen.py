"""The first call has the weights that the run started from, and its result is cached."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from vlm_ddp.inputs import Encoded, ImageInput, PromptEncoder, micro_batch
from vlm_ddp.inputs.micro_batch import BLANK
from vlm_ddp.inputs.tokens import Tokens
from vlm_ddp.nets import changes, edits, image_features, placing, stock
from vlm_ddp.nets.backbone import Backbone
from vlm_ddp.nets.changes import Change
from vlm_ddp.nets.detaching.detached import Detached
from vlm_ddp.nets.image_features import Features
from vlm_ddp.nets.sharing import feature_cache, towers
from vlm_ddp.util.errors import UserError


class Frozen(Detached):
    mode = "frozen"

    def __init__(
        self, model: Backbone, sharded: bool, encoder: PromptEncoder, from_base: bool
    ) -> None:
        super().__init__(model, sharded)
        self.trained = {f"start.{name}": w for name, w in model.named_weights() if w.requires_grad}
        self.adapter_off: list[Change] = []
        if from_base and all(".lora_" in name for name in self.trained):
            self.adapter_off = without_adapter(model)
        elif sharded:
            raise UserError(
                "--prefix frozen would need a whole copy of the weights that train on each rank. "
                "With sharded weights, train only a new adapter, or use --prefix detached"
            )
        else:
            self.starting_weights = {name: w.detach().clone() for name, w in self.trained.items()}
        self.encoder = encoder
        self.edits = stock.edits_in(model.net)

    @contextmanager
    def first_call(self) -> Iterator[None]:
        current = {name: self.trained[name].data for name in self.starting_weights}
        self.put_in_place(self.starting_weights)
        try:
            with super().first_call(), changes.made([*self.adapter_off, *in_eval(self.model)]):
                yield
        finally:
            self.put_in_place(current)

    def put_in_place(self, tensors: dict[str, Tensor]) -> None:
        """Within the same `Parameter`s, since a hook may hold one. Nothing is copied."""
        for name, tensor in tensors.items():
            self.trained[name].data = tensor
        torch.clear_autocast_cache()

    def entries(
        self, prefixes: list[Tokens], images: list[ImageInput], features: list[Features]
    ) -> list[Features]:
        model = self.model
        if self.sharded:  # a rank that found its entries would leave the others waiting
            return self.read(prefixes, images, features)

        def compute(numbers: list[int]) -> list[Features]:
            wanted = [prefixes[number] for number in numbers]
            if towers.batches_frozen_tower(model):
                return self.read(wanted, images, features)
            # In a row with others, its last bits would depend on what the cache held.
            return [self.read([one], images, features)[0] for one in wanted]

        folder = self.folder() if prefixes else None
        if model.cache is None or folder is None:
            return compute(list(range(len(prefixes))))
        by_key = {image.key: one for image, one in zip(images, features, strict=True)}
        files = [folder / self.name_of(one, by_key) for one in prefixes]
        keep = [all(image.will_recur for image in one.images) for one in prefixes]
        return model.cache.entries(files, keep, compute, gives_way=True)

    def name_of(self, tokens: Tokens, features: dict[str, Features]) -> str:
        """From all that the language model is given: the prompt, and the edited features."""
        tensors = [torch.from_numpy(tokens.ids), torch.from_numpy(tokens.types)]
        tensors += image_features.for_positions(self.model.net, tokens.images).values()
        for image in tokens.images:
            tensors += [features[image.key][name] for name in sorted(features[image.key])]
        return feature_cache.digest(tensors)

    def folder(self) -> Path | None:
        """Named by the starting weights and the code, and by what they make of a test prefix."""
        model = self.model
        if model.cache is None or stock.edits_in(model.net) != self.edits:  # as for the tower
            return None
        versions = [weight._version for weight in self.starting_weights.values()]  # for a resume
        speed_ups = [speed_up.is_on for speed_up in model.speed_ups]
        mode = ("prefix", *versions, *speed_ups)
        return model.cache.folder(mode, self.key, self.read_test_prefix)

    def key(self) -> str:
        """The test prefix is short, and an edit or a window may act only on a long one."""
        model = self.model
        code = (edits.code_checksum(), edits.models_checksum(model))
        config = model.net.config.get_text_config().to_json_string()
        context = (code, config, towers.batches_frozen_tower(model))
        return feature_cache.digest(self.all_starting_weights(), context)

    def read_test_prefix(self) -> Features:
        model = self.model
        prompt = self.encoder.prompt(BLANK, [self.encoder.test_image()])
        batch = micro_batch.assemble(self.encoder, "prefix", [Encoded(-1, prompt=prompt)], False, 1)
        assert batch.prompts is not None
        with self.first_call():
            features = model.image_features(batch)
        row, images = placing.fitted(model, batch, batch.prompts, features)
        return self.read([row.sequences[0]], images, features)[0]

    def all_starting_weights(self) -> list[Tensor]:
        """A new adapter has no part in them, so its runs share entries whatever their seeds are."""
        weights = list(self.starting_weights.values())
        for name, weight in self.model.net.named_parameters():
            if not weight.requires_grad and self.model.parts.of(name) == "language":
                weights.append(weight)
        return weights


def without_adapter(model: Backbone) -> list[Change]:
    """peft's own switch would also freeze the adapter's weights, and DDP needs them as they are."""
    layers = [module for module in model.modules() if hasattr(module, "_disable_adapters")]
    return [Change(layer, "_disable_adapters", True) for layer in layers]


def in_eval(model: Backbone) -> list[Change]:
    """No dropout, so that a prefix always gives the same."""
    return [Change(module, "training", False) for module in model.modules() if module.training]
