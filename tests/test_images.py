"""Pictures look as they do in a viewer."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support import noise

from vlm_ddp import documents
from vlm_ddp.errors import BadRow
from vlm_ddp.images import Picture


def saved(image, kind, page=None, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return Picture("x", buffer.getvalue(), page)


def colours(picture):
    return np.asarray(picture.open())[0].tolist()


def png(width, height, bits, colour_type, row, transparent=None):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    key = chunk(b"tRNS", transparent) if transparent else b""
    return Picture(
        "x.png", b"\x89PNG\r\n\x1a\n" + header + key + chunk(b"IDAT", zlib.compress(b"\0" + row)) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    list(
        enumerate(
            [
                "",
                "FLIP_LEFT_RIGHT",
                "ROTATE_180",
                "FLIP_TOP_BOTTOM",
                "TRANSPOSE",
                "ROTATE_90",
                "TRANSVERSE",
                "ROTATE_270",
            ],
            1,
        )
    ),
)
def test_a_photo_comes_upright(kind, orientation, stored):
    upright = noise(0, (3, 2)).resize((96, 64), Image.Resampling.BILINEAR)
    (exif := Image.Exif())[0x0112] = orientation
    image = saved(upright.transpose(Image.Transpose[stored]) if stored else upright, kind, exif=exif).open()
    assert np.abs(np.asarray(image, int) - np.asarray(upright)).mean() < 4


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_16_bit_grey_is_scaled_and_not_clipped(kind):
    assert colours(saved(Image.fromarray(np.array([[0, 32896, 65535]], np.uint16)), kind)) == [
        [0] * 3,
        [128] * 3,
        [255] * 3,
    ]


def test_transparency_of_every_kind_lies_on_white():
    white, black = [255] * 3, [0] * 3
    assert colours(
        saved(Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)), "WEBP", lossless=True)
    ) == [white, black]
    assert colours(png(2, 1, 8, 4, bytes([0, 0, 0, 128]))) == [white, [127] * 3]
    assert colours(png(2, 1, 4, 0, b"\x30", b"\0\3")) == [white, black]
    assert colours(png(2, 1, 16, 0, b"\x12\x34\0\0", b"\x12\x34")) == [white, black]
    assert colours(png(2, 1, 16, 2, b"\x12\x34" * 3 + bytes(6), b"\x12\x34" * 3)) == [white, black]
    assert colours(saved(Image.new("P", (1, 1)), "GIF", transparency=0)) == [white]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(kind):
    assert colours(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), kind))[0] == pytest.approx([255, 0, 0], abs=3)


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_document_of_several_pages_needs_its_page_named(tmp_path, kind):
    first, second = Image.new("RGB", (40, 60), "red"), Image.new("RGB", (40, 60), "blue")
    pages = {page: saved(first, kind, page, save_all=True, append_images=[second]) for page in (None, 1, 2, 3)}
    assert colours(pages[2])[5] == pytest.approx([0, 0, 255], abs=3) and pages[1].digest() != pages[2].digest()
    assert colours(saved(first, kind))[5] == pytest.approx([255, 0, 0], abs=3)
    with pytest.raises(BadRow, match="has 2 pages"):
        pages[None].open()
    with pytest.raises(BadRow, match="the last page is 2"):
        pages[3].open()
    (tmp_path / f"a.{kind}").write_bytes(pages[1].data)
    asked = documents.ask(tmp_path, {"question": "Who?"})
    assert [asked.example(n).images[0].page for n in range(len(asked))] == [1, 2]


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_before_decoding(side):
    with pytest.raises(BadRow, match="limit of 150,000,000 pixels"):
        png(side, side, 8, 0, b"").open()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "PDF"])
def test_the_quick_check_finds_a_file_that_is_cut_off(kind):
    content = saved(noise(0, (200, 200)), kind).data
    with pytest.raises(BadRow):
        Picture("x", content[: len(content) // 2]).decode(rough=True)
