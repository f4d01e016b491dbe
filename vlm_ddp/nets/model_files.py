"""Find a model's files, and load them whole or not at all."""

import copy
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import save_file

from vlm_ddp.dataset import ledger
from vlm_ddp.nets import microsoft_layout
from vlm_ddp.util import storage
from vlm_ddp.util.console import log, size
from vlm_ddp.util.errors import UserError, first_line

FORMAT = 2
INFO = "vlm_ddp.json"  # in every checkpoint: the format version, the prompt and the base model
KEPT_BASE = "base"  # in a run's folder: the checkpoint of another run that its adapters are for
HEAD = "task_head"  # a task's own output layer: its name in the model, and that of its file in a checkpoint
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", ledger.FILE]


@dataclass
class ModelFiles:
    """A model on the Hub or in a folder."""

    name: str  # the Hub id, or the folder's absolute path
    folder: Path  # in the native layout
    base: "ModelFiles | None" = None  # if this is an adapter
    info: dict[str, Any] = field(default_factory=dict)
    converted: bool = False  # `folder` was made in the cache, and can be made again from `name`
    revision: str | None = None  # the commit on the Hub

    @property
    def root(self) -> "ModelFiles":
        return self.base or self

    @property
    def loadable_name(self) -> str:
        """What plain `transformers` needs to load this."""
        return str(self.folder) if self.converted else self.name

    @property
    def public_name(self) -> str:
        return Path(self.name).name if Path(self.name).is_absolute() else self.name

    def continued_in(self, checkpoint: Path, adapter: bool) -> "ModelFiles":
        return ModelFiles(
            str(checkpoint), checkpoint, self.root if adapter else None, read_info(checkpoint)
        )

    def config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(self.root.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"can't read the model {self.root.name}: {first_line(error)}") from None

    def processor(self) -> Any:
        from transformers import AutoProcessor

        folder = (
            self.folder if any(self.folder.glob("*processor_config.json")) else self.root.folder
        )
        try:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f"can't load the processor of {self.name}: {first_line(error)}"
            ) from None
        move_image_settings(processor)
        return processor

    def download(self) -> None:
        """Fetch the weights, which `locate` leaves until the data has been checked."""
        for part in filter(None, (self, self.base)):
            if not part.converted and not Path(part.name).is_dir():
                fetch_weights(part)
            if not weight_files(part.folder):
                raise UserError(
                    f"{part.name} holds no weights: no safetensors file and no pytorch_model.bin"
                )
        expected = self.expected_base()
        if self.base and expected and not self.base.has_weights(expected):
            raise UserError(
                f"{self.name} is an adapter for other weights than {self.base.name} holds now. Put the "
                "earlier ones back, or name their place as base_model_name_or_path in adapter_config.json"
            )

    def expected_base(self) -> str | None:
        """The checksum of the weights that this adapter was trained on, if it is known."""
        if self.info.get("format") != 1 or not (self.folder / "training.json").exists():
            return self.info.get("base_weights")
        # Format 1 has only that of all which its run started from. That may have been an adapter too.
        state = read_json(self.folder / "training.json")
        started_from = str(state["settings"]["model"])
        if self.info["trained_from"] in (started_from, Path(started_from).name):
            return str(state["identity"]["model"]).removeprefix("weights ")
        return None

    def has_weights(self, checksum: str) -> bool:
        """Format 1 summed up every file of tensors in the folder, also those that are never loaded."""
        return checksum == self.fingerprint() or checksum == digest(
            sorted(self.folder.glob("*.safetensors"))
        )

    def fingerprint(self) -> str:
        return digest(
            [file for part in filter(None, (self, self.base)) for file in weight_files(part.folder)]
        )


def move_image_settings(processor: Any) -> None:
    """A processor that was loaded with, say, `size=` saves that among its tokenizer's settings.

    From there it overrules the image processor's own in every call, and so it would our flags.
    """
    settings = getattr(getattr(processor, "tokenizer", None), "init_kwargs", {})
    moved: set[str] = set()
    for name in ("image_processor", "video_processor"):
        part = getattr(processor, name, None)
        keys = settings.keys() & part.valid_kwargs.__annotations__.keys() if part else set()
        if part and keys:
            setattr(
                processor,
                name,
                type(part).from_dict(part.to_dict(), **{key: settings[key] for key in keys}),
            )
            moved |= keys
    for key in moved:
        del settings[key]


def find_processor(name: str, config: Any) -> Any:
    """`--processor`: a folder or Hub id that needs to hold no model."""
    processor = ModelFiles(
        name, Path(name) if Path(name).is_dir() else fetch(name, SMALL_FILES)
    ).processor()
    if getattr(processor, "image_token_id", None) != config.image_token_id:
        raise UserError(
            f"--processor {name} doesn't fit this model, whose image token is {config.image_token_id}"
        )
    return processor


def locate(name: str, revision: str | None = None) -> ModelFiles:
    """Everything but the weights. A run's folder stands for its best checkpoint."""
    if name.startswith("random:"):
        from vlm_ddp.nets import random_models

        return ModelFiles(name, random_models.small(name.removeprefix("random:")), converted=True)
    if Path(name).is_dir():
        from vlm_ddp.run.checkpoints import best

        folder = (best(Path(name)) or Path(name)).resolve()
        name, revision = str(folder), None
    elif name.count("/") > 1 or name.startswith((".", "/", "~")) or Path(name).exists():
        raise UserError(f"the model {name} is not a folder")
    else:
        folder = fetch(name, SMALL_FILES, revision)
        revision = folder.name  # from here on, a new commit changes nothing
    info = read_info(folder)
    if (folder / "adapter_config.json").exists():
        return ModelFiles(name, folder, locate_base(name, folder, info), info, revision=revision)
    if not (folder / "config.json").exists():
        raise UserError(f"{name} is not a model: it has no config.json")
    if not microsoft_layout.matches(read_json(folder / "config.json")):
        return ModelFiles(name, folder, None, info, revision=revision)

    ModelFiles(name, folder, revision=revision).download()
    files = weight_files(folder)

    def convert(target: Path) -> None:
        log.info(f"Converting {name} to the native Florence-2 layout.")
        microsoft_layout.convert(folder, files, target)

    key = digest([*files, *sorted(folder.glob("*.json")), Path(microsoft_layout.__file__)])
    converted = storage.cached_folder("converted", key.encode(), convert)
    return ModelFiles(name, converted, converted=True, revision=revision)


def locate_base(name: str, folder: Path, info: dict[str, Any]) -> ModelFiles:
    adapter = read_json(folder / "adapter_config.json")
    base = str(info.get("base_model") or adapter.get("base_model_name_or_path"))
    if Path(base).name == KEPT_BASE and (folder.parent / KEPT_BASE / INFO).exists():
        base = str(folder.parent / KEPT_BASE)  # the run's folder may have moved
    try:
        return locate(base, adapter.get("revision"))
    except UserError as error:
        raise UserError(f"{name} is an adapter, and its base model is missing: {error}") from None


def fetch(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    deeper = ["*/*.json", "*/*.jinja", "*/*.txt", "*/*.model"]  # such as an export to ONNX
    try:
        return Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=patterns, ignore_patterns=deeper
            )
        )
    except Exception as error:  # the client raises its HTTP library's own errors too
        raise UserError(
            f"the model {repo} is not a folder, and the Hub says: {first_line(error)}"
        ) from None


def fetch_weights(stored: ModelFiles) -> None:
    """Only the files that will be loaded: a repository may hold the same weights in several layouts."""
    from huggingface_hub import constants, snapshot_download

    for names in layouts(stored.folder):
        if weight_files(stored.folder):
            return
        if not constants.HF_HUB_OFFLINE:
            with suppress(Exception):  # `fetch` names the cause
                plan = snapshot_download(
                    stored.name, revision=stored.revision, allow_patterns=names, dry_run=True
                )
                if plan:
                    log.info(
                        f"Downloading {size(sum(file.file_size or 0 for file in plan))} of {stored.name}."
                    )
        fetch(stored.name, [*names, "task_*"], stored.revision)


def layouts(folder: Path) -> list[list[str]]:
    """The sets of files that may hold a folder's weights, in the order that `transformers` tries."""
    if (folder / "adapter_config.json").exists():
        return [["adapter_model.safetensors"]]
    found = []
    for name in ("model.safetensors", "pytorch_model.bin"):
        found.append([name])
        if (index := folder / f"{name}.index.json").exists():
            found.append(sorted(set(read_json(index)["weight_map"].values())))
    return found


def weight_files(folder: Path) -> list[Path]:
    for names in layouts(folder):
        if all((folder / name).exists() for name in names):
            return [folder / name for name in names]
    return []


def digest(paths: list[Path]) -> str:
    return digest_once(
        tuple((path, path.stat().st_ctime_ns, path.stat().st_size) for path in paths)
    )


@cache
def digest_once(versions: tuple[tuple[Path, int, int], ...]) -> str:
    hasher = xxhash.xxh3_64()
    for path, _, _ in versions:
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
        raise UserError(
            f"{folder} has format {info['format']}, and this version reads up to {FORMAT}; upgrade vlm-ddp"
        )
    return info


def load(
    stored: ModelFiles,
    dtype: torch.dtype | str = "auto",
    kind: Any = None,
    optional: tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """The `transformers` model. In the stored precision its tensors are only mapped from the files, not copied."""
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    sees = "vision_config" in read_json(stored.folder / "config.json")
    try:
        net, report = (
            kind or (AutoModelForImageTextToText if sees else AutoModelForCausalLM)
        ).from_pretrained(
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
        if hasattr(
            module, "scalar_embed_scale"
        ):  # Gemma rounds it to the stored precision, which a save changes
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    missing = [name for name in report["missing_keys"] if not name.startswith(optional)]
    refuse_missing(stored.name, [*missing, *(key for key, *_ in report["mismatched_keys"])])
    return net


def grow_vocabulary(net: Any, rows: int) -> None:
    """New tokens start as the mean of the old ones, so they are never the likeliest before training."""
    old = len(net.get_input_embeddings().weight)
    if rows > old:
        net.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (net.get_input_embeddings(), net.get_output_embeddings()):
            layer.weight.data[old:] = layer.weight.data[:old].float().mean(0)


def save(
    net: Any,
    tensors: dict[str, torch.Tensor],
    folder: Path,
    info: dict[str, Any],
    dtype: torch.dtype = torch.float32,
) -> None:
    """The config names `dtype`, or loading would round trained weights to the precision of a frozen first one."""
    net.generation_config = greedy_decoding(net, info.get("max_new_tokens", 128))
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
    head = {
        name.removeprefix(f"{HEAD}."): tensor
        for name, tensor in tensors.items()
        if name.startswith(f"{HEAD}.")
    }
    if head:
        save_file(head, folder / f"{HEAD}.safetensors")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{HEAD}.")}


def greedy_decoding(net: Any, max_new_tokens: int) -> Any:
    """So that a plain `generate` answers as validation did, without the base model's beams, sampling or n-gram ban."""
    from transformers import GenerationConfig

    settings = {
        name: getattr(net.generation_config, name)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    if net.config.is_encoder_decoder:
        start, bos = (
            net.config.text_config.decoder_start_token_id,
            net.config.text_config.bos_token_id,
        )
        settings |= {
            "decoder_start_token_id": start,
            "forced_bos_token_id": bos,
            "bad_words_ids": [[bos, bos]],
        }
    return GenerationConfig(**settings, max_new_tokens=max_new_tokens)


def refuse_missing(name: str, tensors: list[str]) -> None:
    if tensors:
        raise UserError(
            f"{name} doesn't fit its model: {len(tensors)} tensors are missing, unknown or of another shape, "
            f"such as {', '.join(sorted(tensors)[:3])}"
        )
