"""Write a checkpoint as a folder that plain `transformers` loads, with any adapter merged into the weights.

python -m vlm_ddp.export model_checkpoints/NAME/epoch_3 --output merged
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from vlm_ddp import adapters, card, checkpoints, console, flags, launch, storage, upload, weights
from vlm_ddp.errors import UserError, one_line_errors


def export(stored: weights.Stored, output: Path, dtype: torch.dtype) -> None:
    stored.download()
    net = weights.load(stored.root, torch.float32)
    if stored.base:
        net = adapters.merge(net, stored.folder)
    net = net.to(dtype)
    info = {"trained_from": stored.root.public_name} | {
        k: v for k, v in stored.info.items() if k not in ("base_model", "qlora")
    }
    trained = checkpoints.read_state(stored.folder)["progress"] if (stored.folder / checkpoints.STATE).exists() else {}
    with storage.drafted(output) as draft:
        weights.save(net, net.state_dict(), draft, dtype)
        if hasattr(net.config, "vision_config"):
            stored.processor().save_pretrained(draft)
        for file in stored.folder.glob("task_*"):  # a task's head or tokenizer
            shutil.copyfile(file, draft / file.name)
        (draft / weights.INFO).write_text(json.dumps(info | {"format": weights.FORMAT}, indent=1))
        card.write(draft, info, trained.get("step"), trained.get("scores", {}))


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.export_parser(__doc__).parse(argv)
        console.setup()
        output = Path(args.output)
        if output.is_file() or any(output.glob("*")):
            raise UserError(f"{output} exists; choose a new folder")
        stored = weights.locate(args.checkpoint)
        repo = args.push_to_hub and upload.check_access(args.push_to_hub, args.public)
        export(stored, output.resolve(), getattr(torch, args.dtype))
        console.log.info(f"Wrote {output}. Its README.md shows how plain transformers loads it.")
        if repo:
            upload.push(output, repo)
    return 0


if __name__ == "__main__":
    launch.leave(main())
