"""From files and Hub repositories to examples, and their splits and mixtures."""

from vlm_ddp.dataset.catalog import Splits
from vlm_ddp.dataset.example import Example, Media
from vlm_ddp.dataset.index import Examples
from vlm_ddp.dataset.sources import Options

__all__ = ["Example", "Examples", "Media", "Options", "Splits"]
