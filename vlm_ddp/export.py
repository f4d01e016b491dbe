"""Write a checkpoint as a folder for plain `transformers` and for servers, with any adapter merged.

python -m vlm_ddp.export model_checkpoints/NAME/epoch_3 --output merged
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlm_ddp.util.lazy import __lazy_modules__  # so that --help needn't wait for torch

import torch
from safetensors import SafetensorError

from vlm_ddp import flags
from vlm_ddp.dataset import ledger
from vlm_ddp.nets import edits, families
from vlm_ddp.nets.loading import adapters, model_files, pretrained
from vlm_ddp.parallel import launch
from vlm_ddp.run import checkpoints, serving, upload
from vlm_ddp.util import checkpoint_format, console, storage
from vlm_ddp.util.errors import RunFailed, UserError, first_line, one_line_errors


def export(files: model_files.ModelFiles, output: Path, dtype: torch.dtype) -> list[str]:
    """Returns what keeps a server from giving the answers of `evaluate.py` to a plain request."""
    info = replace(files.info, base_model=None, base_weights=None, qlora=False)  # of the adapter
    info.trained_from = info.trained_from or files.root.public_name
    progress = {}
    if (files.folder / checkpoint_format.STATE).exists():
        progress = checkpoint_format.read_state(files.folder)["progress"]
    if files.info.qlora:  # scores on 4-bit weights are not those of the merged model
        progress["scores"] = {}
    with storage.drafted(output) as draft:
        draft.mkdir()  # before the work, in case it can't be made
        files.download()
        net = model_files.load(files.root, torch.float32)
        if files.base:
            net = adapters.merge(net, files.folder)
        net = net.to(dtype)
        serving.state_ties(net)
        model_files.save(net, net.state_dict(), draft, info, dtype)
        for file in (*files.folder.glob("task_*"), *files.folder.glob(edits.FILE)):
            shutil.copyfile(file, draft / file.name)
        if (files.folder / ledger.FILE).exists():
            ledger.Ledger.read(files.folder).write(draft)
        processor = files.processor() if families.takes_images(net.config) else None
        if processor is None or any(draft.glob("task_*")):
            checkpoints.save_notes(processor, info, progress, draft)
            return ["No server runs this model's task. evaluate.py does."]
        encoder = pretrained.load_encoder(files)
        limits = serving.limits(encoder, files.info, dtype)
        info.server_limits = limits
        info.model_type = net.config.model_type
        checkpoints.save_notes(processor, info, progress, draft)
        serving.write_defaults(draft, encoder, info)
    return limits


def main(argv: Sequence[str] | None = None) -> int:
    with one_line_errors():
        args = flags.export_parser(__doc__).parse(argv)
        console.setup()
        output = Path(args.output)
        if output.is_file() or any(output.glob("*")):
            raise UserError(f"{output} exists; choose a new folder")
        files = model_files.locate(args.checkpoint)
        if files.info.edits and not args.without_edits:
            raise UserError(
                f"{edits.lacking(files.info.edits)}, and plain `transformers` and servers would "
                "answer without it. To write the weights all the same, pass --without-edits"
            )
        repo = args.push_to_hub and upload.check_access(args.push_to_hub, args.public)
        try:
            limits = export(files, output.resolve(), getattr(torch, args.dtype))
        except (OSError, SafetensorError) as error:
            raise RunFailed(f"can't write {output}: {first_line(error)}") from None
        console.log.info(f"Wrote {output}, from {files.name}. Its README.md shows how to use it.")
        for limit in limits:
            console.log.warning(limit)
        if repo:
            upload.push(output, repo)
    return 0


if __name__ == "__main__":
    launch.leave(main())
