"""Do batches of fewer, shared images learn more slowly? Scores every checkpoint of the `lora-3`
job with one evaluator.

    python -m benchmarks.compare --data RECEIPTS --jobs lora-3 --peers plain --seeds 0 1 2 \\
        --variants ' --questions-per-image 1' ' --questions-per-image 2'
    python -m benchmarks.time_to_loss --data RECEIPTS

A checkpoint's time is the age of the process when its adapter was written. Validation is all of
RECEIPTS' split.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch.distributed as dist

import evaluate
import models
from benchmarks.compare import ROOT, read_results
from vlm_ddp import flags
from vlm_ddp.nets import adapters, model_files
from vlm_ddp.parallel import launch
from vlm_ddp.parallel.ranks import Ranks
from vlm_ddp.util import console


def curves(results: list[dict[str, Any]], dataset: Path, base: Path) -> None:
    """Adds to each result its (seconds, loss) pairs and its final ANLS."""
    job = evaluate.prepare(
        args := flags.parse_evaluate(["--dataset", str(dataset), "--model", str(base)])
    )
    place = launch.take_place(0, 1)
    dist.init_process_group(place.backend, rank=0, world_size=1)
    ranks, model = Ranks(place, args), None
    for result in results:
        files = sorted(
            Path(result["output"]).rglob(adapters.FILE), key=lambda file: file.stat().st_mtime
        )
        result["curve"] = []
        for file in files:
            if model is None:
                stored = model_files.ModelFiles(str(file.parent), file.parent, job.stored)
                model = models.load_for_inference(stored, args, ranks.dtype, place.device).place(
                    place.device
                )
                model.use_cache(job.task.encoder, None, 1)
            adapters.restore(model.net, model.lora, file.parent)
            collator = job.task.collator(job.examples, model, 128, generate=file == files[-1])
            scores = evaluate.score(job.task, model, collator, ranks, again=True).metrics()
            result["curve"].append(
                (round(file.stat().st_mtime - result["started"], 1), scores["loss"])
            )
        result["anls"] = scores["anls"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / ".work")
    args = parser.parse_args()
    console.setup()
    runs = {r["output"]: r for r in read_results(args.work) if r["job"] == "lora-3"}.values()
    results = [
        r for r in runs if " " not in r["trainer"] or "--questions-per-image" in r["trainer"]
    ]
    with launch.meeting_point():
        curves(results, args.data, args.work / "models" / "smolvlm-512")
    (args.work / "curves.json").write_text(json.dumps(results))
    print(
        "| seed | trainer | best loss | seconds to the peer's best | ratio | final ANLS |\n"
        + "| --- " * 6
        + "|"
    )
    for seed in sorted({result["seed"] for result in results}):
        own = [result for result in results if result["seed"] == seed]
        peer = min(
            (r for r in own if not r["trainer"].startswith("ours")), key=lambda r: r["seconds"]
        )
        peer_seconds, goal = min(peer["curve"], key=lambda point: point[1])
        for result in own:
            seconds = next((seconds for seconds, loss in result["curve"] if loss <= goal), None)
            reached = (
                f"{seconds:.0f} | {peer_seconds / seconds:.1f}x" if seconds else "not reached | "
            )
            best = min(loss for _, loss in result["curve"])
            print(
                f"| {seed} | {result['trainer']} | {best:.3f} | {reached} | {result['anls']:.3f} |"
            )


if __name__ == "__main__":
    main()
