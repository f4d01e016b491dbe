"""Find a model's files, and load them whole or not at all."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vlm_ddp.inputs import chat_defaults
from vlm_ddp.nets import families
from vlm_ddp.nets.loading import downloads, expert_layout, microsoft_layout, mixed_precision
from vlm_ddp.nets.loading.downloads import SMALL_FILES, digest, weight_files
from vlm_ddp.parallel import machine
from vlm_ddp.util import checkpoint_format, storage
from vlm_ddp.util.checkpoint_format import INFO, KEPT_BASE, STATE, read_info, read_json
from vlm_ddp.util.checkpoint_info import Info
from vlm_ddp.util.console import log
from vlm_ddp.util.errors import UserError, first_line

HEAD = "task_head"  # a task's own output layer: its name in the model, and that of its file


@dataclass
class ModelFiles:
    """A model on the Hub or in a folder."""

    name: str  # the Hub id, or the folder's absolute path
    folder: Path  # in the native layout
    base: ModelFiles | None = None  # if this is an adapter
    info: Info = field(default_factory=Info)
    converted: bool = False  # `folder` was made in the cache, and can be made again from `name`
    revision: str | None = None  # the commit on the Hub
    loaded_from: Path | None = None  # see `share_among_ranks`

    @property
    def root(self) -> ModelFiles:
        return self.base or self

    @property
    def loadable_name(self) -> str:
        """What plain `transformers` needs to load this."""
        return str(self.folder) if self.converted else self.name

    @property
    def public_name(self) -> str:
        return Path(self.name).name if Path(self.name).is_absolute() else self.name

    @property
    def answers_in_text(self) -> bool:
        """It has no head for scores, and no tokenizer of clips."""
        return not any(self.folder.glob("task_*")) and families.takes_images(self.config())

    def precision(self, wanted: str) -> str:
        """For a value of --precision. `auto` must not pick a format in which this overflows."""
        if wanted == "auto" and self.config().model_type in families.OVERFLOW_FP16:
            return machine.AUTO_WITHOUT_FP16
        return wanted

    def share_among_ranks(self) -> None:
        """Weights that `transformers` changes as it loads them are not mapped from their files."""
        if expert_layout.is_published(self.folder, self.config()):
            self.loaded_from = expert_layout.as_held(self.folder)

    def with_base(self) -> list[ModelFiles]:
        return [self, self.base] if self.base else [self]

    def continued_in(self, checkpoint: Path, is_adapter: bool) -> ModelFiles:
        base = self.root if is_adapter else None
        return ModelFiles(str(checkpoint), checkpoint, base, read_info(checkpoint))

    def config(self) -> hf.PretrainedConfig:
        try:
            return hf.AutoConfig.from_pretrained(self.root.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"can't read the model {self.root.name}: {first_line(error)}") from None

    def processor(self) -> hf.ProcessorMixin:
        has_its_own = any(self.folder.glob("*processor_config.json"))
        folder = self.folder if has_its_own else self.root.folder
        try:
            processor = hf.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            message = f"can't load the processor of {self.name}: {first_line(error)}"
            raise UserError(message) from None
        move_image_settings(processor)
        if getattr(processor, "chat_template", None):
            processor.chat_template = chat_defaults.removed(processor.chat_template)
        return processor

    def download(self) -> None:
        """Fetch the weights, which `locate` leaves until the data has been checked."""
        for part in self.with_base():
            if not part.converted and not Path(part.name).is_dir():
                downloads.fetch_weights(part.name, part.revision, part.folder)
            if not weight_files(part.folder):
                raise UserError(
                    f"{part.name} holds no weights: no model.safetensors and no pytorch_model.bin"
                )
        expected = self.expected_base()
        if self.base and expected and not self.base.has_weights(expected):
            raise UserError(
                f"{self.name} is an adapter for other weights than {self.base.name} holds now. Put "
                "the earlier ones back, or name their place as base_model_name_or_path in "
                "adapter_config.json"
            )

    def expected_base(self) -> str | None:
        """The checksum of the weights that this adapter was trained on, if it is known."""
        if self.info.format != 1 or not (self.folder / STATE).exists():
            return self.info.base_weights
        # Format 1 has only that of all that its run started from, which may have been an adapter.
        state = read_json(self.folder / STATE)
        started_from = str(state["settings"]["model"])
        if self.info.trained_from in (started_from, Path(started_from).name):
            return str(state["identity"]["model"]).removeprefix("weights ")
        return None

    def has_weights(self, checksum: str) -> bool:
        if checksum == self.fingerprint():
            return True
        # Format 1 summed up every file of tensors in the folder, also those that are never loaded.
        return checksum == digest(sorted(self.folder.glob("*.safetensors")))

    def fingerprint(self) -> str:
        return digest([file for part in self.with_base() for file in weight_files(part.folder)])


def move_image_settings(processor: hf.ProcessorMixin) -> None:
    """A processor that was loaded with, say, `size=` saves that among its tokenizer's settings.

    From there it overrules the image processor's own in every call, and so it would our flags.
    """
    settings = getattr(getattr(processor, "tokenizer", None), "init_kwargs", {})
    moved: set[str] = set()
    for name in ("image_processor", "video_processor"):
        part = getattr(processor, name, None)
        if part is None:
            continue
        values = {
            key: settings[key] for key in part.valid_kwargs.__annotations__ if key in settings
        }
        if values:
            setattr(processor, name, type(part).from_dict(part.to_dict(), **values))
            moved |= values.keys()
    for key in moved:
        del settings[key]


def find_processor(name: str, config: hf.PretrainedConfig) -> hf.ProcessorMixin:
    """`--processor`: a folder or Hub id that needs to hold no model."""
    folder = Path(name) if Path(name).is_dir() else downloads.fetch(name, SMALL_FILES)
    processor = ModelFiles(name, folder).processor()
    if getattr(processor, "image_token_id", None) != config.image_token_id:
        raise UserError(
            f"--processor {name} doesn't fit this model, whose image token is "
            f"{config.image_token_id}"
        )
    return processor


def locate(name: str, revision: str | None = None) -> ModelFiles:
    """Everything but the weights. A run's folder stands for its best checkpoint."""
    if name.startswith("random:"):
        from vlm_ddp.nets import random_models  # imports every family's classes

        return ModelFiles(name, random_models.small(name.removeprefix("random:")), converted=True)
    if Path(name).is_dir():
        folder = (checkpoint_format.best(Path(name)) or Path(name)).resolve()
        files = ModelFiles(str(folder), folder)
    elif name.count("/") > 1 or name.startswith((".", "/", "~")) or Path(name).exists():
        raise UserError(f"the model {name} is not a folder")
    else:
        folder = downloads.fetch(name, SMALL_FILES, revision)
        files = ModelFiles(name, folder, revision=folder.name)  # a later commit changes nothing
    files.info = read_info(folder)

    if (folder / "adapter_config.json").exists():
        files.base = locate_base(files)
    elif not (folder / "config.json").exists():
        raise UserError(f"{files.name} is not a model: it has no config.json")
    elif microsoft_layout.matches(read_json(folder / "config.json")):
        return in_native_layout(files)
    return files


def locate_base(adapter: ModelFiles) -> ModelFiles:
    config = read_json(adapter.folder / "adapter_config.json")
    name = str(adapter.info.base_model or config.get("base_model_name_or_path"))
    kept = adapter.folder.parent / KEPT_BASE
    if Path(name).name == KEPT_BASE and (kept / INFO).exists():
        name = str(kept)  # the run's folder may have moved
    try:
        return locate(name, config.get("revision"))
    except UserError as error:
        message = f"{adapter.name} is an adapter, and its base model is missing: {error}"
        raise UserError(message) from None


def in_native_layout(original: ModelFiles) -> ModelFiles:
    original.download()
    weights = weight_files(original.folder)

    def convert(target: Path) -> None:
        log.info(f"Converting {original.name} to the native Florence-2 layout.")
        microsoft_layout.convert(original.folder, weights, target)

    key = digest(
        [*weights, *sorted(original.folder.glob("*.json")), Path(microsoft_layout.__file__)]
    )
    folder = storage.cached_folder("converted", key.encode(), convert)
    return ModelFiles(original.name, folder, converted=True, revision=original.revision)


def auto_class(config: hf.PretrainedConfig) -> Any:
    takes_images = families.takes_images(config)
    return hf.AutoModelForImageTextToText if takes_images else hf.AutoModelForCausalLM


def load(
    files: ModelFiles,
    dtype: torch.dtype | str = "auto",
    kind: Any = None,  # an Auto class of `transformers`
    optional: tuple[str, ...] = (),  # beginnings of the names of tensors that may be missing
    **options: Any,
) -> hf.PreTrainedModel:
    """In the stored precision, its tensors are only mapped from the files, not copied."""
    kind = kind or auto_class(files.config())
    is_ours = dtype == "auto" and files.info.format and "quantization_config" not in options
    narrow = mixed_precision.narrow_dtype(files.folder) if is_ours else None
    if narrow:
        net = load(files, narrow, kind, optional, **options)
        if mixed_precision.restore_float32(net, files.folder):
            return net
    try:
        net, report = kind.from_pretrained(
            files.loaded_from or files.folder,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported below, by name
            **options,
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"can't load the weights of {files.name}: {first_line(error)}") from None
    for module in net.modules():
        # Gemma rounds this to the stored precision, which a save changes.
        if hasattr(module, "scalar_embed_scale"):
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    missing = [name for name in report["missing_keys"] if not name.startswith(optional)]
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    refuse_missing(files.name, missing + misshapen)
    net.unloaded = unloaded_tensors(net, files.folder)
    return net


def unloaded_tensors(net: hf.PreTrainedModel, folder: Path) -> dict[str, Tensor]:
    """Those that the model's class passes over, such as Qwen3.5's layer for speculative decoding.

    A server may need them, so `save` writes them again.
    """
    patterns = net._keys_to_ignore_on_load_unexpected or ()
    loaded = net.state_dict()
    tensors = {}
    for file in weight_files(folder):
        if file.suffix != ".safetensors":
            continue
        with safe_open(file, "pt") as stored:
            for name in set(stored.keys()) - loaded.keys():
                if any(re.search(pattern, name) for pattern in patterns):
                    tensors[name] = stored.get_tensor(name)
    return tensors


def grow_vocabulary(net: hf.PreTrainedModel, rows: int) -> None:
    """New tokens start as the mean of the old ones, so untrained they are never the likeliest."""
    old = len(net.get_input_embeddings().weight)
    if rows > old:
        net.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (net.get_input_embeddings(), net.get_output_embeddings()):
            layer.weight.data[old:] = layer.weight.data[:old].float().mean(0)


def save(
    net: hf.PreTrainedModel,
    tensors: dict[str, Tensor],
    folder: Path,
    info: Info,
    dtype: torch.dtype = torch.float32,
) -> None:
    net.generation_config = greedy_decoding(net, info.max_new_tokens or 128)
    net.save_pretrained(folder, state_dict=getattr(net, "unloaded", {}) | tensors)
    # Without a dtype here, loading would round trained weights to that of a frozen first one.
    config = copy.deepcopy(net.config)
    for part in configs(config):
        part.dtype = dtype
    config.save_pretrained(folder)


def configs(config: hf.PretrainedConfig) -> list[hf.PretrainedConfig]:
    """A model's config, and those of its towers."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return [config, *(part for part in parts if part is not None)]


def save_head(tensors: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """No `transformers` class knows the head, so it gets its own file.

    Returns the other tensors.
    """
    head, others = {}, {}
    for name, tensor in tensors.items():
        if name.startswith(f"{HEAD}."):
            head[name.removeprefix(f"{HEAD}.")] = tensor
        else:
            others[name] = tensor
    if head:
        save_file(head, folder / f"{HEAD}.safetensors")
    return others


def greedy_decoding(net: hf.PreTrainedModel, max_new_tokens: int) -> hf.GenerationConfig:
    """So that a plain `generate` answers as validation did: no beams, sampling or n-gram ban."""
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    settings = {name: getattr(net.generation_config, name) for name in names}
    if net.config.is_encoder_decoder:
        settings["decoder_start_token_id"] = net.generation_config.decoder_start_token_id
    if net.config.model_type == "florence2":
        bos = net.config.text_config.bos_token_id
        settings["decoder_start_token_id"] = net.config.text_config.decoder_start_token_id
        settings |= {"forced_bos_token_id": bos, "bad_words_ids": [[bos, bos]]}
    return hf.GenerationConfig(**settings, max_new_tokens=max_new_tokens)


def refuse_missing(name: str, tensors: list[str]) -> None:
    if tensors:
        raise UserError(
            f"{name} doesn't fit its model: {len(tensors)} tensors are missing, unknown or of "
            f"another shape, such as {', '.join(sorted(tensors)[:3])}"
        )
