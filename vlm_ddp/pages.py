"""Self-contained HTML pages. Templates escape every value, and the pages may run no script and fetch nothing."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from vlm_ddp import storage

LAYOUT = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><title>{{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; max-width: 1100px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin-bottom: 1em } th { color: #5b6575; font-weight: 600; white-space: nowrap }
td, th { text-align: left; vertical-align: top; padding: .3em .9em .3em 0; border-bottom: 1px solid #e3e6ec }
td, pre { white-space: pre-wrap; overflow-wrap: anywhere } pre { margin: 0 0 1em }
section { display: flex; flex-wrap: wrap; gap: 1.5em; padding: 1.2em 0; border-top: 2px solid #e3e6ec }
section > div:first-child { flex: 0 0 340px } section > div:last-child { flex: 1 1 420px } section table { width: 100% }
img { max-width: 340px; max-height: 640px; border: 1px solid #cfd4dd } .tiles img { max-width: 162px; margin: 2px }
.right { color: #14713d } .wrong { color: #b3261e } .figure { white-space: nowrap } small, i { color: #5b6575 }
mark { background: #ffe28a; border-right: 1px solid #fff } svg { font-size: 11px; max-width: 100% }
</style><h1>{{ title }}</h1>"""


def write(path: Path, body: str, **values: Any) -> None:
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(LAYOUT + body)
    storage.write_text(path, template.render(**values))


def embedded(image: Image.Image, edge: int = 768) -> str:
    image.thumbnail((edge, edge), Image.Resampling.BILINEAR, reducing_gap=1)
    image.save(buffer := io.BytesIO(), "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
