"""Splits and subsets: drawn at random by image, the same whatever `--seed` is."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from vlm_ddp.errors import BadRow, UserError
from vlm_ddp.formats import plain, text
from vlm_ddp.index import Examples
from vlm_ddp.sources import Options

NAMES = ("train", "validation", "test")


def draw(units: np.ndarray, salt: str) -> np.ndarray:
    """A fixed number in [0, 1) for each unit. More rows or more configs don't change it."""
    return np.random.default_rng(zlib.crc32(salt.encode())).random(int(units.max(initial=0)) + 1)[units]


def drawn_order(examples: Examples) -> np.ndarray:
    return np.argsort(draw(examples.groups, "subset"), kind="stable")


def subset(examples: Examples, limit: int | None) -> Examples:
    """At most `limit` examples, drawn image after image, in the order of their files."""
    return examples.select(np.sort(drawn_order(examples)[:limit]))


def make(whole: Examples, options: Options, default_ratios: Sequence[float]) -> dict[str, Examples]:
    """Split data that came without a validation set."""
    units = whole.groups
    if options.split_by:
        units = column_units(whole, options.split_by)
    split = keep_apart(whole, by_ratio(units, options.split_ratios or default_ratios), units)
    if len(whole) and split.all() and not any(source.faults for source in whole.sources):
        raise UserError(
            f"{whole.sources[0].name} has too few different {options.split_by or 'image'}s to hold some out; "
            "pass --val-dataset or --no-validation"
        )
    return {name: whole.select(split == number) for number, name in enumerate(NAMES)}


def by_ratio(units: np.ndarray, ratios: Sequence[float]) -> np.ndarray:
    """The split (0, 1 or 2) of each example. Each split with a share gets at least one unit."""
    _, units = np.unique(units, return_inverse=True)
    count = int(units.max(initial=-1)) + 1
    held = [max(1, round(count * ratio / sum(ratios))) if ratio else 0 for ratio in ratios[1:]]
    rank = np.argsort(np.argsort(draw(np.arange(count), "split")))[units]
    return np.select([rank < held[0], rank < sum(held)], [1, 2], 0).astype(np.uint8)


def by_chance(units: np.ndarray, ratios: Sequence[float], salt: str) -> np.ndarray:
    """Like `by_ratio`, with counts that are only near the ratios, but a row's split holds under any row limit."""
    chance = draw(units, salt) * sum(ratios)
    chance[units == 0] = 0  # so that even a few rows have something to validate on
    return np.select([chance < ratios[1], chance < sum(ratios[1:])], [1, 2], 0).astype(np.uint8)


def column_units(examples: Examples, column: str) -> np.ndarray:
    """Number the values of a column, such as the vendor, whatever their case and spacing."""
    values: dict[str, int] = {}
    units = np.zeros(len(examples), np.int64)
    for number, row in enumerate(examples.index["row"].tolist()):
        source = examples.source(number)
        cells = {plain(name): value for name, value in source.rows[row].items()}
        if plain(column) not in cells:
            raise UserError(f"{source.where(row)}: there is no column {column!r} to split by")
        units[number] = values.setdefault(" ".join(text(cells[plain(column)]).casefold().split()), len(values))
    return units


def keep_apart(examples: Examples, split: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Move to a held-out split each unit that has an image, or a copy of one, in it."""
    split = split.copy()
    for held in (2, 1):
        while True:
            rest = np.flatnonzero(split < held)
            leaks = rest[twins(examples.select(rest), examples.select(split == held))]
            if not len(leaks):
                break
            split[np.isin(units, units[leaks]) & (split < held)] = held
    return split


def twins(examples: Examples, others: Examples) -> np.ndarray:
    """Which examples have an image whose bytes also occur in `others`. Only files of equal size are read."""
    mine, theirs = image_sizes(examples), image_sizes(others)
    known = {digest for _, digest in digests(others, theirs[np.isin(theirs[:, 1], mine[:, 1]), 0])}
    found = [n for n, digest in digests(examples, mine[np.isin(mine[:, 1], theirs[:, 1]), 0]) if digest in known]
    return np.isin(examples.groups, examples.groups[found])


def digests(examples: Examples, numbers: np.ndarray) -> Iterator[tuple[int, str]]:
    for number in np.unique(numbers).tolist():
        with suppress(BadRow):  # named by the check, or when training reaches it
            for picture in examples.example(number).images:
                yield number, picture.digest()


def image_sizes(examples: Examples) -> np.ndarray:
    """(example, bytes) for each image of each group's first example."""
    firsts, found = examples.firsts(), [np.zeros((0, 2), np.int64)]
    for number, source in enumerate(examples.sources):
        own = firsts[examples.index["source"][firsts] == number]
        example_of_row = np.full(len(source.rows), -1)
        example_of_row[examples.index["row"][own]] = own
        pairs = np.stack([example_of_row[source.sizes[:, 0]], source.sizes[:, 1]], axis=1)
        found.append(pairs[pairs.min(axis=1) >= 0])
    return np.concatenate(found)
