"""LLaVA's first stage: join a vision encoder to a language model with a new projector, and train
that on captions.

python train_ddp.py --config recipes/llava_pretrain_small.yaml
"""

import numpy as np
from torch import Tensor

import data
import tasks
from models import VLM
from vlm_ddp import flags
from vlm_ddp.inputs import Encoded, MicroBatch
from vlm_ddp.nets import ModelFiles
from vlm_ddp.tasklib import llava_assembly
from vlm_ddp.util.errors import BadRow, UserError


class Collator(data.Collator):
    def collate(self, chunk: list[Encoded]) -> MicroBatch:
        batch = super().collate(chunk)
        if self.loss and not self.training:
            batch.extra = super().collate(
                [self.with_other_images(index) for index in batch.indices]
            )
        return batch

    def with_other_images(self, index: int) -> Encoded:
        """Those of the example half the set away, so that any number of ranks gets the same."""
        examples, example = self.examples, self.examples.example(index)
        firsts = examples.firsts()
        alike = firsts[examples.index["images"][firsts] == len(example.images)]
        place = int(np.argmax(examples.groups[alike] == examples.groups[index]))
        for other in np.roll(alike, -place - len(alike) // 2).tolist():
            try:
                images = [self.load_image(media, 0) for media in examples.example(other).images]
                return self.encode(index, example, images)
            except BadRow:  # under --skip-bad-rows: take the next
                continue
        raise AssertionError("the example's own images are among them")


class Task(tasks.Task):
    remembered = ("vision_encoder", "language_model")
    try_out = ("--image", "PHOTO.jpg", "--question", "Describe this image.")
    collator_class = Collator

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        add = parser.group("llava_pretrain")
        add(
            "--vision-encoder", metavar="MODEL", help="a Hub id or a folder: CLIP, SigLIP, ViT, ..."
        )
        add("--language-model", metavar="MODEL", help="a Hub id or a folder with a causal model")
        parser.set_defaults(model=None, freeze=["vision", "language"], lr=1.5e-4)

    def base_model(self) -> ModelFiles:
        args = self.args
        if args.model:
            return super().base_model()
        if not args.vision_encoder or not args.language_model:
            raise UserError(
                "pass --vision-encoder and --language-model, or --model to go on with a LLaVA model"
            )
        if args.use_lora:
            raise UserError(
                "an adapter needs a base model that lasts; train the projector, then pass that as "
                "--model"
            )
        return llava_assembly.llava(
            args.vision_encoder, args.language_model, args.image_size, args.seed
        )

    def loss(self, model: VLM, batch: MicroBatch) -> dict[str, Tensor]:
        """A projector can lower the loss by learning the captions' style alone. If so, the loss
        with a wrong image falls too."""
        sums = super().loss(model, batch)
        if batch.extra is not None:
            sums["shuffled_loss"] = super().loss(model, batch.extra)["loss"]
        return sums
