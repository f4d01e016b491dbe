"""What a checkpoint says about itself to whoever loads it. This is the file vlm_ddp.json."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self


@dataclass
class Verdict:
    """What the check at the start has found."""

    key: str = ""  # the code, libraries, device and flags that this holds for
    level: str = "none"  # of sharing
    one_at_a_time: bool = False  # even padding changes the model's results
    unused: list[str] = field(default_factory=list)  # weights that get no gradient
    tried: list[str] = field(default_factory=list)  # speed-ups, with the cache and compiling
    left_out: list[str] = field(default_factory=list)  # those of them that failed
    edits: list[str] = field(default_factory=list)  # that change what the model answers
    report: list[str] = field(default_factory=list)  # for the log

    @property
    def is_notable(self) -> bool:
        """Its report has more than the one line that says that all is well."""
        return len(self.report) > 1


@dataclass
class Info:
    """A model that we haven't trained has the defaults. The file leaves those out."""

    format: int | None = None

    # Where it came from.
    trained_from: str = ""
    dataset: str = ""
    task: str | None = None
    task_flags: dict[str, Any] = field(default_factory=dict)
    qlora: bool = False
    base_weights: str | None = None  # of an adapter: the checksum of its base
    base_model: str | None = None  # its base's name, if it loads a converted copy of that
    reference_scores: list[str] = field(default_factory=list)  # of DPO, by their names
    sharing: Verdict | None = None
    scripts: str = ""  # the copy of the code in its run's folder
    models_checksum: str = ""  # of models.py

    # How it is asked.
    prompt_template: str | None = None
    max_length: int | None = None
    image_fit: str | None = None
    video_frames: int | None = None
    longest_edge: int | None = None
    vocabulary: int = 0  # the number of tokens, if some were new to the model
    max_new_tokens: int | None = None

    # What it is asked.
    questions: list[str] = field(default_factory=list)  # those that most images got
    system: str = ""
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)  # of records, by question
    record_format: str | None = None
    several_pages: bool = False
    calibration: dict[str, Any] | None = None  # of the confidence

    # For the model card, which makes plain `transformers` answer as we do.
    model_type: str = ""
    prompt: str | None = None
    two_stacks: bool | None = None
    stop_tokens: list[int] = field(default_factory=list)
    control_tokens: list[int] = field(default_factory=list)
    server_limits: list[str] | None = None  # of an export

    others: dict[str, Any] = field(default_factory=dict)  # keys of your own

    @property
    def edits(self) -> list[str]:
        return self.sharing.edits if self.sharing else []

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        info = cls(**known_to(cls, stored))
        info.others = {key: value for key, value in stored.items() if key not in vars(info)}
        if "sharing" in stored:
            info.sharing = Verdict(**known_to(Verdict, stored["sharing"]))
        return info

    def to_json(self) -> dict[str, Any]:
        defaults = vars(Info())
        stored = {key: value for key, value in asdict(self).items() if value != defaults[key]}
        others = stored.pop("others", {})
        return stored | others


def known_to(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    return {one.name: stored[one.name] for one in fields(kind) if one.name in stored}
