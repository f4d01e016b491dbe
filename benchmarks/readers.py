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
from benchmarks.scripts import print_header, print_row
from vlm_ddp.dataset import sources
from vlm_ddp.dataset.readers import files
from vlm_ddp.inputs import check
from vlm_ddp.parallel import machine

SUFFIXES = ("jsonl", "json", "csv", "parquet", "xlsx")


def write(folder: Path, count: int, suffixes: list[str]) -> None:
    """Eight questions an image. All link to one small file, so the check decodes little."""
    for n in range(count // 8):
        if n % 50_000 == 0:  # file systems limit the links to one file
            original = folder / f"original-{n}.jpg"
            Image.new("RGB", (64, 64)).save(original)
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
    table = pa.Table.from_pylist(rows)
    pyarrow.csv.write_csv(table, folder / "rows.csv")
    pyarrow.parquet.write_table(table, folder / "rows.parquet")
    if "xlsx" in suffixes:
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        sheet.append(list(rows[0]))
        for row in rows:
            sheet.append(list(row.values()))
        book.save(folder / "rows.xlsx")


def seconds(work: Callable[[], Any]) -> tuple[str, Any]:
    start = time.perf_counter()
    result = work()
    return f"{time.perf_counter() - start:.2f}", result


def measure(path: Path) -> None:
    datasets.disable_progress_bars()
    datasets.config.HF_DATASETS_CACHE = path.parent / "ours"
    read, rows = seconds(partial(files.read, path))
    del rows
    datasets.config.HF_DATASETS_CACHE = path.parent / "ours again"
    index, examples = seconds(partial(sources.from_files, [path], sources.Options()))
    order = seconds(lambda: next(iter(data.GroupedSampler(examples, 8, 8, 1, 0, 0, 4))))[0]
    checked = ""
    if path.suffix == ".jsonl":
        checked = seconds(lambda: list(check.bad_images(examples)))[0]
    peak = machine.peak_bytes(torch.device("cpu")) / 1e9
    theirs = ""
    if path.suffix != ".xlsx":
        loaders = {".csv": datasets.Dataset.from_csv, ".parquet": datasets.Dataset.from_parquet}
        load = loaders.get(path.suffix, datasets.Dataset.from_json)
        theirs = seconds(lambda: load(str(path), cache_dir=str(path.parent / "theirs")))[0]
    print_row(f"{len(examples):,}", path.suffix, read, theirs, index, order, checked, f"{peak:.2f}")


def in_new_process(work: Callable[..., None], *arguments: Any) -> None:
    """So that each has its own peak memory."""
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    args = parser.parse_args()
    timings = ["read", "`datasets`", "read and index", "epoch order", "image check"]
    print_header("rows", "file", *timings, "peak GB")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write, Path(folder), count, args.formats)
            for suffix in args.formats:
                in_new_process(measure, Path(folder, f"rows.{suffix}"))


if __name__ == "__main__":
    main()
