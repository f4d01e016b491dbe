"""Do batches of fewer, shared images learn more slowly? Scores each checkpoint of `lora-3`.

    python -m benchmarks.compare --data RECEIPTS --jobs lora-3 --peers plain --seeds 0 1 2 \\
        --variants ' --questions-per-image 1' ' --questions-per-image 2'
    python -m benchmarks.time_to_loss --data RECEIPTS

A checkpoint's time is the age of the process when its adapter was written.
One evaluator scores them all, on the whole validation split of RECEIPTS.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch.distributed as dist

import evaluate
from benchmarks.scripts import WORK, print_header, print_row, read_lines
from vlm_ddp import flags
from vlm_ddp.nets import ModelFiles
from vlm_ddp.nets.loading import adapters
from vlm_ddp.parallel import Ranks, launch
from vlm_ddp.util import console


def curves(results: list[dict[str, Any]], dataset: Path, base: Path, work: Path) -> None:
    """Adds to each result its (seconds, loss) pairs and its final ANLS."""
    words = ["--dataset", str(dataset), "--model", str(base), "--output", str(work)]
    args = flags.parse_evaluate([*words, "--max-new-tokens", "128"])
    job = evaluate.prepare(args)
    task = job.task
    ranks = Ranks(0, 1, args.precision)
    dist.init_process_group("gloo", rank=0, world_size=1)
    model = None
    for result in results:
        files = list(Path(result["output"]).rglob(adapters.FILE))
        files.sort(key=lambda file: file.stat().st_mtime)
        result["curve"] = []
        for file in files:
            if model is None:
                adapter = ModelFiles(str(file.parent), file.parent, base=job.weights)
                model = task.load_model(adapter, ranks, training=False)
                task.speed_up(model, ranks)
            adapters.restore(model.net, model.lora, file.parent)
            # With `last_epoch=1` the images' features are cached for the next checkpoint.
            collator = task.collator(job.examples, model, generate=file == files[-1], last_epoch=1)
            collator.batch_size = 128
            scores = evaluate.score(task, model, collator, ranks)
            if scores is None:
                raise SystemExit(f"{dataset} has a bad row; evaluate.py names it")
            seconds = round(file.stat().st_mtime - result["started"], 1)
            result["curve"].append((seconds, scores.metrics["loss"]))
            if collator.generate:
                result["anls"] = scores.metrics["anls"]
    if model is not None:
        model.close()


def print_rows(results: list[dict[str, Any]]) -> None:
    """For the runs of one seed."""
    peers = [result for result in results if not result["trainer"].startswith("ours")]
    fastest_peer = min(peers, key=lambda result: result["seconds"])
    peer_seconds, peer_loss = min(fastest_peer["curve"], key=lambda point: point[1])
    for result in results:
        times = [seconds for seconds, loss in result["curve"] if loss <= peer_loss]
        reached = ["not reached", ""]
        if times:
            reached = [f"{times[0]:.0f}", f"{peer_seconds / times[0]:.1f}x"]
        best = min(loss for _, loss in result["curve"])
        anls = result["anls"]
        print_row(result["seed"], result["trainer"], f"{best:.3f}", *reached, f"{anls:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=WORK)
    args = parser.parse_args()
    console.setup()
    latest = {}  # a repeated run has replaced the earlier one's checkpoints
    for result in read_lines(args.work / "results.jsonl"):
        trainer = result["trainer"]
        is_compared = " " not in trainer or "--questions-per-image" in trainer
        if result["job"] == "lora-3" and is_compared:
            latest[result["output"]] = result
    results = list(latest.values())
    with launch.meeting_point():
        curves(results, args.data, args.work / "models" / "smolvlm-512", args.work)
    (args.work / "curves.json").write_text(json.dumps(results))
    print_header(
        "seed", "trainer", "best loss", "seconds to the peer's best", "ratio", "final ANLS"
    )
    for seed in sorted({result["seed"] for result in results}):
        print_rows([result for result in results if result["seed"] == seed])


if __name__ == "__main__":
    main()
