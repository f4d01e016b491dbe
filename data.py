"""The datasets, the order of their examples, and how examples become batches.

A dataset is an index over tables that stay on disk (vlm_ddp/dataset/index.py). Examples with the same images form a
group. The sampler keeps a group's questions together, so that the collator prepares each image once.
"""

import dataclasses
import itertools
import random
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.transforms import v2

from vlm_ddp.dataset import hub, mixture, sources, splits
from vlm_ddp.dataset.example import Example, Media
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.ledger import TRAIN, Ledger
from vlm_ddp.dataset.sources import Options
from vlm_ddp.inputs import packing
from vlm_ddp.inputs.micro_batch import MicroBatch, Request, Share
from vlm_ddp.inputs.prompts import ImageInput, PromptEncoder, Tokens
from vlm_ddp.nets import model_files
from vlm_ddp.parallel import machine, stopping
from vlm_ddp.run import checkpoints
from vlm_ddp.synthetic import demo
from vlm_ddp.util import storage
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import BadRow, UserError

DOCVQA, CAULDRON, DOCMATIX = (
    "HuggingFaceM4/DocumentVQA",
    "HuggingFaceM4/the_cauldron",
    "HuggingFaceM4/Docmatix",
)
BROKEN_CONFIGS = ("clevr_math", "okvqa")  # their rows point at image files that don't exist
HUB_RATIOS, DEFAULT_RATIOS = (95, 2.5, 2.5), (95, 5, 0)

# `--augment`: the ways in which scans of one page differ. Nothing is cropped or mirrored.
TILT = v2.RandomRotation(2, v2.InterpolationMode.BILINEAR, expand=True, fill=255)
EXPOSURE = v2.ColorJitter(brightness=0.15, contrast=0.2, saturation=0.2)
BLUR = v2.RandomApply([v2.GaussianBlur(3, sigma=(0.1, 0.8))], p=0.3)
COMPRESSION = v2.RandomApply([v2.JPEG(quality=(50, 95))], p=0.3)


def augment(image: Image.Image, args: Namespace, has_boxes: bool) -> Image.Image:
    """Add your own augmentation here. It gets each training image before the model's processor.

    The generators of `torch`, `random` and `np.random` are seeded from the run's seed, the epoch and
    the image. So the result is the same on any rank, in any worker, and after a resume.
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


class DocVQADataset(Examples):
    """Questions about scanned pages. Yields (question, answer, image); the test split has no answers."""

    def __init__(self, split: str = "train", options: Options | None = None) -> None:
        options = options or Options()
        whole = sources.from_hub(options.repository(DOCVQA), [None], split, options, lenient=True)
        super().__init__(whole.sources, whole.index)


class TheCauldronDataset(Examples):
    """Fifty datasets in one layout, or the `configs` among them. Every question of a row is an example."""

    def __init__(
        self, split: str = "train", configs: list[str] | None = None, options: Options | None = None
    ) -> None:
        options = options or Options()
        repo = options.repository(CAULDRON)
        names = configs or hub.configs(repo)
        if broken := [name for name in names if name in BROKEN_CONFIGS]:
            if configs:
                raise UserError(
                    f"the Cauldron's {broken[0]} points at image files that don't exist; leave it out"
                )
            log.info(
                f"Leaving out {len(broken)} configs whose images don't exist: {', '.join(broken)}."
            )
        chosen = fixed_split(repo, [name for name in names if name not in broken], split, options)
        super().__init__(chosen.sources, chosen.index)


class VQAInstructDataset(Examples):
    """Docmatix: generated questions about PDFs, a row for each. `zero-shot-exp` is a small config."""

    def __init__(
        self, split: str = "train", configs: list[str] | None = None, options: Options | None = None
    ) -> None:
        options = options or Options()
        chosen = fixed_split(options.repository(DOCMATIX), configs or ["images"], split, options)
        super().__init__(chosen.sources, chosen.index)


def fixed_split(repo: str, configs: list[str], split: str, options: Options) -> Examples:
    """These come as one training table. Finding copies of held-out images reads many of them, so it is done once."""
    if split not in splits.NAMES:
        raise UserError(f"there is no split {split!r}, only {', '.join(splits.NAMES)}")
    whole = sources.from_hub(repo, list(configs), "train", options, lenient=True)
    ratios = options.split_ratios or HUB_RATIOS

    def assign(folder: Path) -> None:
        bounds = np.searchsorted(whole.index["source"], range(1, len(configs)))
        rows = np.split(whole.index["row"], bounds)
        drawn = np.concatenate(
            [splits.by_chance(own, ratios, name) for own, name in zip(rows, configs, strict=True)]
        )
        np.save(folder / "split.npy", splits.keep_apart(whole, drawn, whole.groups))

    key = repr((configs, ratios, whole.fingerprint())).encode()
    assigned = np.load(storage.cached_folder("splits", key, assign) / "split.npy")
    return whole.select(assigned == splits.NAMES.index(split))


class Splits:
    """The splits of whatever `--dataset` names. Each is read when it is first asked for."""

    def __init__(self, dataset: str, options: Options) -> None:
        self.options, self.made = options, dict[str, Examples]()
        self.files: dict[str, list[Path]] = {}
        self.kind, _, configs = dataset.partition(":")
        self.configs = configs.split(",") if configs else []
        self.name = self.kind.rpartition("/")[2]
        if self.kind in ("docvqa", "cauldron", "vqainstruct"):
            self.own = list(splits.NAMES)
        elif self.kind == "demo":
            self.name, self.files = configs or "demo", sources.split_files(demo.folder(configs))
            self.own = list(self.files)
        elif (path := Path(dataset)).exists():
            self.kind, self.name, self.files = (
                "files",
                sources.name_of(path),
                sources.split_files(path, options.format_1),
            )
            self.own = list(self.files)
        elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.kind) and not sources.looks_local(self.kind):
            self.own = list(
                sources.hub_splits(self.kind, self.configs[0] if self.configs else None)
            )
        else:
            raise UserError(
                f"the dataset {dataset} is not a file, a folder, a Hub id, or docvqa, cauldron, vqainstruct or demo"
            )

    def read(self, split: str) -> Examples:
        if self.kind == "docvqa":
            return DocVQADataset(split, self.options)
        if self.kind == "cauldron":
            return TheCauldronDataset(split, self.configs, self.options)
        if self.kind == "vqainstruct":
            return VQAInstructDataset(split, self.configs, self.options)
        if self.files:
            return sources.from_files(self.files[split], self.options)
        return sources.from_hub(self.kind, [*self.configs] or [None], split, self.options)

    def get(self, split: str, hold_out: bool = True) -> Examples:
        """Data without a validation split gives up some of its images for one, if `hold_out`."""
        whole = "all" if "all" in self.own else "train"
        asked = self.options.split_ratios or self.options.split_by
        if asked and "validation" in self.own and self.kind not in ("cauldron", "vqainstruct"):
            raise UserError(
                f"{self.name} has its own validation split; drop --split-ratios and --split-by"
            )
        if (
            "test" in self.own
            and "validation" not in self.own
            and (self.options.split_ratios or DEFAULT_RATIOS)[2]
        ):
            raise UserError(
                f"{self.name} has its own test split; give --split-ratios two shares, such as 95,5"
            )
        divided = "validation" not in self.own and whole in self.own and (hold_out or asked)
        if divided and split in splits.NAMES and (split == "train" or split not in self.own):
            self.made = self.made or splits.make(self.read(whole), self.options, DEFAULT_RATIOS)
            return self.made[split]
        split = whole if split == "train" else split
        if split not in self.own:
            raise UserError(f"{self.name} has no {split} split, only {', '.join(self.own)}")
        return self.read(split)

    def for_scoring(self, split: str | None = None) -> Examples:
        """The named split; else the validation split; else the only one there is."""
        return self.get(
            split or ("validation" if len(self.own) > 1 else self.own[0]),
            hold_out=len(self.own) > 1 or bool(split),
        )


Finder = Callable[[str, Options], Splits]


def load(
    args: Namespace, find: Finder = Splits, options: Options | None = None
) -> tuple[Examples, dict[str, Examples]]:
    """The training set, and the validation sets by name."""
    options = options or Options.of(args)
    if mixture.is_mixture(args.dataset):
        plan = mixture.read(Path(args.dataset), options)
    else:
        plan = mixture.Mixture([mixture.Entry(args.dataset, options)], {}, None)
    unsplit = dataclasses.replace(options, split_ratios=None, split_by=None, max_rows=None)
    named = [(name, find(entry.dataset, entry.options)) for name, entry in plan.validation.items()]
    if args.val_dataset:
        pairs = [
            text.split("=", 1) if "=" in text and not Path(text).exists() else ["", text]
            for text in args.val_dataset
        ]
        named = [(name, find(source, unsplit)) for name, source in pairs]
    own = [find(entry.dataset, entry.options) for entry in plan.sources]
    hold_out = args.validation and not named

    train_set = plan.mix([source.get("train", hold_out) for source in own])
    if hold_out:
        sets = [(source.name, source.get("validation")) for source in own]
        if {source.kind for source in own} & {"cauldron", "vqainstruct"} and "docvqa" not in dict(
            sets
        ):
            sets.append(("docvqa", DocVQADataset("validation", options)))
    else:
        sets = [
            (name or source.name, source.for_scoring()) for name, source in named if args.validation
        ]
    val_sets: dict[str, Examples] = {}
    for name, examples in sets:
        names = itertools.chain([name], (f"{name}{n}" for n in itertools.count(2)))
        val_sets[next(re.sub(r"[^\w.-]", "_", free) for free in names if free not in val_sets)] = (
            examples
        )
    return train_set, val_sets


def ledger_of(checkpoint: Path, dataset: str | None, find: Finder) -> Ledger | None:
    """The images that a checkpoint has trained on. None if it has trained on unknown ones.

    Format 1 didn't store them. They are found again if its data is unchanged, there or at `dataset`.
    """
    if model_files.read_info(checkpoint).get("format") != 1:
        return Ledger.read(checkpoint)
    if not (checkpoint / checkpoints.STATE).exists():
        return None
    state = checkpoints.read_state(checkpoint)
    trained_on = state["settings"]["dataset"]
    for place in dict.fromkeys(filter(None, (dataset, trained_on))):
        if place.partition(":")[0] in ("docvqa", "cauldron", "vqainstruct"):
            continue  # their splits are fixed, and their training data is too large to fetch for this
        if place == dataset or Path(place).exists():
            args = Namespace(**state["settings"] | {"dataset": place})
            options = Options.of(args, format_1=True)
            with suppress(UserError):
                train_set, _ = load(args, find, options)
                if train_set.identity() == state["identity"]["dataset"]:
                    options.ledger.record(train_set, TRAIN)
                    return Ledger(options.ledger.lines())
    return None


def within_image_limit(examples: Examples, encoder: PromptEncoder) -> Examples:
    """The named Hub datasets run on any model as they are. In a user's own data such a row is a bad row."""
    index = examples.index
    lenient = np.array([source.lenient for source in examples.sources])[index["source"]]
    if not (lenient & (index["images"] > 1)).any():
        return examples
    dropped = lenient & (index["images"] > encoder.max_images)
    if dropped.any():
        rows = len(np.unique(index["group"][dropped]))
        log.info(
            f"Leaving out {rows:,} rows ({dropped.sum():,} questions) with more than {encoder.max_images} images."
        )
    return examples.select(~dropped)


class GroupedSampler(DistributedSampler):
    """Yields this rank's share of each global batch.

    The order depends on the seed, the epoch and the data alone, and a global batch is its next slice. The stock
    sampler repeats examples to make the shares equal, and deals them out in turn, which would scatter an image's
    questions. Here shares are contiguous, and may be unequal or empty.
    """

    def __init__(
        self, examples: Examples, global_batch: int, batch_size: int, ranks: int, rank: int, seed: int = 0,
        questions_per_image: int | None = None,
    ) -> None:  # fmt: skip
        """Without `questions_per_image` nothing is shuffled, and whole groups stay together: for validation."""
        super().__init__(
            examples, num_replicas=ranks, rank=rank, shuffle=bool(questions_per_image), seed=seed
        )
        self.examples, self.global_batch, self.batch_size = examples, global_batch, batch_size
        self.questions_per_image = questions_per_image
        self.epoch_size = examples.epoch_size
        self.set_epoch(0)

    def set_epoch(self, epoch: int, offset: int = 0, steps_left: int = sys.maxsize) -> None:
        """Start `offset` examples into the epoch, and stop after `steps_left` steps at most."""
        self.epoch, self.offset, self.steps_left = epoch, offset, steps_left

    def __len__(self) -> int:
        return min(self.steps_left, -(-(self.epoch_size - self.offset) // self.global_batch))

    def order(self, epoch: int) -> np.ndarray:
        groups = self.examples.groups
        if not self.questions_per_image:
            return np.argsort(groups, kind="stable")
        chosen, keys = mixture.draw(
            self.examples, self.seed, epoch
        )  # every example once, unless it is a mixture
        rng = np.random.default_rng([self.seed, epoch])
        shuffled = rng.permutation(len(chosen))
        together = shuffled[
            np.argsort(keys[shuffled], kind="stable")
        ]  # by image, shuffled within each
        numbers = np.arange(len(together))
        starts = np.append(True, np.diff(keys[together]) != 0)
        within = numbers - np.maximum.accumulate(numbers * starts)
        runs = np.cumsum(within % self.questions_per_image == 0) - 1  # a run stays together
        return chosen[together[np.argsort(rng.permutation(runs[-1] + 1)[runs], kind="stable")]]

    def __iter__(self) -> Iterator[Request]:  # type: ignore[override]
        order = self.order(self.epoch)[self.offset :][: len(self) * self.global_batch]
        groups = self.examples.groups
        last_seen = np.zeros(int(groups.max(initial=0)) + 1, np.int64)
        np.maximum.at(last_seen, groups[order], np.arange(len(order)))
        if steps_after := self.steps_left - len(self):
            last_seen[
                groups[
                    self.order(self.epoch + 1)[
                        : min(steps_after, self.epoch_size) * self.global_batch
                    ]
                ]
            ] = len(order)
        for start in range(0, len(order), self.global_batch):
            cuts = start + self.cuts(order[start : start + self.global_batch])
            share = order[cuts[self.rank] : cuts[self.rank + 1]]
            yield Request(share, last_seen[groups[share]] >= cuts[self.rank + 1], self.epoch)

    def cuts(self, batch: np.ndarray) -> np.ndarray:
        """Where the ranks' shares meet: at equal counts, or at equal work if the slowest rank then ends sooner."""
        even = np.ceil(np.linspace(0, len(batch), self.num_replicas + 1)).astype(np.int64)
        if self.num_replicas == 1:
            return even
        entries = self.examples.index[batch]
        text, image = (
            24 + entries["answer_bytes"] / 3,
            256.0 * entries["images"],
        )  # rough costs, in tokens
        new_image = np.append(True, np.diff(entries["group"]) != 0)
        work = np.append(0, np.cumsum(text + image * new_image))
        balanced = np.abs(work - np.linspace(0, work[-1], self.num_replicas + 1)[:, None]).argmin(
            axis=1
        )

        def slowest(cuts: np.ndarray) -> float:
            again = np.append(image * ~new_image, 0)[
                cuts[:-1]
            ]  # an image on two ranks is encoded twice
            passes = np.ceil(np.diff(cuts) / self.batch_size)
            return float((np.diff(work[cuts]) + again + 256 * passes).max())

        return min(even, balanced, key=slowest)


# An example's number, its sequences to train on, and its prompts to generate from.
Member = tuple[int, list[Tokens], list[Tokens]]


@dataclasses.dataclass
class Collator(Dataset):
    """Turns a rank's share of a step into forward passes. This is the work that loader workers do."""

    examples: Examples
    encoder: PromptEncoder
    args: Namespace
    batch_size: int
    needs_image: bool = (
        False  # vision weights train, so every pass must give them a gradient, if only a zero
    )
    loss: bool = True
    generate: int = 0  # the most tokens of an answer, if the batches are to have prompts
    training: bool = False  # only then are images augmented

    def __getitem__(self, request: Request) -> Share:
        share, pages = Share(request), dict[Media, ImageInput]()
        members: list[Member] = []
        for number, again in zip(request.numbers.tolist(), request.again.tolist(), strict=True):
            try:
                example = self.examples.example(number)
                own = [
                    self.page(picture, pages, again, request.epoch) for picture in example.images
                ]
                member = (number, *self.encode(example, own))
            except BadRow as error:
                share.bad_rows.append(f"{self.examples.where(number)}: {error}")
                share.fatal |= not (self.args.skip_bad_rows or self.examples.source(number).lenient)
                continue
            share.shortened += self.is_shortened(example, member)
            if not member[1] and not member[2] and self.training:  # no turn of it fits
                continue
            if members and not self.fits([*members, member]):
                share.batches.append(self.batch(members))
                members = []
            members.append(member)
            share.tokens += sum(len(sequence.ids) for sequence in member[1])
        if members:
            share.batches.append(self.batch(members))
        return self.counted(share)

    def is_shortened(self, example: Example, member: Member) -> bool:
        _, inputs, prompts = member
        lost_turns = self.loss and len(inputs) < self.encoder.sequences_for(example)
        return lost_turns or any(sequence.cut for sequence in inputs + prompts)

    def counted(self, share: Share) -> Share:
        numbers = [number for batch in share.batches for number in batch.numbers]
        streams = self.examples.index["stream"][numbers]
        share.by_stream = np.bincount(streams, minlength=len(self.examples.streams)).tolist()
        share.targets = sum(map(self.targets, share.batches)) if self.loss else 0
        return share

    def targets(self, batch: MicroBatch) -> int:
        """How many terms the batch's summed loss has."""
        return len(batch.inputs.targets) if batch.inputs else 0

    def one_pass(self) -> int:
        """About how many examples fit a pass. Validation asks for no more: workers hold whole shares as pixels."""
        tokens = self.encoder.most_tokens(self.examples.has_clips)
        images = max(1, min(self.args.pack_images, self.args.pack_tokens // tokens))
        return min(self.batch_size, images * len(self.examples) // len(self.examples.firsts()))

    def page(
        self, picture: Media, pages: dict[Media, ImageInput], again: bool, epoch: int = 0
    ) -> ImageInput:
        """Decode, augment and process an image, once for all its questions."""
        if picture not in pages:
            key = picture.digest()

            def augmented(image: Image.Image) -> Image.Image:
                seed_generators(self.args.seed, epoch, key)  # a clip's frames all change alike
                return augment(
                    image, self.args, any(source.has_boxes for source in self.examples.sources)
                )

            pages[picture] = self.encoder.open(picture, key, augmented if self.training else None)
        if again and not (
            self.training and self.args.augment
        ):  # or it will have other pixels next time
            pages[picture].keep = True
        return pages[picture]

    def encode(
        self, example: Example, pages: list[ImageInput]
    ) -> tuple[list[Tokens], list[Tokens]]:
        if self.loss and not example.answers:
            raise BadRow("there is no answer")
        return (
            self.encoder.encode(example, pages) if self.loss else [],
            [self.encoder.prompt(example, pages, self.generate)] if self.generate else [],
        )

    def fits(self, members: list[Member]) -> bool:
        sequences = [sequence for _, inputs, prompts in members for sequence in inputs or prompts]
        pages = packing.distinct_images(sequences)
        tokens = sum(len(sequence.ids) for sequence in sequences)
        if not self.encoder.config.is_encoder_decoder:  # an image's tokens stand once in the row
            tokens -= sum(len(page.tokens) for sequence in sequences for page in sequence.pages)
            tokens += sum(len(page.tokens) for page in pages)
        return (
            len(members) <= self.batch_size
            and tokens <= self.args.pack_tokens
            and len(pages) <= self.args.pack_images
        )

    def padded(self, share: Share, passes: int) -> list[MicroBatch]:
        return share.batches + [self.batch([]) for _ in range(passes - len(share.batches))]

    def batch(self, members: list[Member]) -> MicroBatch:
        """With no members: a pass of weight zero, for a rank that must take part but has nothing to do."""
        nothing = [Tokens(np.zeros(2, np.int64), np.zeros(2, bool), [])]
        inputs = [sequence for _, sequences, _ in members for sequence in sequences] or nothing
        prompts = [sequence for _, _, sequences in members for sequence in sequences] or nothing
        pages = (
            packing.distinct_images(inputs + prompts)
            or [self.encoder.blank_image] * self.needs_image
        )
        return MicroBatch(
            numbers=[number for number, _, _ in members],
            pages=pages,
            inputs=packing.arrange(inputs, pages, self.encoder.config) if self.loss else None,
            prompts=packing.arrange(prompts, pages, self.encoder.config) if self.generate else None,
            room=[min(self.generate, self.encoder.room_after(prompt)) for prompt in prompts],
        )


def make_loader(collator: Collator, sampler: GroupedSampler, device: torch.device) -> DataLoader:
    workers = collator.args.num_workers
    if workers is None:  # on a CPU they would only take cores from the model
        workers = (
            min(4, machine.usable_cores() // torch.cuda.device_count())
            if device.type == "cuda"
            else 0
        )
    return DataLoader(
        collator,
        sampler=sampler,
        batch_size=None,  # the sampler yields whole shares
        num_workers=workers,
        prefetch_factor=(1 if workers > 1 else 2)
        if workers
        else None,  # a share of tiled pages can be gigabytes
        pin_memory=device.type == "cuda",
        worker_init_fn=stopping.follow_parent,
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        generator=torch.Generator(),  # or starting an epoch would draw from the generator that dropout uses
    )
