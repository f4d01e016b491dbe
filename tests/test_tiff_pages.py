"""Each page of a TIFF has its own pixels, however long the file is."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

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
        expected = Picture(data=path.read_bytes(), page=page).open()
        assert np.array_equal(image, expected)
    assert len({image.tobytes() for image in opened}) == 9
    with pytest.raises(BadRow, match="the last page is 9"):
        Picture(str(path), page=10).check()
    with pytest.raises(BadRow, match="has 9 pages"):
        Picture(str(path)).check()


def test_the_late_pages_of_a_long_file_are_the_right_ones(tmp_path):
    pages = [Image.new("RGB", (8, 8), (index % 256, index // 256, 0)) for index in range(300)]
    pages[0].save(tmp_path / "long.tif", save_all=True, append_images=pages[1:])
    for index in (299, 0, 256, 150):
        assert np.array_equal(
            Picture(str(tmp_path / "long.tif"), page=index + 1).open(), pages[index]
        )
