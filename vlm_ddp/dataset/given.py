"""The documents that a caller of the Python API passes: files, folders, bytes and PIL images."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_ddp.dataset import documents
from vlm_ddp.dataset.example import Media
from vlm_ddp.dataset.media import images
from vlm_ddp.dataset.rows import cells
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError, first_line

type Input = str | os.PathLike[str] | bytes | Image.Image  # a file or a folder, or a file's content


@dataclass
class Document:
    media: tuple[Media, ...]
    source: str | None = None
    page: int | None = None
    error: str | None = None  # why it can't be read


def is_folder(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and os.path.isdir(item)


def is_list(inputs: Any) -> bool:
    return isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | os.PathLike)


def find(inputs: Any, by_page: bool | None, knows_single_pages: bool) -> Iterator[Document]:
    """In order. One that can't be read comes with its `error`, so that it spoils no other."""
    for item in inputs if is_list(inputs) else [inputs]:
        try:
            found = list(as_pages(item))
        except UserError as error:
            source = os.fspath(item) if isinstance(item, str | os.PathLike) else None
            yield Document((), source, error=str(error))
            continue
        for pages in found:
            source = pages[0].path or None
            is_unlike_training = knows_single_pages and len(pages) > 1 and by_page is None
            if by_page or (is_unlike_training and is_folder(item)):
                yield from (Document((page,), source, n) for n, page in enumerate(pages, 1))
            elif is_unlike_training:  # its caller expects one result, and can't be given several
                yield Document((), source, error=how_to_read(source, len(pages)))
            else:
                yield Document(pages, source)


def how_to_read(source: str | None, pages: int) -> str:
    return (
        f"{source or 'a document'} has {pages} pages, and this model has trained on single ones. "
        "Pass by_page=True for a result for each page, or by_page=False to show it all at once"
    )


def as_pages(item: Any) -> Iterator[tuple[Media, ...]]:
    """Of each document. A list within the list is one document, in several files or images."""
    if isinstance(item, list | tuple) and item:
        yield cells.all_pages(file for part in item for file in as_files(part))
    else:
        for file in as_files(item):
            yield cells.all_pages([file])


def as_files(item: Any) -> list[Media]:
    """A folder has many."""
    if isinstance(item, Image.Image):
        item = as_bytes(item)
    if isinstance(item, bytes):
        return [images.Picture(data=item)]
    if not isinstance(item, str | os.PathLike):
        raise UserError(f"a document is a path, bytes or a PIL image, not {type(item).__name__}")
    folder, names, notes = documents.find(Path(item))
    for note in notes:
        log.warning(note)
    return [cells.picture_or_clip(images.Picture(str(folder / name))) for name in names]


def as_bytes(image: Image.Image) -> bytes:
    content = io.BytesIO()
    try:
        if images.frames(image) > 1:  # it may stand for its file, or for the page that it is at
            raise UserError(
                f"a PIL image has {images.frames(image)} pages. Pass its file to read them all, or "
                "image.copy() for the one that it is at"
            )
        images.as_seen(image.copy()).save(content, "PPM")
    except (OSError, ValueError, SyntaxError) as error:  # PIL reads a file only now
        raise UserError(f"a PIL image can't be read: {first_line(error)}") from None
    return content.getvalue()
