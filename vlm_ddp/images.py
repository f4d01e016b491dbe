"""Pictures: where their bytes are, and how they become the upright RGB image that a viewer shows."""

import io
import threading
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image, ImageCms, ImageOps

from vlm_ddp.errors import BadRow, first_line

MAX_PIXELS = 150_000_000  # an A0 sheet at 300 dpi has 139 million
PDF_DPI, PDF_LONGEST_EDGE = 200, 4096
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
SUFFIXES = {".pdf", ".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif", ".jp2", ".ppm", ".pgm"}
PDFIUM = threading.Lock()  # PDFium is not thread-safe, and the data check runs on threads


@dataclass(frozen=True, slots=True)
class Picture:
    """An image that has not been decoded: a file, or bytes held in a table. Pages count from 1."""

    path: str = ""
    data: bytes | None = field(default=None, repr=False)
    page: int | None = None

    def __str__(self) -> str:
        return (self.path or "the embedded image") + (f" page {self.page}" if self.page else "")

    def read(self) -> bytes:
        try:
            return self.data if self.data is not None else Path(self.path).read_bytes()
        except (OSError, ValueError) as error:
            raise BadRow(f"can't read {self.path}: {getattr(error, 'strerror', error)}") from None

    def identity(self) -> str:
        """Tells pictures apart without reading a file."""
        return self.digest() if self.data else f"{self.path}\0{self.page or 1}"

    def digest(self) -> str:
        """Names the content, whatever the file is called."""
        return xxhash.xxh3_128_hexdigest(self.read(), seed=(self.page or 1) - 1)

    def open(self) -> Image.Image:
        return as_seen(self.decode())

    def check(self) -> None:
        """A rough decoding still reads all the data, so it finds the same faults in less time."""
        self.decode(rough=True)

    def decode(self, rough: bool = False) -> Image.Image:
        data = self.read()
        try:
            return render_pdf(data, self.page, rough) if data.startswith(b"%PDF") else decode(data, self.page, rough)
        except Image.UnidentifiedImageError:
            raise BadRow(f"{self} is not a PDF or an image ({', '.join(FORMATS)})") from None
        except Image.DecompressionBombError:
            raise BadRow(f"{self} is over the limit of {MAX_PIXELS:,} pixels; scale it down") from None
        except BadRow as error:
            raise BadRow(f"{self} {error}") from None
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
            raise BadRow(f"{self} is damaged: {first_line(error)}") from None

    def pages(self) -> int:
        data = self.read()
        try:
            if data.startswith(b"%PDF"):
                import pypdfium2

                with PDFIUM, pypdfium2.PdfDocument(data) as document:
                    return len(document)
            return frames(Image.open(io.BytesIO(data), formats=FORMATS))
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError):
            return 1  # `decode` names the fault


def frames(image: Image.Image) -> int:
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # MPO: a phone's JPEG with a depth map


def page_index(page: int | None, pages: int) -> int:
    if page is None and pages > 1:
        raise BadRow(f"has {pages} pages; say which in a 'page' column, counting from 1")
    if page and page > pages:
        raise BadRow(f"doesn't exist: the last page is {pages}")
    return (page or 1) - 1


def render_pdf(data: bytes, page: int | None, rough: bool) -> Image.Image:
    import pypdfium2

    with PDFIUM, pypdfium2.PdfDocument(data) as document:
        document.init_forms()  # or the values typed into a form stay invisible
        sheet = document[page_index(page, len(document))]
        scale = min(PDF_DPI / 72, (64 if rough else PDF_LONGEST_EDGE) / max(sheet.get_size()))
        return sheet.render(scale=scale).to_pil().convert("RGB")


def decode(data: bytes, page: int | None, rough: bool) -> Image.Image:
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit follows
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    image.seek(page_index(page, frames(image)))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if rough:
        image.draft(None, (1, 1))
    if image.format == "PNG" and image.mode in ("L", "RGB") and "transparency" in image.info:
        # Pillow scales the pixels to 8 bits, but not the colour that is marked as transparent.
        bits, colour = data[24], image.info["transparency"]
        image.info["transparency"] = (
            colour * 255 // (2**bits - 1) if image.mode == "L" else tuple(value >> (bits - 8) for value in colour)
        )
    image.load()
    return image


def as_seen(image: Image.Image) -> Image.Image:
    """Upright, 8 bits deep, in sRGB and laid on white."""
    ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                image = (
                    ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
        except (OSError, ImageCms.PyCMSError):
            pass  # viewers, too, show the plain values when a profile is broken
    return image.convert("RGB")


def to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.asarray(image)
    white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255, 65535) if values.max() <= w), 2**31)
    grey = (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def squared(image: Image.Image, fit: str | None, colour: tuple[int, ...]) -> Image.Image:
    """`--image-fit`. A processor that crops or stretches to a square then has nothing left to do."""
    side = max(image.size)
    if fit == "pad":
        return ImageOps.pad(image, (side, side), color=colour)
    return image.resize((side, side), Image.Resampling.BICUBIC) if fit == "stretch" else image
