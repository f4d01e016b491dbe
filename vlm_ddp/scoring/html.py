"""Self-contained HTML pages. Templates escape every value, and the pages may run no script and fetch nothing."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from vlm_ddp.util import storage


def write(path: Path, template: str, **values: Any) -> None:
    templates = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=templates, autoescape=True, undefined=jinja2.StrictUndefined
    )
    storage.write_text(path, environment.get_template(template).render(**values))


def embedded(image: Image.Image, edge: int = 768) -> str:
    image.thumbnail((edge, edge), Image.Resampling.BILINEAR, reducing_gap=1)
    image.save(buffer := io.BytesIO(), "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
