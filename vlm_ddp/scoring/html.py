"""Self-contained HTML pages. Every value is escaped, and they run no script and fetch nothing."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from vlm_ddp.util import storage

EDGE = 768  # of an embedded image, in pixels


def write(path: Path, template: str, **values: Any) -> None:
    templates = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=templates, autoescape=True, undefined=jinja2.StrictUndefined
    )
    storage.write_text(path, environment.get_template(template).render(**values))


def embedded(image: Image.Image) -> str:
    scale = min(1.0, EDGE / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)  # also of a sliver
    image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
