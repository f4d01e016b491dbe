"""Open any page of a TIFF file without reading the pages before it.

A TIFF is a linked list: its header holds the offset of the first page, and each page that of the
next. Pillow walks the list on every open, so opening all n pages would take n * n steps. We walk it
once for each file, and then show Pillow a header that points at the page we want.
"""

import io
import struct
from collections.abc import Hashable
from functools import lru_cache
from typing import BinaryIO, NamedTuple, cast

from PIL import Image, TiffImagePlugin

BIG_TIFF = 43  # the version number of the variant with 64-bit offsets


class Pages(NamedTuple):
    offsets: tuple[int, ...]  # where each page starts
    profile: bytes | None  # the colour profile that Pillow's `seek` leaves to a page without one


def has_several_pages(image: Image.Image) -> bool:
    return isinstance(image, TiffImagePlugin.TiffImageFile) and image.is_animated


@lru_cache(2**14)
def list_pages(path: str, version: Hashable) -> Pages:
    """`version` changes with the file, and is only the cache's key."""
    offsets = []
    with TiffImagePlugin.TiffImageFile(path) as image:
        count = image.n_frames
        profile = shared(image.info.get("icc_profile"))
        for index in range(count):
            image.seek(index)
            offsets.append(image.tag_v2.offset)
    return Pages(tuple(offsets), profile)


@lru_cache(16)
def shared(profile: bytes | None) -> bytes | None:
    """One copy of equal profiles. A scanner writes the same large one into every file."""
    return profile


def open_page(file: BinaryIO, pages: Pages, index: int) -> Image.Image:
    view = StartingAt(file, pages.offsets[index])
    image = Image.open(cast(BinaryIO, view), formats=["TIFF"])
    if pages.profile:
        image.info.setdefault("icc_profile", pages.profile)
    return image


class StartingAt(io.RawIOBase):
    """A view of an open TIFF file in which the page at `offset` is the first."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self.file = file
        file.seek(0)
        start = file.read(8)
        byte_order = "<" if start.startswith(b"II") else ">"
        if BIG_TIFF in start[2:4]:
            self.header = start + struct.pack(f"{byte_order}Q", offset)
        else:
            self.header = start[:4] + struct.pack(f"{byte_order}I", offset)

    def read(self, size: int = -1) -> bytes:
        position = self.file.tell()
        data = self.file.read(size)
        from_header = self.header[position : position + len(data)]
        return from_header + data[len(from_header) :]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()

    def fileno(self) -> int:
        """For libtiff, which decodes compressed pages. Pillow gives it the page's offset."""
        return self.file.fileno()
