"""Decode many files at once."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from vlm_ddp.util import console


def map_with_bar[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    total: int,
    chunk_size: int,
    desc: str,
    unit: str,
) -> Iterator[tuple[Item, Result]]:
    """Yield `(item, function(item))` in order. Only `function` runs on other threads.

    Items are taken one chunk at a time, which bounds the memory. A chunk is finished before any of
    it is yielded, or the caller's torch threads would compete with these for the cores.
    """
    workers = min(os.cpu_count() or 1, 16)
    bar = console.progress(total=total, desc=desc, unit=unit)
    with ThreadPoolExecutor(workers) as pool, bar:
        for chunk in batched(items, chunk_size):
            results = list(pool.map(function, chunk))
            yield from zip(chunk, results, strict=True)
            bar.update(len(chunk))
