"""A small recipe on the `transformers` Trainer: `python recipe_peer.py JOB.json`.

It imports nothing of ours, but has the same examples, weights that train, resolution, batch,
schedule and precision. It validates at the start and after each epoch, and saves after each epoch.
"""

import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image, ImageOps

Job = SimpleNamespace
type Rows = list[dict[str, Any]]
type Images = list[list[Image.Image]]  # for each row
PADDED = {"padding": True, "padding_side": "right", "return_tensors": "pt"}


def scores(rows: Rows) -> torch.Tensor:
    return torch.tensor([list(map(float, row["answers"])) for row in rows])


class Scorer(torch.nn.Module):
    def __init__(self, net: Any, job: Job) -> None:
        super().__init__()
        self.body = net.model
        self.head = torch.nn.Linear(net.lm_head.in_features, len(job.scores))
        self.head.bias.data = scores(job.train).mean(0)

    def forward(self, labels: torch.Tensor, **inputs: Any) -> dict[str, torch.Tensor]:
        hidden = self.body(**inputs, use_cache=False).last_hidden_state
        real = inputs["attention_mask"][..., None]
        pooled = (hidden * real).sum(1) / real.sum(1)
        return {"loss": F.mse_loss(self.head(pooled).float(), labels)}


def load(job: Job) -> Any:
    auto = (
        hf.AutoModelForCausalLM if job.task == "text_to_video" else hf.AutoModelForImageTextToText
    )
    config = hf.AutoConfig.from_pretrained(job.model)
    if job.dropout is not None:
        for name in config.sub_configs:
            part = getattr(config, name)
            for key in part.to_dict():
                if key.endswith(("dropout", "pdrop", "drop_path_rate")):
                    setattr(part, key, job.dropout)
    config.get_text_config().use_cache = False
    net = auto.from_pretrained(job.model, config=config, dtype=torch.float32)
    if job.use_lora:
        import peft

        targets = sorted({name.partition(".lora_")[0] for name in job.trained if ".lora_" in name})
        options = {
            "use_rslora": True,
            "init_lora_weights": "gaussian",
            "lora_dropout": job.lora_dropout,
        }
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=8, lora_alpha=8, target_modules=targets, **options), net
        )
    for name, parameter in net.named_parameters():
        if name not in job.trained:
            parameter.requires_grad_(False)
            if job.precision == "bf16":
                parameter.data = parameter.data.bfloat16()
    return Scorer(net, job) if job.task == "video_score" else net


def collate_tokens(job: Job, batch: Rows) -> dict[str, Any]:
    ids = torch.tensor([row["tokens"] for row in batch])
    return {
        "input_ids": ids,
        "labels": ids.where(torch.arange(ids.shape[1]) >= job.layout[0], -100),
    }


def open_image(job: Job, path: str) -> Image.Image:
    image = Image.open(path).convert("RGB")
    if job.image_fit == "pad":
        side = max(image.size)
        return ImageOps.pad(image, (side, side), color=(127, 127, 127))
    return image


def collate(job: Job, processor: Any, batch: Rows) -> dict[str, Any]:
    images = [[open_image(job, path) for path in row["images"]] for row in batch]
    if not processor.chat_template:
        return collate_florence(processor, batch, images)
    if job.task == "video_score":
        return collate_clips(processor, batch, images)
    return collate_chat(processor, batch, images)


def collate_florence(processor: Any, batch: Rows, images: Images) -> dict[str, Any]:
    prompts = []
    for row in batch:
        names_its_task = row["question"].startswith("<")
        prompts.append(row["question"] if names_its_task else "<VQA>" + row["question"])
    labels = processor.tokenizer([row["answers"][0] for row in batch], **PADDED)
    inputs = processor(text=prompts, images=[row_images[0] for row_images in images], **PADDED)
    return dict(inputs, labels=labels["input_ids"].where(labels["attention_mask"].bool(), -100))


def chat_prompt(processor: Any, row: dict[str, Any], kind: str) -> str:
    content = [{"type": "text", "text": row["question"]}]
    if row["images"]:
        content.insert(0, {"type": kind})
    messages = [{"role": "user", "content": content}]
    return processor.apply_chat_template(messages, add_generation_prompt=True)


def collate_clips(processor: Any, batch: Rows, clips: Images) -> dict[str, Any]:
    prompts = [chat_prompt(processor, row, "video") for row in batch]
    notes = [
        {"total_num_frames": count, "fps": 1, "frames_indices": range(count), "duration": count}
        for count in map(len, clips)
    ]
    inputs = processor(
        text=prompts, videos=clips, video_metadata=notes, do_sample_frames=False, **PADDED
    )
    return dict(inputs, labels=scores(batch))


def collate_chat(processor: Any, batch: Rows, images: Images) -> dict[str, Any]:
    prompts = [chat_prompt(processor, row, "image") for row in batch]
    answers = [f" {row['answers'][0]}{processor.tokenizer.eos_token}" for row in batch]
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    inputs = processor(text=texts, images=images if any(images) else None, **PADDED)

    answer_ids = processor.tokenizer(answers, add_special_tokens=False)["input_ids"]
    ends = inputs["attention_mask"].sum(1, keepdim=True)
    starts = ends - torch.tensor([[len(ids)] for ids in answer_ids])
    places = torch.arange(inputs["input_ids"].shape[1])
    in_answer = (places >= starts) & (places < ends)
    return dict(inputs, labels=inputs["input_ids"].where(in_answer, -100))


def main(job: Job) -> None:
    hf.set_seed(job.seed)
    run = Path(job.output, "run")  # as ours is named
    arguments = hf.TrainingArguments(
        output_dir=str(run),
        seed=job.seed,
        num_train_epochs=job.epochs,
        per_device_train_batch_size=job.batch_size,
        per_device_eval_batch_size=job.batch_size,
        learning_rate=job.lr,
        lr_scheduler_type=job.schedule,
        warmup_steps=job.warmup_ratio,
        weight_decay=job.weight_decay,
        optim="adamw_torch_fused",
        adam_epsilon=1e-6,
        adam_beta2=job.betas[1],
        bf16=job.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        eval_strategy="epoch",
        eval_on_start=True,
        prediction_loss_only=True,
        save_strategy="epoch",
        remove_unused_columns=False,
        label_names=["labels"],
        report_to="none",
    )
    if job.task == "text_to_video":
        collator = partial(collate_tokens, job)
    else:
        collator = partial(collate, job, hf.AutoProcessor.from_pretrained(job.processor))
    trainer = hf.Trainer(load(job), arguments, collator, job.train, job.validation)
    trainer.train()
    history = {key: value for row in trainer.state.log_history for key, value in row.items()}
    losses = {f"{name}_val_loss": history[f"eval_{name}_loss"] for name in job.validation}
    (run / "final_metrics.json").write_text(json.dumps(losses))
    if torch.cuda.is_available():
        figures = {"peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9}
        (run / "benchmark.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(Job(**json.loads(Path(sys.argv[1]).read_text())))
