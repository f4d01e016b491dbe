"""Find a model's files, and load them whole or not at all."""

import copy
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import save_file

from vlm_ddp import microsoft_layout, storage
from vlm_ddp.console import log, size
from vlm_ddp.errors import UserError, first_line

FORMAT = 1
INFO = "vlm_ddp.json"  # in every checkpoint: the format version, the prompt and the base model
HEAD = "task_head"  # a task's own output layer: its name in the model, and that of its file in a checkpoint
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


@dataclass
class Stored:
    """A model on the Hub or in a folder."""

    name: str  # the Hub id, or the folder's absolute path
    folder: Path  # in the native layout
    base: "Stored | None" = None  # if this is an adapter
    info: dict[str, Any] = field(default_factory=dict)
    converted: bool = False  # `folder` was made in the cache, and can be made again from `name`

    @property
    def root(self) -> "Stored":
        return self.base or self

    @property
    def loadable_name(self) -> str:
        """What plain `transformers` needs to load this."""
        return str(self.folder) if self.converted else self.name

    @property
    def public_name(self) -> str:
        return Path(self.name).name if Path(self.name).is_absolute() else self.name

    def continued_in(self, checkpoint: Path, adapter: bool) -> "Stored":
        return Stored(str(checkpoint), checkpoint, self.root if adapter else None, read_info(checkpoint))

    def config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(self.root.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"can't read the model {self.root.name}: {first_line(error)}") from None

    def processor(self) -> Any:
        from transformers import AutoProcessor

        folder = self.folder if any(self.folder.glob("*processor_config.json")) else self.root.folder
        try:
            return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"can't load the processor of {self.name}: {first_line(error)}") from None

    def download(self) -> None:
        """Fetch the weights, which `locate` leaves until the data has been checked."""
        for part in filter(None, (self, self.base)):
            if not part.converted and not Path(part.name).is_dir():
                fetch_weights(part.name)
            if not weight_files(part.folder):
                raise UserError(f"{part.name} holds no weights: no safetensors file and no pytorch_model.bin")

    def fingerprint(self) -> str:
        return digest([file for part in filter(None, (self, self.base)) for file in weight_files(part.folder)])


def find_processor(name: str, config: Any) -> Any:
    """`--processor`: a folder or Hub id that needs to hold no model."""
    processor = Stored(name, Path(name) if Path(name).is_dir() else fetch(name, SMALL_FILES)).processor()
    if getattr(processor, "image_token_id", None) != config.image_token_id:
        raise UserError(f"--processor {name} doesn't fit this model, whose image token is {config.image_token_id}")
    return processor


def locate(name: str) -> Stored:
    """Everything but the weights. A run's folder stands for its newest checkpoint."""
    if name.startswith("random:"):
        from vlm_ddp import geometries

        return Stored(name, geometries.small(name.removeprefix("random:")), converted=True)
    if Path(name).is_dir():
        from vlm_ddp.checkpoints import newest

        folder = (newest(Path(name)) or Path(name)).resolve()
        name = str(folder)
    elif name.count("/") > 1 or name.startswith((".", "/", "~")) or Path(name).exists():
        raise UserError(f"the model {name} is not a folder")
    else:
        folder = fetch(name, SMALL_FILES)
    info = read_info(folder)
    if (folder / "adapter_config.json").exists():
        base = info.get("base_model") or read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        try:
            return Stored(name, folder, locate(str(base)), info)
        except UserError as error:
            raise UserError(f"{name} is an adapter, and its base model is missing: {error}") from None
    if not (folder / "config.json").exists():
        raise UserError(f"{name} is not a model: it has no config.json")
    if not microsoft_layout.matches(read_json(folder / "config.json")):
        return Stored(name, folder, None, info)

    Stored(name, folder).download()
    files = weight_files(folder)

    def convert(target: Path) -> None:
        log.info(f"Converting {name} to the native Florence-2 layout.")
        microsoft_layout.convert(folder, files, target)

    key = digest([*files, *sorted(folder.glob("*.json")), Path(microsoft_layout.__file__)])
    return Stored(name, storage.cached_folder("converted", key.encode(), convert), converted=True)


def fetch(repo: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the client raises its HTTP library's own errors too
        raise UserError(f"the model {repo} is not a folder, and the Hub says: {first_line(error)}") from None


def fetch_weights(repo: str) -> None:
    from huggingface_hub import constants, snapshot_download

    for pattern in ("*.safetensors", "*model*.bin"):
        if not constants.HF_HUB_OFFLINE and not weight_files(fetch(repo, SMALL_FILES)):
            plan = snapshot_download(repo, allow_patterns=pattern, ignore_patterns="*/*", dry_run=True)
            if plan:
                log.info(f"Downloading {size(sum(file.file_size or 0 for file in plan))} of {repo}.")
        if weight_files(fetch(repo, [pattern])):
            return


def weight_files(folder: Path) -> list[Path]:
    files = [file for file in folder.glob("*.safetensors") if not file.name.startswith("task_")]
    return sorted(files) or sorted(folder.glob("*model*.bin"))


def digest(paths: list[Path]) -> str:
    hasher = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**20):
                hasher.update(block)
    return hasher.hexdigest()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"can't read {path}: {first_line(error)}") from None


def read_info(folder: Path) -> dict[str, Any]:
    info = read_json(folder / INFO) if os.path.exists(folder / INFO) else {}
    if info.get("format", FORMAT) > FORMAT:
        raise UserError(f"{folder} has format {info['format']}, and this version reads up to {FORMAT}; upgrade vlm-ddp")
    return info


def load(
    stored: Stored, dtype: torch.dtype | str = "auto", kind: Any = None, optional: tuple[str, ...] = (), **options: Any
) -> Any:
    """The `transformers` model. In the stored precision its tensors are only mapped from the files, not copied."""
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    sees = "vision_config" in read_json(stored.folder / "config.json")
    try:
        net, report = (kind or (AutoModelForImageTextToText if sees else AutoModelForCausalLM)).from_pretrained(
            stored.folder,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported below, by name
            **options,
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"can't load the weights of {stored.name}: {first_line(error)}") from None
    for module in net.modules():
        if hasattr(module, "scalar_embed_scale"):  # Gemma rounds it to the stored precision, which a save changes
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    missing = [name for name in report["missing_keys"] if not name.startswith(optional)]
    refuse_missing(stored.name, [*missing, *(key for key, *_ in report["mismatched_keys"])])
    return net


def save(net: Any, tensors: dict[str, torch.Tensor], folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """The config names `dtype`, or loading would round trained weights to the precision of a frozen first one."""
    net.generation_config = greedy_decoding(net)
    net.save_pretrained(folder, state_dict=tensors)
    config = copy.deepcopy(net.config)
    for part in configs(config):
        part.dtype = dtype
    config.save_pretrained(folder)


def configs(config: Any) -> list[Any]:
    """A model's config, and those of its towers."""
    return [config, *(getattr(config, name) for name in config.sub_configs)]


def save_head(tensors: dict[str, torch.Tensor], folder: Path) -> dict[str, torch.Tensor]:
    """Returns the other tensors. No `transformers` class knows the head, so it gets a file of its own."""
    head = {name.removeprefix(f"{HEAD}."): tensor for name, tensor in tensors.items() if name.startswith(f"{HEAD}.")}
    if head:
        save_file(head, folder / f"{HEAD}.safetensors")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{HEAD}.")}


def greedy_decoding(net: Any) -> Any:
    """So that a plain `generate` answers as validation did, without the base model's beams, sampling or n-gram ban."""
    from transformers import GenerationConfig

    settings = {name: getattr(net.generation_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if net.config.is_encoder_decoder:
        start, bos = net.config.text_config.decoder_start_token_id, net.config.text_config.bos_token_id
        settings |= {"decoder_start_token_id": start, "forced_bos_token_id": bos, "bad_words_ids": [[bos, bos]]}
    return GenerationConfig(**settings, max_new_tokens=128)


def refuse_missing(name: str, tensors: list[str]) -> None:
    if tensors:
        raise UserError(
            f"{name} doesn't fit its model: {len(tensors)} tensors are missing, unknown or of another shape, "
            f"such as {', '.join(sorted(tensors)[:3])}"
        )
