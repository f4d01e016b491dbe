"""Each page of a TIFF has its own pixels, and costs the same however long the file is."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from vlm_ddp.dataset.media.images import Picture
from vlm_ddp.util.errors import BadRow


def write_tiff(path, count, modes=("RGB", "L", "1", "P"), **options):
    """Pages of noise that differ in size and mode."""
    rng = np.random.default_rng(0)
    pages = []
    for index in range(count):
        pixels = rng.integers(0, 256, (16 + index % 3, 24 + index % 5, 3), np.uint8)
        pages.append(Image.fromarray(pixels).convert(modes[index % len(modes)]))
    pages[0].save(path, save_all=True, append_images=pages[1:], **options)
    while Picture(str(path)).version() is None:  # a file just written is not remembered
        time.sleep(0.02)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"big_tiff": True},
        {"compression": "tiff_lzw"},
        {"compression": "group4", "modes": ["1"]},
        {"compression": "jpeg", "modes": ["RGB"]},
        {"modes": ["I;16B"]},  # a big-endian file
        {"tiffinfo": {0x0112: 6}},  # turned by a quarter
    ],
    ids=str,
)
def test_every_page_has_its_pixels_in_any_order_and_on_several_threads(tmp_path, options):
    path = tmp_path / "scan.tif"
    write_tiff(path, 9, **options)
    order = list(range(1, 10)) * 3
    random.Random(0).shuffle(order)
    with ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(lambda page: Picture(str(path), page=page).open(), order))

    for page, image in zip(order, opened, strict=True):
        # Embedded bytes are opened by Pillow's own `seek`.
        expected = Picture(data=path.read_bytes(), page=page).open()
        assert np.array_equal(image, expected)
    assert len({image.tobytes() for image in opened}) == 9
    with pytest.raises(BadRow, match="the last page is 9"):
        Picture(str(path), page=10).check()
    with pytest.raises(BadRow, match="has 9 pages"):
        Picture(str(path)).check()


def test_four_times_the_pages_take_four_times_the_work(tmp_path, monkeypatch):
    loads = []
    load = TiffImagePlugin.ImageFileDirectory_v2.load

    def counted_load(directory, file):
        loads.append(file.tell())
        load(directory, file)

    monkeypatch.setattr(TiffImagePlugin.ImageFileDirectory_v2, "load", counted_load)

    def page_headers_read(count):
        path = tmp_path / f"{count}.tif"
        write_tiff(path, count)
        loads.clear()
        for page in range(1, count + 1):
            picture = Picture(str(path), page=page)
            picture.check()
            picture.digest()
            picture.open()
        return len(loads)

    assert 0 < page_headers_read(40) < 4.5 * page_headers_read(10)
