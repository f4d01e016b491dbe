"""Where metrics go: metrics.jsonl, and wandb or TensorBoard, which can't stop the training."""

import json
import math
import os
import queue
import threading
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vlm_ddp import flags
from vlm_ddp.scoring import Line
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import first_line


class Wandb:
    def __init__(
        self,
        args: Namespace,
        folder: Path,
        run_id: str,
        world_size: int,
        score_names: Sequence[str],
    ) -> None:
        import wandb

        self.columns = ["question", "answers", "prediction", *score_names]
        mode = os.environ.get("WANDB_MODE")
        if mode in (None, "", "online") and not has_wandb_key():
            mode = "offline"
            place = folder / "wandb"
            log.info(f"wandb has no key, so it logs offline; `wandb sync` uploads {place} later.")
        self.wandb = wandb
        self.options: dict[str, Any] = {
            "project": os.environ.get("WANDB_PROJECT") or "DocVQA-instruct",
            "name": args.run_name,
            "id": run_id,
            "resume": "allow" if mode != "offline" else None,
            "mode": mode or None,
            "dir": folder,
            "config": flags.settings(args) | {"learning_rate": args.lr, "world_size": world_size},
            "allow_val_change": True,
            # The terminal's output may quote the dataset, which stays on this machine.
            "settings": wandb.Settings(
                console="off", silent=True, save_code=False, disable_git=True, init_timeout=60
            ),
        }

    def open(self) -> None:
        self.run = self.wandb.init(**self.options)
        # wandb's own counter would drop a resumed run's early rows.
        self.run.define_metric("*", step_metric="step")

    def write(self, row: dict[str, Any], tables: dict[str, list[Line]]) -> None:
        for name, table in tables.items():
            cells = [[str(line.get(column)) for column in self.columns] for line in table]
            row = row | {f"{name}_predictions": self.wandb.Table(columns=self.columns, data=cells)}
        self.run.log(row)

    def close(self) -> None:
        self.run.finish()
        self.wandb.teardown()


def has_wandb_key() -> bool:
    import wandb
    from requests.utils import get_netrc_auth

    folder = Path(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb"))
    settings = wandb.Settings(silent=True, settings_system=str(folder.expanduser() / "settings"))
    settings.update_from_system_settings()  # a login to a private server has stored its address
    host = os.environ.get("WANDB_BASE_URL") or settings.base_url
    return bool(
        os.environ.get("WANDB_API_KEY")
        or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
        or get_netrc_auth(host)
    )


class TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder / "tensorboard", purge_step=first_step)

    def open(self) -> None:
        self.writer.flush()

    def write(self, row: dict[str, Any], tables: dict[str, list[Line]]) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                self.writer.add_scalar(name, value, row["step"])

    def close(self) -> None:
        self.writer.close()


class Background:
    """Runs one tracker on its own thread, and drops it at its first failure."""

    def __init__(self, name: str, make: Callable[[], Any]) -> None:
        self.name, self.calls = name, queue.SimpleQueue[tuple[Any, ...]]()
        self.thread = threading.Thread(target=self.serve, daemon=True)
        try:
            # Imports stay on the main thread, since loader workers are forked from it.
            self.tracker = make()
            self.thread.start()
        except Exception as error:
            self.give_up(error)

    def serve(self) -> None:
        try:
            self.tracker.open()
            while call := self.calls.get():
                self.tracker.write(*call)
            self.tracker.close()
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        cause = first_line(error)
        log.info(
            f"{self.name} failed ({cause}). Training goes on, and metrics.jsonl has every row."
        )


class Trackers:
    """Used by the first rank only."""

    def __init__(
        self,
        args: Namespace,
        folder: Path,
        run_id: str,
        world_size: int,
        first_step: int,
        score_names: Sequence[str],
    ) -> None:
        self.file = folder / "metrics.jsonl"
        self.sends_text = args.log_predictions
        makers: dict[str, Callable[[], Any]] = {
            "wandb": partial(Wandb, args, folder, run_id, world_size, score_names),
            "tensorboard": partial(TensorBoard, folder, first_step),
        }
        self.others = [
            Background(name, make) for name, make in makers.items() if name in args.report_to
        ]

    def write(self, row: dict[str, Any], tables: dict[str, list[Line]]) -> None:
        row = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in row.items()
        }
        with self.file.open("a") as file:
            print(json.dumps(row), file=file, flush=True)
            # A checkpoint may follow, and a resume trusts the rows before it.
            os.fsync(file.fileno())
        for other in self.others:
            if other.thread.is_alive():
                other.calls.put((row, tables if self.sends_text else {}))

    def close(self, patience: float) -> None:
        for other in self.others:
            if other.thread.is_alive():
                other.calls.put(())
                other.thread.join(patience)
            if other.thread.is_alive():
                log.info(f"{other.name} didn't finish in time. metrics.jsonl has every row.")
