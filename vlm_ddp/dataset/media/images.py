"""Pictures: where their bytes are, and how they become the upright RGB image that viewers show."""

import hashlib
import io
import math
import os
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pillow_heif
import xxhash
from PIL import ExifTags, Image, ImageCms, ImageOps

from vlm_ddp.dataset.media import pdf
from vlm_ddp.util.errors import BadRow, first_line

MAX_PIXELS = 150_000_000  # an A0 sheet at 300 dpi has 139 million
LARGE_PIXELS = 25_000_000  # up to here, an image has exactly the pixels that plain Pillow gives
STRIP_PIXELS = 2_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".heic", ".heif", ".hif", ".avif", ".webp"),
    *(".pdf", ".png", ".tif", ".tiff", ".bmp", ".gif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm"),
}
PHOTOS = ("MPO", "HEIF")  # their further frames are depth maps or a burst, not pages
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)

pillow_heif.register_heif_opener()


@dataclass(frozen=True, slots=True)
class Picture:
    """An image that has not been decoded: a file, or bytes held in a table. Pages count from 1."""

    path: str = ""
    data: bytes | None = field(default=None, repr=False)
    page: int | None = None

    def __str__(self) -> str:
        name = self.path or "the embedded image"
        return f"{name} page {self.page}" if self.page else name

    def stream(self) -> BinaryIO:
        try:
            return io.BytesIO(self.data) if self.data is not None else open(self.path, "rb")
        except (OSError, ValueError) as error:
            raise BadRow(f"can't read {self.path}: {getattr(error, 'strerror', error)}") from None

    def read(self) -> bytes:
        with self.stream() as stream, self.faults_named():
            return stream.read()

    def identity(self) -> str:
        """Tells pictures apart without reading a file."""
        return self.digest() if self.data else f"{self.path}\0{self.page or 1}"

    def document(self) -> str:
        """Names the file's content, whatever the page. A file is read once for all its pages."""
        version = self.version()
        return self.hash_bytes() if version is None else remembered_hash(self.path, version)

    def digest(self) -> str:
        """Names the page's content, whatever the file is called."""
        if self.page in (None, 1):
            return self.document()
        if self.data is not None:  # this is its `identity` too, which a stored run depends on
            return xxhash.xxh3_128_hexdigest(self.data, seed=(self.page or 1) - 1)
        return xxhash.xxh3_128_hexdigest(f"{self.document()} page {self.page}".encode())

    def hash_bytes(self) -> str:
        with self.stream() as stream, self.faults_named():
            hasher = hashlib.file_digest(stream, xxhash.xxh3_128)  # type: ignore[call-overload]
        return hasher.hexdigest()

    def version(self) -> Hashable:
        """Changes whenever the file does. None if nothing may be remembered about it."""
        if self.data is not None:
            return None
        try:
            stat = os.stat(self.path)
        except (OSError, ValueError):
            return None  # `stream` names the fault
        # Two writes within one tick of the file system's clock get the same time.
        tick = 0.05 if stat.st_ctime_ns % 10**9 else 2
        if abs(time.time() - stat.st_ctime) < tick:
            return None
        return self.path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def open(self, side: int | None = None) -> Image.Image:
        """With `side`, a very large image comes reduced, with both sides still at least that."""
        return self.decode(side=side)

    def check(self) -> None:
        """A rough decoding still reads all the data, so it finds the same faults in less time."""
        self.decode(rough=True)

    def decode(self, rough: bool = False, side: int | None = None) -> Image.Image:
        with self.stream() as stream, self.faults_named():
            if is_pdf(stream):
                with pdf.opened(self.data or Path(self.path), self.version()) as document:
                    return pdf.render(document, page_index(self.page, len(document)), rough)
            image = self.open_page(stream)
            if rough:
                return load(image, side=1)
            if side and image.width * image.height > LARGE_PIXELS:
                return reduced(load(image, side), side)
            return as_seen(load(image))

    def open_page(self, stream: BinaryIO) -> Image.Image:
        """Reads the header, but no pixels yet."""
        header = stream.read(25)
        image = open_image(stream)
        index = page_index(self.page, frames(image))
        if image.format not in PHOTOS:  # they open at their main picture
            image.seek(index)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format == "PNG" and image.mode == "RGB" and "transparency" in image.info:
            scale_transparent_colour(image, bits=header[24])
        return image

    def pages(self) -> int:
        try:
            with self.stream() as stream, self.faults_named():
                if is_pdf(stream):
                    with pdf.opened(self.data or Path(self.path), self.version()) as document:
                        return len(document)
                return frames(open_image(stream))
        except BadRow:
            return 1  # `check` names the fault

    @contextmanager
    def faults_named(self) -> Iterator[None]:
        try:
            yield
        except Image.UnidentifiedImageError:
            raise BadRow(f"{self} is not a PDF or an image ({', '.join(FORMATS)})") from None
        except Image.DecompressionBombError:
            limit = f"{MAX_PIXELS:,} pixels"
            raise BadRow(f"{self} is over the limit of {limit}; scale it down") from None
        except BadRow as error:
            raise BadRow(f"{self} {error}") from None
        except DAMAGE as error:
            raise BadRow(f"{self} is damaged: {first_line(error)}") from None


@lru_cache(2**14)
def remembered_hash(path: str, version: Hashable) -> str:
    return Picture(path).hash_bytes()


def is_pdf(stream: BinaryIO) -> bool:
    start = stream.read(4)
    stream.seek(0)
    return start == b"%PDF"


def frames(image: Image.Image) -> int:
    return 1 if image.format in PHOTOS else getattr(image, "n_frames", 1)


def page_index(page: int | None, pages: int) -> int:
    if page is None and pages > 1:
        raise BadRow(f"has {pages} pages; say which in a 'page' column, counting from 1, or 'all'")
    if page and page > pages:
        raise BadRow(f"doesn't exist: the last page is {pages}")
    return (page or 1) - 1


def open_image(stream: BinaryIO) -> Image.Image:
    return Image.open(stream, formats=FORMATS)


def scale_transparent_colour(image: Image.Image, bits: int) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that is marked as transparent."""
    colour = image.info["transparency"]
    image.info["transparency"] = tuple(value >> (bits - 8) for value in colour)


def load(image: Image.Image, side: int | None = None) -> Image.Image:
    """A JPEG can be decoded at a half, a quarter or an eighth of its size, if `side` allows it."""
    if side:
        image.draft(None, (side, side))
    image.load()
    return image


def as_seen(image: Image.Image) -> Image.Image:
    """Upright, 8 bits deep, in sRGB and laid on white."""
    ImageOps.exif_transpose(image, in_place=True)
    return to_rgb(image, white_level(image))


def reduced(image: Image.Image, side: int) -> Image.Image:
    """`as_seen`, and smaller by a whole factor. It goes by strips, since each conversion copies."""
    factor = max(min(image.size) // side, 1)
    white = white_level(image)
    small = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    rows = factor * math.ceil(STRIP_PIXELS / image.width / factor)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        small.paste(to_rgb(strip, white).reduce(factor), (0, top // factor))
    small.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    ImageOps.exif_transpose(small, in_place=True)
    return small


def white_level(image: Image.Image) -> int | None:
    """The value of white in an image that is more than 8 bits deep."""
    if image.mode.startswith("I;16"):
        return 65535
    if image.mode not in ("I", "F"):
        return None
    brightest = np.max(image.getextrema())
    for white in (1, 255, 65535):
        if brightest <= white:
            return white
    return 2**31


def to_rgb(image: Image.Image, white: int | None) -> Image.Image:
    profile = image.info.get("icc_profile")
    if white:
        image = to_8_bits(image, white)
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError):
            pass  # viewers, too, show the plain values when a profile is broken
    return image.convert("RGB")


def to_8_bits(image: Image.Image, white: int) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.asarray(image)
    grey = (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def squared(image: Image.Image, fit: str | None, colour: tuple[int, ...]) -> Image.Image:
    """Apply `--image-fit`, so that a processor that wants a square need not crop or stretch."""
    side = max(image.size)
    if fit == "pad":
        return ImageOps.pad(image, (side, side), color=colour)
    if fit == "stretch":
        return image.resize((side, side), Image.Resampling.BICUBIC)
    return image
