"""One job on another trainer: `python peers.py TRAINER JOB.json`. It imports nothing of ours.

Each trainer gets fused AdamW, and the job's precision, activation checkpointing, attention kernel
and loader workers. TRL refuses packing for images, and ms-swift's needs FlashAttention, so neither
packs.
"""

import json
import os
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
CANDIDATES = 8  # in GRPO
Job = SimpleNamespace


def rows(job: Job, split: str) -> Any:
    lines = map(json.loads, Path(job.data, f"{split}.jsonl").read_text().splitlines())
    return [
        {
            "image": str(Path(job.data, r["image"])),
            "question": r["question"],
            "answer": r["answers"][0],
        }
        for r in lines
    ]


def load(job: Job) -> tuple[Any, Any]:
    """Frozen weights in bf16 and trained ones in float32, as ours."""
    from transformers import AutoModelForImageTextToText, AutoProcessor, set_seed

    set_seed(job.seed)
    dtype = torch.bfloat16 if job.lora and job.precision == "bf16" else torch.float32
    model = AutoModelForImageTextToText.from_pretrained(
        job.model, dtype=dtype, attn_implementation=job.attention
    )
    return model, AutoProcessor.from_pretrained(job.model)


LORA_TARGETS = r".*(text_model|language_model)\..*\.(\w+_proj|in_proj_\w+|fc1|fc2)"


def with_lora(job: Job, model: Any) -> Any:
    if not job.lora:
        return model
    from peft import LoraConfig, get_peft_model

    options: dict[str, Any] = {
        "use_rslora": True,
        "init_lora_weights": "gaussian",
        "target_modules": LORA_TARGETS,
    }
    return get_peft_model(model, LoraConfig(r=8, lora_alpha=8, lora_dropout=0.05, **options))


def validation_batch(job: Job) -> int:
    return 8 if job.batch > 1 else 1  # a large vocabulary's logits take a gigabyte a question


def arguments(job: Job) -> dict[str, Any]:
    return {
        "output_dir": job.output,
        "num_train_epochs": job.epochs,
        "per_device_train_batch_size": job.batch,
        "per_device_eval_batch_size": validation_batch(job),
        "gradient_accumulation_steps": 8 // job.batch,
        "learning_rate": job.lr,
        "lr_scheduler_type": "linear",
        "optim": "adamw_torch_fused",
        "adam_epsilon": 1e-6,
        "adam_beta2": 0.999,
        "weight_decay": 0.0,
        "bf16": job.precision == "bf16",
        "use_cpu": not CUDA,
        "gradient_checkpointing": job.checkpointing,
        "dataloader_num_workers": job.workers,
        "eval_strategy": "epoch",
        "eval_on_start": True,
        "save_strategy": "epoch",
        "report_to": "none",
        "seed": job.seed,
    }


def user_turn(row: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
    ]


def answer_text(processor: Any, row: dict[str, str]) -> str:
    if "Qwen" in type(processor).__name__:
        return f"{row['answer']}<|im_end|>"
    return f" {row['answer']}<end_of_utterance>"


def prompts(processor: Any, batch: list[dict[str, str]], answers: bool, **options: Any) -> Any:
    images = [Image.open(row["image"]).convert("RGB") for row in batch]
    if not processor.chat_template:  # Florence-2
        return processor(
            text=["<VQA>" + row["question"] for row in batch],
            images=images,
            padding=True,
            return_tensors="pt",
        )
    texts = []
    for row in batch:
        text = processor.apply_chat_template(user_turn(row), add_generation_prompt=True)
        if answers:
            text += answer_text(processor, row)
        texts.append(text)
    return processor(
        text=texts,
        images=[[image] for image in images],
        padding=True,
        return_tensors="pt",
        **options,
    )


def collate(processor: Any, batch: list[dict[str, str]]) -> dict[str, torch.Tensor]:
    inputs = dict(prompts(processor, batch, answers=True, padding_side="right"))
    tokenizer = processor.tokenizer
    if not processor.chat_template:
        labels = tokenizer([row["answer"] for row in batch], padding=True, return_tensors="pt")
        return inputs | {"labels": labels["input_ids"].where(labels["attention_mask"].bool(), -100)}
    labels = torch.full_like(inputs["input_ids"], -100)
    for n, row in enumerate(batch):
        end = int(inputs["attention_mask"][n].sum())
        answer = answer_text(processor, row)
        start = end - len(tokenizer(answer, add_special_tokens=False)["input_ids"])
        labels[n, start:end] = inputs["input_ids"][n, start:end]
    return inputs | {"labels": labels}


def plain(job: Job) -> None:
    """A loop like the original Florence-2 script, with bf16 and no padding in the loss."""
    model, processor = load(job)
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = with_lora(job, model).to(DEVICE)
    if job.checkpointing:  # or the backward pass would go through the frozen tower
        model.disable_input_require_grads()

    def loader(split: str, size: int) -> Any:
        options = {"shuffle": split == "train", "num_workers": job.workers, "pin_memory": CUDA}
        return torch.utils.data.DataLoader(
            rows(job, split), size, collate_fn=lambda b: collate(processor, b), **options
        )

    def loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=job.precision == "bf16"):
            inputs = {key: value.to(DEVICE) for key, value in batch.items()}
            return model(**inputs, use_cache=False).loss

    def validate() -> None:
        model.eval()
        with torch.no_grad():
            losses = [loss(batch) for batch in loader("validation", validation_batch(job))]
        print("validation loss", torch.stack(losses).mean().item())
        model.train()

    def save() -> None:
        folder = Path(job.output, f"checkpoint-{step}")
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")

    batches = loader("train", job.batch)
    passes = 8 // job.batch
    step = 0
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, job.lr, eps=1e-6, weight_decay=0, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(
        optimizer, 1, 0, job.epochs * len(batches) // passes
    )
    validate()
    for _ in range(job.epochs):
        for n, batch in enumerate(batches, 1):
            (loss(batch) / passes).backward()
            if n % passes == 0:
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step += 1
        validate()
        save()


def trainer(job: Job) -> None:
    from transformers import Trainer, TrainingArguments

    model, processor = load(job)
    Trainer(
        with_lora(job, model),
        TrainingArguments(**arguments(job), remove_unused_columns=False, label_names=["labels"]),
        data_collator=lambda batch: collate(processor, batch),
        train_dataset=rows(job, "train"),
        eval_dataset=rows(job, "validation"),
        processing_class=processor,
    ).train()


def trl_dataset(job: Job, split: str) -> Any:
    import datasets

    lines = []
    for row in map(json.loads, Path(job.data, f"{split}.jsonl").read_text().splitlines()):
        line = {
            "images": [str(Path(job.data, row["image"]))],
            "prompt": [{"role": "user", "content": row["question"]}],
        }
        if job.kind == "sft":
            line["completion"] = [{"role": "assistant", "content": row["answers"][0]}]
        if job.kind == "dpo":
            for side in ("chosen", "rejected"):
                line[side] = [{"role": "assistant", "content": row[side]}]
        lines.append(line)
    return datasets.Dataset.from_list(lines).cast_column("images", datasets.List(datasets.Image()))


def trl(job: Job) -> None:
    from trl import SFTConfig, SFTTrainer

    model, processor = load(job)
    SFTTrainer(
        with_lora(job, model),
        SFTConfig(**arguments(job), max_length=None),
        train_dataset=trl_dataset(job, "train"),
        eval_dataset=trl_dataset(job, "validation"),
        processing_class=processor,
    ).train()


def checksum(prediction: str, row: Any = None) -> float:
    """The reward of both trainers. A group's rewards differ, so we skip none that TRL computes."""
    return zlib.crc32(prediction.strip().encode()) / 2**32


def rewards(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [checksum(messages[0]["content"]) for messages in completions]


def trl_preferences(job: Job) -> float:
    """DPO or GRPO, with no validation and no dropout, as ours. Returns the loop's seconds."""
    import trl

    model, processor = load(job)
    options = arguments(job)
    options.update(eval_strategy="no", eval_on_start=False)
    options.update(gradient_accumulation_steps=1, disable_dropout=True)
    shared = {"train_dataset": trl_dataset(job, "train"), "processing_class": processor}
    if job.kind == "dpo":
        config = trl.DPOConfig(**options, max_length=None)
        trainer = trl.DPOTrainer(with_lora(job, model), args=config, **shared)
    else:
        passes = 1 if CUDA else job.batch  # a whole step would take 10 GB of main memory
        options["gradient_accumulation_steps"] = passes
        options["per_device_train_batch_size"] = job.batch * CANDIDATES // passes
        config = trl.GRPOConfig(
            **options,
            num_generations=CANDIDATES,
            max_completion_length=job.max_new_tokens,
            generation_kwargs={"suppress_tokens": [model.config.image_token_id]},
        )
        trainer = trl.GRPOTrainer(with_lora(job, model), rewards, config, **shared)
    return trainer.train().metrics["train_runtime"]


def swift(job: Job) -> None:
    """Its Idefics3 template has the 8B model's token ids built in, so SmolVLM gets its own."""
    os.environ["USE_HF"] = "1"
    from swift import SftArguments, sft_main
    from swift.template import Template, TemplateMeta, register_template

    class SmolVLM(Template):
        placeholder_tokens = ["<image>"]  # noqa: RUF012

        def _encode(self, inputs: Any) -> dict[str, Any]:
            encoded = super()._encode(inputs)
            image = self.processor(
                text="<image>", images=inputs.images, return_tensors="pt", add_special_tokens=False
            )
            tokens = image["input_ids"][0].tolist()
            at = encoded["input_ids"].index(self.processor.image_token_id)
            encoded["input_ids"][at : at + 1] = tokens
            encoded["labels"][at : at + 1] = [-100] * len(tokens)
            return encoded | {"pixel_values": image["pixel_values"][0], "loss_scale": None}

        def _data_collator(self, batch: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
            tiles = torch.nn.utils.rnn.pad_sequence(
                [line.pop("pixel_values") for line in batch], batch_first=True
            )
            return super()._data_collator(batch, **options) | {"pixel_values": tiles}

    end = "<end_of_utterance>"
    prompt = ["User:{{QUERY}}" + end + "\nAssistant: "]
    register_template(
        TemplateMeta("smolvlm", ["<|im_start|>"], prompt, [end + "\n"], [end], template_cls=SmolVLM)
    )
    for split in ("train", "validation"):
        with Path(job.output, f"{split}.jsonl").open("w") as file:
            for row in rows(job, split):
                messages = [
                    {"role": "user", "content": "<image>" + row["question"]},
                    {"role": "assistant", "content": row["answer"]},
                ]
                print(json.dumps({"messages": messages, "images": [row["image"]]}), file=file)
    lora = {
        "target_regex": LORA_TARGETS,
        "lora_rank": 8,
        "lora_alpha": 8,
        "use_rslora": True,
        "init_weights": "gaussian",
    }
    sft_main(
        SftArguments(
            **arguments(job) | {"report_to": ["none"]},
            **(lora if job.lora else {"freeze_vit": False, "freeze_aligner": False}),
            model=job.model,
            model_type="idefics3",
            template="smolvlm",
            tuner_type="lora" if job.lora else "full",
            torch_dtype="bfloat16" if job.lora and job.precision == "bf16" else "float32",
            attn_impl=job.attention,
            dataset=[f"{job.output}/train.jsonl"],
            val_dataset=[f"{job.output}/validation.jsonl"],
            vit_gradient_checkpointing=False,
            add_version=False,
            check_model=False,
            max_length=8192,
        )
    )


def generate(job: Job) -> None:
    """Batched `generate` on the validation split, the usual way to evaluate."""
    model, processor = load(job)
    model = model.to(DEVICE).eval()
    lines = rows(job, "validation")
    decoding = {"max_new_tokens": job.max_new_tokens, "do_sample": False}
    answers = []
    for start in range(0, len(lines), job.batch):
        batch = lines[start : start + job.batch]
        inputs = prompts(processor, batch, answers=False, padding_side="left").to(DEVICE)
        output = model.generate(**inputs.to(model.dtype), **decoding)
        answers += processor.batch_decode(
            output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
    Path(job.output, "predictions.jsonl").write_text(
        "".join(json.dumps({"prediction": a.strip()}) + "\n" for a in answers)
    )


def main(name: str, job: Job) -> None:
    peers = {"plain": plain, "trainer": trainer, "trl": trl, "swift": swift, "generate": generate}
    figures = {}
    if job.kind in ("dpo", "grpo"):
        figures["seconds"] = trl_preferences(job)
    else:
        peers[name](job)
    if CUDA:
        figures["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
    Path(job.output, "benchmark.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], Job(**json.loads(Path(sys.argv[2]).read_text())))
