"""Pictures look as they do in a viewer."""

import base64
import hashlib
import io
import os
import struct
import time
import zlib

import numpy as np
import pytest
import xxhash
from PIL import Image
from support import noise

from vlm_ddp.dataset import documents
from vlm_ddp.dataset.media import images
from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.dataset.media.video import Clip
from vlm_ddp.util.errors import BadRow

# 64 x 32, red beside blue, noted as turned by a quarter.
HEIC = (
    "eNpdUT1LA0EQnc2ReILGbzQiMYGIIZUBC8tgYmGRwn/gubkjg3fJcjlCtNAEJGBnZW2jnQhWahPt/AXWIsFCBD+qCOo5"
    "ezlFMtzezLx5O7v7BgBmDGdLFHXkQGahkZaxhZoBwG4t3dGga/FiwbT9GARyB3psEc2y1ySXgQAwGbHnriebI4wsMPKH"
    "JGgtIZYML5PVCUp0j0acYpWn4R/IJGWlhh49LNCxwGeyPhS2oPgRBS+Tr9LeLFMkdOCRoq/w+dXpAAwp67RjKsMGmOtK"
    "giIZivyiV4GMRsXUMmM9laNYI3j41D65vFCLCzGCFPmD+AbRQzl2U7nep0PGeNm0S9ysEToIoTpB41gRuv/cjL+S3NSE"
    "H0spYr73RHBd994XY1hgDSWoqKpKrh/tskP3gQgK63coDFioEVCCe01KptHWDb8Q5oUK98Yge69ZBU3OK55kZ5H6y+px"
    "y31ozn6cbn63zifd97f5ncT27l07a0n1Ql2R83lIUaYCY6NSB/nWbu8fTpdnGw=="
)


def saved(image, kind, page=None, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return Picture("x", buffer.getvalue(), page)


def colours(picture):
    return np.asarray(picture.open())[0].tolist()


def png(width, height, bits, colour_type, row, transparent=None):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    key = chunk(b"tRNS", transparent) if transparent else b""
    return Picture(
        "x.png",
        b"\x89PNG\r\n\x1a\n"
        + header
        + key
        + chunk(b"IDAT", zlib.compress(b"\0" + row))
        + chunk(b"IEND", b""),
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
    image = saved(
        upright.transpose(Image.Transpose[stored]) if stored else upright, kind, exif=exif
    ).open()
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
        saved(
            Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)),
            "WEBP",
            lossless=True,
        )
    ) == [white, black]
    assert colours(png(2, 1, 8, 4, bytes([0, 0, 0, 128]))) == [white, [127] * 3]
    assert colours(png(2, 1, 4, 0, b"\x30", b"\0\3")) == [white, black]
    assert colours(png(2, 1, 16, 0, b"\x12\x34\0\0", b"\x12\x34")) == [white, black]
    assert colours(png(2, 1, 16, 2, b"\x12\x34" * 3 + bytes(6), b"\x12\x34" * 3)) == [white, black]
    assert colours(saved(Image.new("P", (1, 1)), "GIF", transparency=0)) == [white]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(kind):
    assert colours(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), kind))[0] == pytest.approx(
        [255, 0, 0], abs=3
    )


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_document_of_several_pages_needs_its_page_named(tmp_path, kind):
    first, second = Image.new("RGB", (40, 60), "red"), Image.new("RGB", (40, 60), "blue")
    pages = {
        page: saved(first, kind, page, save_all=True, append_images=[second])
        for page in (None, 1, 2, 3)
    }
    assert (
        colours(pages[2])[5] == pytest.approx([0, 0, 255], abs=3)
        and pages[1].digest() != pages[2].digest()
    )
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


def test_a_folder_gives_every_kind_of_photo_and_names_the_files_that_it_leaves_out(tmp_path):
    (tmp_path / "a.HEIC").write_bytes(zlib.decompress(base64.b64decode(HEIC)))
    for name in ("b.jfif", "c.jpe", "d.docx", ".hidden.jpg"):
        noise(0, (8, 8)).save(tmp_path / name, "JPEG")
    asked = documents.ask(tmp_path, {"question": "Who?"})
    photos = [asked.example(n).images[0].open() for n in range(len(asked))]
    assert [photo.size for photo in photos] == [(32, 64), (8, 8), (8, 8)]
    assert photos[0].getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=5)
    (note,) = asked.sources[0].rows.notes
    assert "1 file " in note and note.endswith(": d.docx.")


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P"), ("PNG", "1"), ("TIFF", "F")],
)
def test_only_a_very_large_image_is_reduced_and_it_looks_the_same(monkeypatch, kind, mode):
    drawn = noise(0, (3, 2)).resize((600, 400), Image.Resampling.BILINEAR).convert(mode)
    if mode == "RGBA":
        drawn.putalpha(128)
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = saved(drawn, kind, exif=exif)
    full = picture.open()
    assert picture.open(90).tobytes() == full.tobytes()
    monkeypatch.setattr(images, "LARGE_PIXELS", 1000)
    monkeypatch.setattr(images, "STRIP_PIXELS", 20_000)
    small = picture.open(90)
    assert small.size == (100, 150) and picture.open().size == picture.open(500).size == (400, 600)
    assert np.abs(np.asarray(small, int) - np.asarray(full.reduce(4))).mean() < 2


def write_pages(path, shades):
    first, *more = [Image.new("L", (20, 20), shade) for shade in shades]
    first.save(path, save_all=True, append_images=more)


@pytest.mark.parametrize("name", ["a.pdf", "a.tif"])
def test_pages_share_their_document_and_a_replaced_file_is_seen_at_once(tmp_path, name):
    path = tmp_path / name
    for shade, wait in [(0, 0.1), (255, 0.1), (0, 0), (255, 0)]:
        write_pages(path, [128, shade])
        os.utime(path, (0, 0))
        time.sleep(wait)  # a file that has just been written is not remembered
        whole, first, second = (Picture(str(path), page=page) for page in (None, 1, 2))
        expected = xxhash.xxh3_128_hexdigest(path.read_bytes())
        assert whole.digest() == first.digest() == second.document() == expected != second.digest()
        assert Clip((whole,), encoded=True).document() == expected
        assert colours(second)[5] == pytest.approx([shade] * 3, abs=3)
        assert colours(first)[5] == pytest.approx([128] * 3, abs=3)


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts bytes as Linux does")
def test_a_pdf_is_not_read_again_for_each_page(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    path = tmp_path / "a.pdf"
    pages = [noise(n, (200, 200)) for n in range(40)]
    pages[0].save(path, save_all=True, append_images=pages[1:])
    while Picture(str(path)).version() is None:
        time.sleep(0.05)
    before, digests = bytes_read(), set()
    for page in range(1, 41):
        picture = Picture(str(path), page=page)
        picture.check()
        digests.add(picture.digest())
    assert len(digests) == 40 and bytes_read() - before < 10 * path.stat().st_size


def test_a_pdf_with_a_password_is_named_as_locked():
    key = hashlib.sha256(b"not the empty password").hexdigest()
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{key}> /U <{key}> >> /Root"
    content = saved(noise(0, (8, 8)), "PDF").data.replace(b"/Root", lock.encode())
    with pytest.raises(BadRow, match="is locked with a password"):
        Picture("a.pdf", content).check()
