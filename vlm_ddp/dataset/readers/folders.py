"""Find the data of each split in a folder: data files, a saved dataset, or texts beside images."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from vlm_ddp.dataset.readers import files
from vlm_ddp.dataset.readers.notes import left_out, listed
from vlm_ddp.dataset.readers.sheets import MEDIA
from vlm_ddp.util.errors import UserError

SPLIT_NAMES = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing",
}
SAVED = ("dataset_dict.json", "dataset_info.json", "state.json")  # `save_to_disk` writes these


class Chosen(list[Path]):
    """A split's files, or its folder, with notes on what else the dataset's folder holds."""

    def __init__(self, paths: Iterable[Path], notes: list[str]) -> None:
        super().__init__(paths)
        self.notes = notes


def splits(folder: Path, lone_file_wins: bool) -> dict[str, list[Path]]:
    found = find(folder, lone_file_wins)
    used = set()
    for paths in found.values():
        if len({file.suffix.lower() for file in paths}) > 1:
            both = f"{paths[0].name}, {paths[-1].name}"
            raise UserError(f"{folder} holds one split in several formats ({both}); pass one file")
        used.update(paths)
    children = subfolders(folder)
    tables = tables_in(folder)
    for child in children:
        tables += tables_in(child)
    unused = [file for file in tables if file not in used and file.name not in SAVED]
    unused += [child for child in children if child not in used and is_saved(child)]
    names = [path.relative_to(folder) for path in unused]
    notes = left_out(folder, "data file", "that no split uses", names)
    in_order = [split for split in (*SPLIT_NAMES, "all") if split in found]
    return {split: Chosen(found[split], notes) for split in in_order}


def find(folder: Path, lone_file_wins: bool) -> dict[str, list[Path]]:
    """The first layout that fits."""
    loose = [*tables_in(folder), *tables_in(folder / "data")]
    beside_images = [file for file in folder.glob("*/metadata.*") if is_table(file.name)]
    tables = sorted({*loose, *beside_images})

    found: dict[str, list[Path]] = {}
    for file in tables:
        split = split_of(file.parent.name if file.stem == "metadata" else file.stem)
        if split:
            found.setdefault(split, []).append(file)
    if found:
        return found
    metadata = [file for file in tables if file.stem.lower() == "metadata"]
    if metadata:
        return {"all": metadata}
    if lone_file_wins and len(tables) == 1:  # even if there are split folders too
        return {"all": tables}
    if is_saved(folder):
        return {"all": [folder]}

    tables = [file for file in tables if file.name not in SAVED]
    found = split_folders(folder, alone=not tables)
    if "train" in found or (found and not tables):
        return found
    if len(tables) == 1:
        return {"all": tables}
    saved = [child for child in subfolders(folder) if is_saved(child)]
    if len(saved) == 1 and not tables:
        return {"all": saved}
    if has_captions(folder):
        return {"all": [folder]}
    has = listed([path.name for path in tables + saved]) or "no data file"
    wanted = "train, validation, test or metadata file"
    raise UserError(f"{folder} has no {wanted} (it has {has}); pass one file")


def split_of(name: str) -> str | None:
    """The split that a name such as `val` or `train-00001-of-00004` stands for."""
    for split, names in SPLIT_NAMES.items():
        if re.fullmatch(rf"({names})([-_]\d+(-of-\d+.*)?)?", name, re.IGNORECASE):
            return split
    return None


def split_folders(folder: Path, alone: bool) -> dict[str, list[Path]]:
    """Unless they are `alone`, such folders may just hold the images of a data file above them."""
    found: dict[str, list[Path]] = {}
    for child in subfolders(folder):
        split = split_of(child.name)
        if not split:
            continue
        tables = tables_in(child)
        if is_saved(child):
            paths = [child]
        elif len(tables) == 1 or {file.suffix for file in tables} == {".parquet"}:
            paths = tables
        elif alone and has_captions(child):
            paths = [child]
        elif alone and tables:
            names = listed([file.name for file in tables])
            raise UserError(f"{child} has several data files ({names}); pass one file")
        else:
            continue
        if split in found:
            raise UserError(f"{folder} has two folders for the split {split}; rename {child.name}")
        found[split] = paths
    return found


def is_table(name: str) -> bool:
    return name.lower().endswith(files.SUFFIXES) and name[0] not in ".~"  # ~ marks Excel's lock


def tables_in(folder: Path) -> list[Path]:
    _, _, names = next(os.walk(folder), ("", [], []))
    return [folder / name for name in sorted(names) if is_table(name)]


def subfolders(folder: Path) -> list[Path]:
    """Those of `data/` too."""
    found = []
    for parent in (folder, folder / "data"):
        _, names, _ = next(os.walk(parent), ("", [], []))
        found += [parent / name for name in sorted(names) if not name.startswith(".")]
    return found


def is_saved(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in ("state.json", "dataset_info.json"))


def walk(folder: Path) -> Iterator[Path]:
    """The files in and below a folder that aren't hidden, relative to it."""

    def refuse(error: OSError) -> None:
        raise UserError(f"can't list {error.filename}: {error.strerror}")

    seen = {os.path.realpath(folder)}
    for parent, children, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = sorted(name for name in children if not name.startswith("."))
        children.clear()
        for name in visible:
            real = os.path.realpath(os.path.join(parent, name))
            if real not in seen:  # links may lead in a circle
                seen.add(real)
                children.append(name)
        relative = Path(parent).relative_to(folder)
        yield from (relative / name for name in names if not name.startswith("."))


def pair_captions(folder: Path) -> tuple[dict[Path, Path | None], list[Path]]:
    """The text file of each image or clip, and all text files. a.jpg has a.txt or a.jpg.txt."""
    found = sorted(walk(folder))
    texts = {file.with_suffix(""): file for file in found if file.suffix.lower() == ".txt"}
    media = [file for file in found if file.suffix.lower() in MEDIA]
    pairs = {file: texts.get(file) or texts.get(file.with_suffix("")) for file in media}
    return pairs, list(texts.values())


def has_captions(folder: Path) -> bool:
    pairs, _ = pair_captions(folder)
    return any(pairs.values())


def read_captions(folder: Path) -> files.Rows:
    pairs, texts = pair_captions(folder)
    rows = []
    uncaptioned = []
    for image, text in pairs.items():
        caption = read_text(folder / text).strip() if text else ""
        if caption:
            rows.append({"image": str(image), "caption": caption})
        else:
            uncaptioned.append(image)
    notes = [f"{folder}: each image's caption is the .txt file of the same name."]
    notes += left_out(folder, "image", "without a text", uncaptioned)
    notes += left_out(folder, "text", "without an image", sorted(set(texts) - set(pairs.values())))
    return files.from_objects(rows, notes)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise files.not_utf8(path, error) from None
    except OSError as error:
        raise UserError(f"can't read {path}: {error.strerror}") from None
