"""Splits and subsets: drawn by document, and the same whatever `--seed` is."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from vlm_ddp.dataset.index import UNREADABLE, Examples, checksum
from vlm_ddp.dataset.ledger import TEST, TRAIN, UNKNOWN, VALIDATION
from vlm_ddp.dataset.rows.cells import text
from vlm_ddp.dataset.rows.columns import plain
from vlm_ddp.dataset.sources import Options
from vlm_ddp.util.errors import BadRow, UserError

NAMES = ("train", "validation", "test")


def draw(units: np.ndarray, salt: str) -> np.ndarray:
    """A fixed number in [0, 1) for each unit. More rows or more configs don't change it."""
    rng = np.random.default_rng(zlib.crc32(salt.encode()))
    count = int(units.max(initial=0)) + 1
    return rng.random(count)[units]


def drawn_order(examples: Examples) -> np.ndarray:
    return np.argsort(draw(examples.groups, "subset"), kind="stable")


def subset(examples: Examples, limit: int | None) -> Examples:
    """At most `limit` examples, drawn image after image, in the order of their files."""
    return examples.select(np.sort(drawn_order(examples)[:limit]))


def make(whole: Examples, options: Options, default_ratios: Sequence[float]) -> dict[str, Examples]:
    """Split data that came without a validation set."""
    ratios = options.split_ratios or default_ratios
    if not options.migrated:
        split = by_content(whole, ratios, options)
    elif len(options.ledger.stored):
        split = by_ledger(whole, ratios, options)
    else:
        split = by_place(whole, ratios, options)
    has_faults = any(source.faults for source in whole.sources)
    all_were_held_out = TRAIN not in split and UNKNOWN not in options.ledger.held_out(whole)
    if TRAIN not in split and not has_faults and not all_were_held_out:
        unit = options.split_by or "document"
        raise UserError(
            f"{whole.sources[0].name} has too few different {unit}s to hold some out; "
            "pass --val-dataset or --no-validation, or part one PDF with --split-by page"
        )
    parts = {name: whole.select(split == side) for side, name in enumerate(NAMES)}
    for side, part in enumerate(parts.values()):
        options.ledger.record_draw(part, side)
    return parts


def by_content(whole: Examples, ratios: Sequence[float], options: Options) -> np.ndarray:
    """The split of each example, from a hash of its document, so other rows don't move it."""
    checksums = whole.checksums()
    names, unit_of_group = np.unique(unit_names(whole, checksums, options), return_inverse=True)
    chance = np.array([checksum(str(name)) / 2**64 for name in names.tolist()])
    drawn = by_threshold(chance, ratios)

    # What a checkpoint has trained on, or was scored on, stays where it was.
    known = np.full(len(names), UNKNOWN, np.uint8)
    stored = options.ledger.split_of(checksums, ("place", options.unit))
    np.minimum.at(known, unit_of_group[checksums["group"]], stored)
    split = np.where(known == UNKNOWN, drawn, known)

    # Among few documents, chance may leave a split empty. It then gets the nearest free one.
    free = [unit for unit in np.argsort(chance) if known[unit] == UNKNOWN]
    for side, candidates in ((VALIDATION, free), (TEST, free), (TRAIN, free[::-1])):
        if ratios[side] and side not in split:
            counts = np.bincount(split, minlength=3)
            spare = [unit for unit in candidates if counts[split[unit]] > 1 or split[unit] == TRAIN]
            if spare:
                split[spare[0]] = side

    # Under another --split-by, one unit may hold both images that have trained and held-out ones.
    held_out = options.ledger.held_out(whole)
    return np.where(held_out == UNKNOWN, split[unit_of_group[whole.groups]], held_out)


def unit_names(whole: Examples, checksums: np.ndarray, options: Options) -> np.ndarray:
    """The name of each group's unit: the groups that must stay in one split together.

    Groups are in one unit if they share a document, or a value of --split-by.
    """
    unreadable = checksums["image"] == UNREADABLE
    contents = np.where(unreadable, checksums["place"], checksums[options.unit])
    # A unit takes the lowest name in it. The top bit puts contents after a column's values.
    contents |= np.uint64(2**63)
    links = list(zip(checksums["group"].tolist(), contents.tolist(), strict=True))
    if options.split_by:
        values = [checksum(value) >> 1 for value in column_values(whole, options.split_by)]
        links += zip(whole.groups.tolist(), values, strict=True)

    # Union-find: each name points to a lower name of its unit, except the lowest.
    lower: dict[int, int] = {}

    def lowest(name: int) -> int:
        while name in lower:
            lower[name] = lower.get(lower[name], lower[name])
            name = lower[name]
        return name

    name_of_group: dict[int, int] = {}
    for group, name in links:
        first_name = name_of_group.setdefault(group, name)
        low, high = sorted([lowest(name), lowest(first_name)])
        if low != high:
            lower[high] = low
    any_name = next(iter(name_of_group.values()), 0)  # for numbers that no group has
    groups = range(max(name_of_group, default=-1) + 1)
    return np.array([lowest(name_of_group.get(group, any_name)) for group in groups], np.uint64)


def by_threshold(chance: np.ndarray, ratios: Sequence[float]) -> np.ndarray:
    scaled = chance * sum(ratios)
    sides = np.select([scaled < ratios[1], scaled < sum(ratios[1:])], [VALIDATION, TEST], TRAIN)
    return sides.astype(np.uint8)


def by_ledger(whole: Examples, ratios: Sequence[float], options: Options) -> np.ndarray:
    """Each image keeps its stored side, even if other pages of its document are on another."""
    split = by_content(whole, ratios, options)  # for the images that the ledger doesn't know
    checksums = whole.checksums()
    stored = options.ledger.split_of(checksums, ("place", "image"))

    def has_image_in(*sides: int) -> np.ndarray:
        return np.isin(whole.groups, checksums["group"][np.isin(stored, sides)])

    for side in (TRAIN, VALIDATION, TEST):
        split[has_image_in(side)] = side
    split[has_image_in(TRAIN) & has_image_in(VALIDATION, TEST)] = UNKNOWN  # it may be in neither
    return split


def by_place(whole: Examples, ratios: Sequence[float], options: Options) -> np.ndarray:
    """How the runs of checkpoint format 1 drew their split: by an image's place in the file."""
    units = whole.groups
    if options.split_by:
        unit_ids: dict[str, int] = {}
        values = column_values(whole, options.split_by)
        units = np.array([unit_ids.setdefault(value, len(unit_ids)) for value in values], np.int64)
    distinct, unit_of_example = np.unique(units, return_inverse=True)
    count = len(distinct)
    held = [0] * (len(ratios) - 1)  # the number of units for validation, and for test
    for side, ratio in enumerate(ratios[1:]):
        if ratio:
            held[side] = max(1, round(count * ratio / sum(ratios)))
    shuffled = np.argsort(draw(np.arange(count), "split"))
    position_of_unit = np.argsort(shuffled)
    position = position_of_unit[unit_of_example]
    split = np.select([position < held[0], position < sum(held)], [VALIDATION, TEST], TRAIN)
    return keep_apart(whole, split.astype(np.uint8), units)


def by_chance(units: np.ndarray, ratios: Sequence[float], salt: str) -> np.ndarray:
    """For the named Hub datasets: by the row's number, so that it holds under any row limit."""
    chance = draw(units, salt)
    chance[units == 0] = 0  # so that even a few rows have something to validate on
    return by_threshold(chance, ratios)


def column_values(examples: Examples, column: str) -> list[str]:
    """Each example's value of a column, such as the vendor, whatever its case and spacing."""

    @cache  # a row may have hundreds of questions
    def value_in(source_id: int, row: int) -> str:
        source = examples.sources[source_id]
        cells = {plain(name): value for name, value in source.rows[row].items()}
        if plain(column) not in cells:
            raise UserError(f"{source.where(row)}: there is no column {column!r} to split by")
        words = text(cells[plain(column)]).casefold().split()
        return " ".join(words)

    return [value_in(*place) for place in examples.index[["source", "row"]].tolist()]


def keep_apart(examples: Examples, split: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Move to a held-out split each unit that has an image, or a copy of one, in it."""
    split = split.copy()
    for held in (TEST, VALIDATION):
        while True:
            rest = np.flatnonzero(split < held)
            has_twin = twins(examples.select(rest), examples.select(split == held))
            leaks = rest[has_twin]
            if not len(leaks):
                break
            split[np.isin(units, units[leaks]) & (split < held)] = held
    return split


def twins(examples: Examples, others: Examples) -> np.ndarray:
    """For each example, whether the bytes of one of its images also occur in `others`."""
    indices, sizes = image_sizes(examples).T
    other_indices, other_sizes = image_sizes(others).T
    # Only files of equal size can be copies, so only those are read.
    candidates = indices[np.isin(sizes, other_sizes)]
    other_candidates = other_indices[np.isin(other_sizes, sizes)]
    known = {digest for _, digest in digests(others, other_candidates)}
    found = [index for index, digest in digests(examples, candidates) if digest in known]
    return np.isin(examples.groups, examples.groups[found])


def digests(examples: Examples, indices: np.ndarray) -> Iterator[tuple[int, str]]:
    for index in np.unique(indices).tolist():
        with suppress(BadRow):  # reported by the data check, or when training reaches the row
            for picture in examples.example(index).images:
                yield index, picture.digest()


def image_sizes(examples: Examples) -> np.ndarray:
    """[images, 2]: the example's index and the image's bytes, for each group's first example."""
    firsts = examples.firsts()
    found = [np.zeros((0, 2), np.int64)]
    for source_id, source in enumerate(examples.sources):
        indices = firsts[examples.index["source"][firsts] == source_id]
        example_of_row = np.full(len(source.rows), -1)
        example_of_row[examples.index["row"][indices]] = indices
        rows, sizes = source.sizes.T
        pairs = np.stack([example_of_row[rows], sizes], axis=1)
        found.append(pairs[pairs.min(axis=1) >= 0])  # -1 is another row, or a missing file
    return np.concatenate(found)
