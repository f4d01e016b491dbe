"""The named datasets, the order of their examples, augmentation, and collation into micro-batches.

A dataset is an index over tables that stay on disk. Examples with the same images form a group.
The sampler keeps a group's questions together, so that the collator prepares each image once.
"""

import math
import random
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.transforms import v2

from vlm_ddp.dataset import (
    Example,
    Examples,
    Media,
    Options,
    Splits,
    catalog,
    hub,
    mixture,
    sources,
)
from vlm_ddp.inputs import Encoded, ImageInput, MicroBatch, PromptEncoder, micro_batch
from vlm_ddp.parallel import Ranks, machine, stopping, workers
from vlm_ddp.util import console
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow, UserError


class DocVQADataset(Examples):
    """Questions about scanned pages. Yields (question, answer, image). `test` has no answers."""

    def __init__(self, split: str = "train", options: Options | None = None) -> None:
        options = options or Options()
        repo = options.repository("HuggingFaceM4/DocumentVQA")
        examples = sources.from_hub(repo, [None], split, options, lenient=True)
        super().__init__(examples.sources, examples.index)


class TheCauldronDataset(Examples):
    """Fifty datasets in one layout, or the `configs` among them. Each question is an example."""

    BROKEN = ("clevr_math", "okvqa")  # their rows point at image files that don't exist

    def __init__(
        self, split: str = "train", configs: list[str] | None = None, options: Options | None = None
    ) -> None:
        options = options or Options()
        repo = options.repository("HuggingFaceM4/the_cauldron")
        names = configs or hub.configs(repo)
        broken = [name for name in names if name in self.BROKEN]
        if broken and configs:
            raise UserError(f"the Cauldron's {broken[0]} has no image files; leave it out")
        if broken:
            log.info(f"Leaving out {len(broken)} configs without images: {', '.join(broken)}.")
        usable = [name for name in names if name not in broken]
        examples = catalog.fixed_split(repo, usable, split, options)
        super().__init__(examples.sources, examples.index)


class VQAInstructDataset(Examples):
    """Docmatix: generated questions about PDFs. `zero-shot-exp` is a small config."""

    def __init__(
        self, split: str = "train", configs: list[str] | None = None, options: Options | None = None
    ) -> None:
        options = options or Options()
        repo = options.repository("HuggingFaceM4/Docmatix")
        examples = catalog.fixed_split(repo, configs or ["images"], split, options)
        super().__init__(examples.sources, examples.index)


NAMED_DATASETS: dict[str, Callable[..., Examples]] = {
    "docvqa": DocVQADataset,
    "cauldron": TheCauldronDataset,
    "vqainstruct": VQAInstructDataset,
}


def open_dataset(dataset: str, options: Options) -> Splits:
    """Whatever `--dataset` names: NAME[:CONFIG,...] from above, a file, a folder or a Hub id."""
    name, _, configs = dataset.partition(":")
    if name not in NAMED_DATASETS:
        return catalog.open_unnamed(dataset, options, known=list(NAMED_DATASETS))
    read = partial(NAMED_DATASETS[name], options=options)
    if configs and name in catalog.ONE_TABLE:
        read = partial(read, configs=configs.split(","))
    return Splits(name, ["train", "validation", "test"], read, options, named=True)


# Rough costs, in tokens, by which a step's examples are spread over the ranks.
QUESTION_TOKENS = 24  # a short question, with the chat template's frame around it
BYTES_PER_TOKEN = 3  # of an answer's text
IMAGE_TOKENS = 256  # a typical image
MICRO_BATCH_TOKENS = 256  # the fixed cost of one more forward and backward pass


class GroupedSampler(DistributedSampler):
    """Yields (epoch, indices): this rank's examples of each step.

    The order depends on the seed, the epoch and the data alone, and a step takes its next slice.
    The stock sampler repeats examples to give all ranks equally many, and deals them out in turn,
    which would scatter an image's questions. Here a rank gets a contiguous piece, which may be
    empty.
    """

    def __init__(
        self,
        examples: Examples,
        global_batch: int,
        batch_size: int,
        num_replicas: int,
        rank: int,
        seed: int = 0,
        questions_per_image: int | None = None,  # None is for validation: nothing is shuffled
    ) -> None:
        super().__init__(examples, num_replicas, rank, bool(questions_per_image), seed)
        self.examples = examples
        self.epoch_size = examples.epoch_size
        self.global_batch = global_batch
        self.batch_size = batch_size
        self.questions_per_image = questions_per_image
        self.set_epoch(0)

    def set_epoch(self, epoch: int, offset: int = 0, max_steps: int = sys.maxsize) -> None:
        """A resume starts `offset` examples into the epoch."""
        self.epoch = epoch
        self.offset = offset
        self.max_steps = max_steps

    def __len__(self) -> int:
        return min(self.max_steps, math.ceil((self.epoch_size - self.offset) / self.global_batch))

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:  # type: ignore[override]
        order = self.order()[self.offset :]
        for step in range(len(self)):
            indices = order[step * self.global_batch : (step + 1) * self.global_batch]
            cuts = self.cuts(indices)
            yield self.epoch, indices[cuts[self.rank] : cuts[self.rank + 1]].tolist()

    def order(self) -> np.ndarray:
        """The epoch's examples, in shuffled chunks of `questions_per_image` about one image."""
        if not self.questions_per_image:
            return np.argsort(self.examples.groups, kind="stable")
        # Every example once, unless a mixture weights them.
        indices, groups = mixture.draw(self.examples, self.seed, self.epoch)
        rng = np.random.default_rng([self.seed, self.epoch])

        # Sort by image. The sort is stable, so an image's questions stay shuffled.
        shuffled = rng.permutation(len(indices))
        by_image = shuffled[np.argsort(groups[shuffled], kind="stable")]
        indices, groups = indices[by_image], groups[by_image]

        # Cut each image's questions into chunks.
        place_in_group = np.arange(len(groups)) - np.searchsorted(groups, groups)
        starts_chunk = place_in_group % self.questions_per_image == 0
        chunk = np.cumsum(starts_chunk) - 1

        # Shuffle the chunks.
        new_place_of_chunk = rng.permutation(chunk[-1] + 1)
        return indices[np.argsort(new_place_of_chunk[chunk], kind="stable")]

    def cuts(self, indices: np.ndarray) -> np.ndarray:
        """Where the ranks' pieces meet: at equal counts, or at equal work if that ends sooner."""
        equal_counts = np.ceil(np.linspace(0, len(indices), self.num_replicas + 1)).astype(np.int64)
        if self.num_replicas == 1:
            return equal_counts
        # An image costs only at the first of its questions.
        entries = self.examples.index[indices]
        text_cost = QUESTION_TOKENS + entries["answer_bytes"] / BYTES_PER_TOKEN
        image_cost = float(IMAGE_TOKENS) * entries["images"]
        new_image = np.append(True, np.diff(entries["group"]) != 0)
        work_before = np.append(0, np.cumsum(text_cost + np.where(new_image, image_cost, 0)))
        targets = np.linspace(0, work_before[-1], self.num_replicas + 1)
        equal_work = np.abs(work_before - targets[:, None]).argmin(axis=1)
        # A cut between an image's questions makes the next rank encode that image too.
        cost_of_cut = np.append(np.where(new_image, 0, image_cost), 0)

        def slowest_rank(cuts: np.ndarray) -> float:
            micro_batches = np.ceil(np.diff(cuts) / self.batch_size)
            work = np.diff(work_before[cuts]) + cost_of_cut[cuts[:-1]]
            work += MICRO_BATCH_TOKENS * micro_batches
            return float(work.max())

        return min(equal_counts, equal_work, key=slowest_rank)


# `--augment`: the ways in which scans of one page differ. Nothing is cropped or mirrored.
TILT = v2.RandomRotation(2, v2.InterpolationMode.BILINEAR, expand=True, fill=255)
EXPOSURE = v2.ColorJitter(brightness=0.15, contrast=0.2, saturation=0.2)
BLUR = v2.RandomApply([v2.GaussianBlur(3, sigma=(0.1, 0.8))], p=0.3)
COMPRESSION = v2.RandomApply([v2.JPEG(quality=(50, 95))], p=0.3)


def augment(image: Image.Image, args: Namespace, has_boxes: bool) -> Image.Image:
    """Add your own augmentation here. It gets each training image before the model's processor.

    The generators of `torch`, `random` and `np.random` are seeded from the run's seed, the epoch
    and the image. So the result is the same on any rank, in any worker, and after a resume.
    """
    if args.augment:
        if not has_boxes:  # coordinates in the text would no longer be right
            image = TILT(image)
        image = COMPRESSION(BLUR(EXPOSURE(image)))
    return image


def seed_generators(seed: int, epoch: int, image_key: str) -> None:
    number = int(np.random.SeedSequence([seed, epoch, int(image_key, 16)]).generate_state(1)[0])
    torch.default_generator.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


@dataclass
class Collator(Dataset):
    """Turns a rank's examples of one step into micro-batches. This is what loader workers do."""

    examples: Examples
    encoder: PromptEncoder
    args: Namespace
    batch_size: int
    level: str = "prefix"  # of sharing
    training: bool = False  # only then are images augmented
    loss: bool = True  # the batches have sequences with their answers...
    generate: int = 0  # ...and prompts, for answers of up to this many tokens
    needs_image: bool = False  # vision weights train, so each batch must give them a gradient
    last_epoch: int = 0  # until then every image comes again, and is worth caching
    shares_text: bool = True  # questions that start with the same words share those too

    def __getitem__(self, step: tuple[int, list[int]]) -> list[MicroBatch]:
        try:
            return self.micro_batches(*step)
        except StopIteration as error:  # the loader would take it for the end of the epoch
            raise RuntimeError("a `next` found nothing while a batch was made") from error

    def micro_batches(self, epoch: int, indices: list[int]) -> list[MicroBatch]:
        images: dict[Media, ImageInput] = {}
        usable: list[Encoded] = []
        stats: Counter[str] = Counter()
        faults: dict[str, str] = {}
        error = ""
        for index in indices:
            try:
                example = self.examples.example(index)
                for media in example.images:
                    if media not in images:
                        images[media] = self.load_image(media, epoch)
                        images[media].will_recur = self.will_recur(index, epoch)
                encoded = self.encode(index, example, [images[media] for media in example.images])
            except BadRow as fault:
                stats["skipped"] += 1
                faults[self.examples.where(index)] = str(fault)
                if not self.args.skip_bad_rows and not self.examples.source(index).lenient:
                    error = error or f"{self.examples.where(index)}: {fault}"
                continue
            if self.training and not encoded.fits_at_all:
                stats["shortened"] += encoded.shortened
                continue
            usable.append(encoded)

        # A rank with no examples gets a dummy micro-batch with zero loss, or DDP would wait for it.
        chunks = micro_batch.chunked(usable, self.fits) or [[]]
        batches = [self.collate(chunk) for chunk in chunks]
        for batch, chunk in zip(batches, chunks, strict=True):
            batch.epoch = epoch
            batch.stats["shortened"] += sum(encoded.shortened for encoded in chunk)
            streams = self.examples.index["stream"][batch.indices].tolist()
            batch.stats.update(f"source {stream}" for stream in streams)
        batches[0].stats.update(stats)
        batches[0].faults = faults
        batches[0].error = error
        return batches

    def load_image(self, media: Media, epoch: int) -> ImageInput:
        """Decode, augment and process an image, once for all its questions."""
        key = media.digest()
        has_boxes = any(source.has_boxes for source in self.examples.sources)

        def augmented(image: Image.Image) -> Image.Image:
            seed_generators(self.args.seed, epoch, key)  # so a clip's frames all change alike
            return augment(image, self.args, has_boxes)

        return self.encoder.open(
            media, key, augmented if self.training else None, self.level == "whole"
        )

    def will_recur(self, index: int, epoch: int) -> bool:
        """Whether the same pixels may come again, so that their features are worth caching."""
        if self.training and self.args.augment:
            return False
        if epoch < self.last_epoch:
            return True
        return self.training and bool(self.repeats[self.examples.groups[index]])

    @cached_property
    def repeats(self) -> np.ndarray:
        """For each group, whether one epoch can have it in several steps."""
        weighted = any(self.examples.quotas)
        return np.bincount(self.examples.groups) > (0 if weighted else 1)

    def encode(self, index: int, example: Example, images: list[ImageInput]) -> Encoded:
        if self.loss and not example.answers:
            raise BadRow("there is no answer")
        return micro_batch.encode(self.encoder, index, example, images, self.loss, self.generate)

    def fits(self, chunk: list[Encoded]) -> bool:
        limits = (self.batch_size, self.args.pack_tokens, self.args.pack_images)
        return micro_batch.fits(self.level, chunk, *limits)

    def collate(self, chunk: list[Encoded]) -> MicroBatch:
        """At the level `prefix` this is one row, with each distinct image once: see packing.py."""
        buckets = self.training and self.args.compile  # a few shapes, for CUDA graphs
        return micro_batch.assemble(
            self.encoder,
            self.level,
            chunk,
            self.loss,
            self.generate,
            self.needs_image,
            buckets,
            self.shares_text,
        )

    def with_dummies(self, batches: list[MicroBatch], count: int) -> list[MicroBatch]:
        """Fill up to `count` with micro-batches that have zero loss."""
        return batches + [self.collate([]) for _ in range(count - len(batches))]

    def examples_per_batch(self) -> int:
        """About how many fit a micro-batch.

        Validation asks for no more: they are held as pixels.
        """
        image_tokens = self.encoder.most_tokens(self.examples.has_clips)
        images = max(1, min(self.args.pack_images, self.args.pack_tokens // image_tokens))
        return min(self.batch_size, images * len(self.examples) // len(self.examples.firsts()))


def each_batch(
    collator: Collator, ranks: Ranks, bar: str | None = None, done: Sequence[int] = ()
) -> Iterator[MicroBatch]:
    """This rank's micro-batches, in one pass over a set. Each example goes to exactly one rank.

    All ranks end early together if one is asked to stop. `bar` is the title of a progress bar.
    The examples in `done` are left out.
    """
    size = collator.examples_per_batch()
    left = np.setdiff1d(np.arange(len(collator.examples)), done)
    rest = collator.examples.select(left)
    sampler = GroupedSampler(rest, size * ranks.data_ranks, size, ranks.data_ranks, ranks.data_rank)
    steps = [(epoch, left[indices].tolist()) for epoch, indices in sampler]
    options = loader_options(collator.args.num_workers, ranks)
    loader = DataLoader(collator, sampler=steps, batch_size=None, **options)
    for batches in console.progress(loader, desc=bar, unit="batch", disable=bar is None):
        if ranks.sharded:
            batches = collator.with_dummies(batches, ranks.max(len(batches)))
        for batch in batches:
            if batch.error:  # a bad row
                stopping.request(batch.error)
            yield batch
        if ranks.any(stopping.requested.is_set()):
            return


def loader_options(num_workers: int | None, ranks: Ranks) -> dict[str, Any]:
    on_gpu = ranks.device.type == "cuda"
    if num_workers is None:  # on a CPU, workers would only take cores from the model
        num_workers = min(4, machine.usable_cores() // ranks.local_size) if on_gpu else 0
    options: dict[str, Any] = {
        "num_workers": num_workers,
        "pin_memory": on_gpu,
        "generator": torch.Generator(),  # or each epoch would draw from dropout's generator
    }
    if num_workers:
        options["prefetch_factor"] = 1 if num_workers > 1 else 2  # a step can be gigabytes
        options["persistent_workers"] = True  # or each epoch would wait for new ones
        options["worker_init_fn"] = stopping.follow_parent
        options["multiprocessing_context"] = workers.Context()  # or a lost batch would hang the run
    return options
