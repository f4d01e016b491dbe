"""LLaVA's first stage: join a vision encoder to a language model with a new projector, and train that on captions.

python train_ddp.py --config recipes/llava_pretrain_small.yaml
"""

from contextlib import suppress
from typing import Any

import numpy as np

import data
import evaluate
from vlm_ddp import flags
from vlm_ddp.inputs.micro_batch import MicroBatch
from vlm_ddp.nets import model_files
from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.tasklib import llava_assembly
from vlm_ddp.util.errors import BadRow, UserError


class Task(evaluate.Task):
    remembered = ("vision_encoder", "language_model")
    try_out = ("--image", "PHOTO.jpg", "--question", "Describe this image.")

    @staticmethod
    def add_flags(parser: flags.Parser) -> None:
        add = parser.group("llava_pretrain")
        add(
            "--vision-encoder",
            metavar="MODEL",
            help="a Hub id or a folder: CLIP, SigLIP, DINOv2, ViT and the like",
        )
        add(
            "--language-model",
            metavar="MODEL",
            help="a Hub id or a folder with a causal language model",
        )
        parser.set_defaults(model=None, freeze=["vision", "language"], lr=1.5e-4)

    def base_model(self) -> model_files.ModelFiles:
        args = self.args
        if args.model:
            return super().base_model()
        if not args.vision_encoder or not args.language_model:
            raise UserError(
                "pass --vision-encoder and --language-model, or --model to go on with a LLaVA model"
            )
        if args.use_lora:
            raise UserError(
                "an adapter needs a base model that lasts; train the projector, then pass that as --model"
            )
        return llava_assembly.llava(
            args.vision_encoder, args.language_model, args.image_size, args.seed
        )

    def predict(
        self, model: Any, batch: MicroBatch, collator: data.Collator, ranks: Ranks
    ) -> evaluate.Predicted:
        """A projector can lower the loss by learning the captions' style alone. The loss with a wrong image tells."""
        sums, lines = super().predict(model, batch, collator, ranks)
        if collator.loss:
            sums["shuffled_loss"] = model.answer_loss(
                with_other_images(collator, batch.numbers).to(ranks.device)
            )
        return sums, lines


def with_other_images(collator: data.Collator, numbers: list[int]) -> MicroBatch:
    """Each example gets the images of the one half the set away, so the result is the same on any number of ranks."""
    examples, pages, members = collator.examples, dict[Any, Any](), list[data.Member]()
    firsts = examples.firsts()
    for number in numbers:
        example = examples.example(number)
        alike = firsts[examples.index["images"][firsts] == len(example.images)]
        place = int(np.argmax(examples.groups[alike] == examples.groups[number]))
        for other in np.roll(alike, -place - len(alike) // 2).tolist():
            with suppress(BadRow):  # under --skip-bad-rows: take the next
                own = [
                    collator.page(picture, pages, again=True)
                    for picture in examples.example(other).images
                ]
                members.append((number, collator.encoder.encode(example, own), []))
                break
    return collator.batch(members)
