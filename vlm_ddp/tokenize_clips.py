"""Turn captioned clips into rows of tokens for the text_to_video task.

    python -m vlm_ddp.tokenize_clips clips.csv more_clips.jsonl --output tokens

Each file has the columns `video` and `caption`, and becomes tokens/NAME.npy. The first call learns a tokenizer and
saves it there. Later calls with the same --output use that one, so that all the rows can be mixed.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlm_ddp import flags
from vlm_ddp.dataset import sources, splits
from vlm_ddp.dataset.example import Example
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.inputs import check
from vlm_ddp.parallel import launch
from vlm_ddp.tasklib.video_tokenizer import Layout, VideoTokenizer, patches
from vlm_ddp.util import console, scripts_folder, storage
from vlm_ddp.util.errors import BadRow, UserError, one_line_errors

PATCHES_TO_LEARN_FROM = 100_000


def cut_up(example: Example, layout: Layout, patch: int) -> torch.Tensor:
    if (
        len(example.images) != 1
        or not isinstance(clip := example.images[0], Clip)
        or not example.answers
    ):
        raise BadRow("it needs one clip under 'video', and a 'caption'")
    if len(frames := clip.sample(layout.frames).images) < layout.frames:
        raise BadRow(f"{clip} has {len(frames)} frames, and the layout takes {layout.frames}")
    return patches(frames, layout.side, patch)


def captioned(
    examples: Examples, layout: Layout, patch: int, faults: list[str]
) -> Iterator[tuple[int, str, Any]]:
    """(number, caption, patches) of each good row. Clips are decoded on threads, some dozens at a time."""
    bar = console.progress(total=len(examples), desc="Reading clips", unit="clip")
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads, bar:
        for start in range(0, len(examples), 64):
            some = [
                examples.example(number) for number in range(start, min(start + 64, len(examples)))
            ]
            jobs = [threads.submit(cut_up, example, layout, patch) for example in some]
            wait(jobs)  # torch's own threads would fight these for the cores
            for number, (example, job) in enumerate(zip(some, jobs, strict=True), start):
                try:
                    yield number, example.turns[-1][1], job.result()
                except BadRow as error:
                    faults.append(f"{example.where}: {error}")
            bar.update(len(some))


def refuse(faults: list[str]) -> None:
    if faults:
        raise UserError(check.listing(faults, check.LISTED))


def learn(whole: Examples, layout: Layout, codes: int, patch: int) -> VideoTokenizer:
    faults = [fault for source in whole.sources for fault in source.faults]
    some = splits.subset(whole, max(1, PATCHES_TO_LEARN_FROM // (layout.length - layout.text)))
    points = [frames for _, _, frames in captioned(some, layout, patch, faults)]
    refuse(faults)
    captions = [whole.example(number).turns[-1][1] for number in range(len(whole))]
    return VideoTokenizer.learn(captions, torch.cat(points), layout, codes)


def write_rows(examples: Examples, tokenizer: VideoTokenizer, path: Path) -> None:
    faults = [fault for source in examples.sources for fault in source.faults]
    with storage.drafted(path) as draft:
        rows = np.lib.format.open_memmap(
            draft, "w+", np.int32, (len(examples), tokenizer.layout.length)
        )
        for number, caption, frames in captioned(
            examples, tokenizer.layout, tokenizer.codebook.shape[1], faults
        ):
            try:
                rows[number] = tokenizer.encode(caption, frames)
            except BadRow as error:
                faults.append(f"{examples.where(number)}: {error}")
        refuse(faults)
        rows.flush()


def tokenize(
    files: Sequence[Path], output: Path, layout: Layout, codes: int, patch: int
) -> list[Path]:
    targets = [output / f"{file.stem}.npy" for file in files]
    for target in targets:
        if target.exists() or targets.count(target) > 1:
            raise UserError(
                f"{target} exists or would be written twice; rename a file, or choose another --output"
            )
    parts = [sources.from_files([file], sources.Options()) for file in files]
    for file, part in zip(files, parts, strict=True):
        if not len(part):
            refuse(part.sources[0].faults)
            raise UserError(f"{file} has no rows")
    tokenizer = VideoTokenizer.load(output) or learn(Examples.join(parts), layout, codes, patch)
    if tokenizer.layout != layout:
        raise UserError(f"the tokenizer in {output} has --layout {tokenizer.layout}")
    for part, target in zip(parts, targets, strict=True):
        write_rows(part, tokenizer, target)
        tokenizer.save_pretrained(output)
    return targets


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.tokenize_parser(__doc__).parse(argv)
        console.setup()
        layout = Layout(*args.layout)
        written = tokenize(
            [Path(file) for file in args.files], Path(args.output), layout, args.codes, args.patch
        )
        console.log.info(
            f"Wrote {', '.join(map(str, written))}. Next:\n"
            f"  {scripts_folder.command('train')} --task text_to_video --dataset {args.output} --layout {layout}"
        )
    return 0


if __name__ == "__main__":
    launch.leave(main())
