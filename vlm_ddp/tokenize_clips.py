"""Turn captioned clips into rows of tokens for the text_to_video task.

    python -m vlm_ddp.tokenize_clips clips.csv more_clips.jsonl --output tokens

Each file has the columns `video` and `caption`, and becomes tokens/NAME.npy. The first call learns
a tokenizer and saves it there. Later calls with the same --output use that one, so that all the
rows can be mixed.
"""

import importlib
import sys
from collections.abc import Sequence

from vlm_ddp.util.lazy import __lazy_modules__  # so that --help needn't wait for torch

from vlm_ddp import flags
from vlm_ddp.parallel import launch
from vlm_ddp.util import console, scripts_folder
from vlm_ddp.util.errors import one_line_errors


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.tokenize_parser(__doc__).parse(argv)
        console.setup()
        # The work is the task's. Like any script, it is found in the scripts' folder.
        sys.path.insert(0, str(scripts_folder.SCRIPTS))
        importlib.import_module("tasks.text_to_video.tokenizing").command(args)
    return 0


if __name__ == "__main__":
    launch.leave(main())
