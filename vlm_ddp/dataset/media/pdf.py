"""Draw the pages of a PDF. A file stays open between its pages, so a page costs the same in any."""

import atexit
import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pypdfium2
from PIL import Image

from vlm_ddp.util.errors import BadRow

DPI = 200
LONGEST_EDGE = 4096
KEPT_OPEN = 4
LOCKED = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
PDFIUM = threading.Lock()  # PDFium is not thread-safe, and the data check runs on threads
recent: dict[Hashable, pypdfium2.PdfDocument] = {}  # the last one used comes last


@atexit.register
def close_all() -> None:
    """Or pypdfium2 prints a line for each document that it has to close itself."""
    with PDFIUM:
        while recent:
            _, document = recent.popitem()
            document.close()


def load(source: Path | bytes) -> pypdfium2.PdfDocument:
    try:
        document = pypdfium2.PdfDocument(source)
    except pypdfium2.PdfiumError as error:
        if getattr(error, "err_code", None) in LOCKED:
            raise BadRow("is locked with a password; save a copy without one") from None
        raise
    document.init_forms()  # or the values typed into a form stay invisible
    return document


@contextmanager
def opened(source: Path | bytes, version: Hashable) -> Iterator[pypdfium2.PdfDocument]:
    """`version` changes when the file does. Without one, the document is not kept open."""
    with PDFIUM:
        if version is None:
            with load(source) as document:
                yield document
            return
        key = (os.getpid(), version)  # a forked worker must not move its parent's file position
        document = recent.pop(key) if key in recent else load(source)
        recent[key] = document
        if len(recent) > KEPT_OPEN:
            oldest = next(iter(recent))
            recent.pop(oldest).close()
        yield document


def render(document: pypdfium2.PdfDocument, index: int, rough: bool) -> Image.Image:
    with closing(document[index]) as page:
        longest_edge = 64 if rough else LONGEST_EDGE
        scale = min(DPI / 72, longest_edge / max(page.get_size()))
        return page.render(scale=scale).to_pil().convert("RGB")
