"""Read captioned clips, learn a tokenizer from them, and write them as rows of tokens."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from tasks.text_to_video.video_tokenizer import Layout, VideoTokenizer, patches
from vlm_ddp.dataset import sources, splits
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.inputs import check
from vlm_ddp.util import console, scripts_folder, storage, threads
from vlm_ddp.util.errors import BadRow, UserError

PATCHES_TO_LEARN_FROM = 100_000


def cut_up(example: Example, layout: Layout, patch: int) -> torch.Tensor:
    clip = example.images[0] if len(example.images) == 1 else None
    if not isinstance(clip, Clip) or not example.answers:
        raise BadRow("it needs one clip under 'video', and a 'caption'")
    frames = clip.sample(layout.frames).images
    if len(frames) < layout.frames:
        raise BadRow(f"{clip} has {len(frames)} frames, and the layout takes {layout.frames}")
    return patches(frames, layout.side, patch)


def caption_of(example: Example) -> str:
    _, caption = example.turns[-1]
    return caption


def captioned(
    examples: Examples, layout: Layout, patch: int, faults: list[str]
) -> Iterator[tuple[int, str, torch.Tensor]]:
    """Yield the index, caption and patches of each good row. Bad rows are added to `faults`."""

    def patches_or_error(example: Example) -> torch.Tensor | BadRow:
        try:
            return cut_up(example, layout, patch)
        except BadRow as error:
            return error

    results = threads.map_with_bar(
        patches_or_error,
        map(examples.example, range(len(examples))),
        total=len(examples),
        chunk_size=64,
        desc="Reading clips",
        unit="clip",
    )
    for index, (example, result) in enumerate(results):
        if isinstance(result, BadRow):
            faults.append(f"{example.where}: {result}")
        else:
            yield index, caption_of(example), result


def refuse(faults: list[str]) -> None:
    if faults:
        raise UserError(check.listing(faults, check.LISTED))


def learn(whole: Examples, layout: Layout, codes: int, patch: int) -> VideoTokenizer:
    faults = [fault for source in whole.sources for fault in source.bad_rows()]
    patches_per_clip = layout.length - layout.text
    sample = splits.subset(whole, max(1, PATCHES_TO_LEARN_FROM // patches_per_clip))
    points = [frames for _, _, frames in captioned(sample, layout, patch, faults)]
    refuse(faults)
    captions = [caption_of(whole.example(index)) for index in range(len(whole))]
    return VideoTokenizer.learn(captions, torch.cat(points), layout, codes)


def write_rows(examples: Examples, tokenizer: VideoTokenizer, path: Path) -> None:
    faults = [fault for source in examples.sources for fault in source.bad_rows()]
    with storage.drafted(path) as draft:
        shape = (len(examples), tokenizer.layout.length)
        rows = np.lib.format.open_memmap(draft, "w+", np.int32, shape)
        clips = captioned(examples, tokenizer.layout, tokenizer.patch_size, faults)
        for index, caption, frames in clips:
            try:
                rows[index] = tokenizer.encode(caption, frames)
            except BadRow as error:
                faults.append(f"{examples.where(index)}: {error}")
        refuse(faults)
        rows.flush()


def tokenize(
    files: Sequence[Path], output: Path, layout: Layout, codes: int, patch: int
) -> list[Path]:
    """Write each file's rows to `output`/NAME.npy, with the tokenizer there or a new one."""
    targets = [output / f"{file.stem}.npy" for file in files]
    for target in targets:
        if target.exists() or targets.count(target) > 1:
            raise UserError(
                f"{target} exists or would be written twice; "
                "rename a file, or choose another --output"
            )
    parts = [sources.from_files([file], sources.Options()) for file in files]
    for file, part in zip(files, parts, strict=True):
        if not len(part):
            refuse(part.sources[0].bad_rows())
            raise UserError(f"{file} has no rows")
    tokenizer = VideoTokenizer.load(output) or learn(Examples.join(parts), layout, codes, patch)
    if tokenizer.layout != layout:
        raise UserError(f"the tokenizer in {output} has --layout {tokenizer.layout}")
    for part, target in zip(parts, targets, strict=True):
        write_rows(part, tokenizer, target)
        tokenizer.save_pretrained(output)
    return targets


def command(args: Namespace) -> None:
    """What `vlm-ddp tokenize` does with its flags."""
    layout = Layout(*args.layout)
    files = [Path(file) for file in args.files]
    written = tokenize(files, Path(args.output), layout, args.codes, args.patch)
    train = scripts_folder.command("train")
    console.log.info(
        f"Wrote {', '.join(map(str, written))}. Next:\n"
        f"  {train} --task text_to_video --dataset {args.output} --layout {layout}"
    )
