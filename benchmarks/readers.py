"""Time the readers, the index and the check on large files, beside `datasets` on the same file.

python -m benchmarks.readers --rows 100000 1000000
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from PIL import Image

import data
from vlm_ddp.dataset import sources
from vlm_ddp.dataset.readers import files
from vlm_ddp.inputs import check
from vlm_ddp.parallel import layers

SUFFIXES = ("jsonl", "json", "csv", "parquet", "xlsx")


def write(folder: Path, count: int, suffixes: list[str]) -> None:
    """Eight questions an image.

    The images are links to one small file, so the check opens each but decodes little.
    """
    for n in range(count // 8):
        if n % 50_000 == 0:  # file systems limit the links to one file
            Image.new("RGB", (64, 64)).save(original := folder / f"original-{n}.jpg")
        os.link(original, folder / f"{n}.jpg")
    rows = [
        {
            "image": f"{n % (count // 8)}.jpg",
            "question": f"What is item {n}?",
            "answer": f"RM {n}.00",
        }
        for n in range(count)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rows.json").write_text(json.dumps(rows))
    pyarrow.csv.write_csv(table := pa.Table.from_pylist(rows), folder / "rows.csv")
    pyarrow.parquet.write_table(table, folder / "rows.parquet")
    if "xlsx" in suffixes:
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        for cells in (list(rows[0]), *(list(row.values()) for row in rows)):
            sheet.append(cells)
        book.save(folder / "rows.xlsx")


def seconds(work: Callable[[], Any]) -> tuple[str, Any]:
    start, result = time.perf_counter(), work()
    return f"{time.perf_counter() - start:.2f}", result


def measure(path: Path) -> None:
    datasets.disable_progress_bars()
    datasets.config.HF_DATASETS_CACHE = path.parent / "ours"
    read, rows = seconds(partial(files.read, path))
    del rows
    datasets.config.HF_DATASETS_CACHE = path.parent / "ours again"
    index, examples = seconds(partial(sources.from_files, [path], sources.Options()))
    order = seconds(lambda: next(iter(data.GroupedSampler(examples, 8, 8, 1, 0, 0, 4))))[0]
    checked = (
        seconds(lambda: list(check.bad_images(examples)))[0] if path.suffix == ".jsonl" else ""
    )
    peak = layers.peak_bytes(torch.device("cpu")) / 1e9
    load = {".csv": datasets.Dataset.from_csv, ".parquet": datasets.Dataset.from_parquet}.get(
        path.suffix, datasets.Dataset.from_json
    )
    theirs = (
        seconds(lambda: load(str(path), cache_dir=str(path.parent / "theirs")))[0]
        if path.suffix != ".xlsx"
        else ""
    )
    print(
        f"| {len(examples):,} | {path.suffix} | {read} | {theirs} | {index} | {order} | "
        f"{checked} | {peak:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    args = parser.parse_args()
    print(
        "| rows | file | read | `datasets` | read and index | epoch order | image check | "
        "peak GB |\n" + "| --- " * 8 + "|"
    )
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            steps = [partial(measure, Path(folder, f"rows.{suffix}")) for suffix in args.formats]
            for step in [
                partial(write, Path(folder), count, args.formats),
                *steps,
            ]:  # each with its own peak memory
                (process := multiprocessing.get_context("fork").Process(target=step)).start()
                process.join()


if __name__ == "__main__":
    main()
