"""A small recipe on the `transformers` Trainer: `python recipe_peer.py JOB.json`. It imports
nothing of ours.

It has the same examples, weights that train, resolution, batch, schedule and precision. It
validates at the start and
after each epoch, and saves after each epoch.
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
Rows = list[dict[str, Any]]


class Scorer(torch.nn.Module):
    def __init__(self, net: Any, job: Job) -> None:
        super().__init__()
        self.body, self.head = net.model, torch.nn.Linear(net.lm_head.in_features, len(job.scores))
        self.head.bias.data = torch.tensor(
            [list(map(float, row["answers"])) for row in job.train]
        ).mean(0)

    def forward(self, labels: torch.Tensor, **inputs: Any) -> dict[str, torch.Tensor]:
        hidden, real = (
            self.body(**inputs, use_cache=False).last_hidden_state,
            inputs["attention_mask"][..., None],
        )
        return {"loss": F.mse_loss(self.head((hidden * real).sum(1) / real.sum(1)).float(), labels)}


def load(job: Job) -> Any:
    auto = (
        hf.AutoModelForCausalLM if job.task == "text_to_video" else hf.AutoModelForImageTextToText
    )
    config = hf.AutoConfig.from_pretrained(job.model)
    for part in (getattr(config, name) for name in config.sub_configs if job.dropout is not None):
        part.update(
            {
                key: job.dropout
                for key in part.to_dict()
                if key.endswith(("dropout", "pdrop", "drop_path_rate"))
            }
        )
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
            parameter.requires_grad_(False).data = parameter.data.bfloat16()
    return Scorer(net, job) if job.task == "video_score" else net


def collate_tokens(job: Job, batch: Rows) -> dict[str, Any]:
    ids = torch.tensor([row["tokens"] for row in batch])
    return {
        "input_ids": ids,
        "labels": ids.where(torch.arange(ids.shape[1]) >= job.layout[0], -100),
    }


def collate(job: Job, processor: Any, batch: Rows) -> dict[str, Any]:
    images = [[Image.open(path).convert("RGB") for path in row["images"]] for row in batch]
    if job.image_fit == "pad":
        images = [
            [ImageOps.pad(image, (max(image.size),) * 2, color=(127,) * 3) for image in own]
            for own in images
        ]
    padded = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
    if not processor.chat_template:  # Florence-2
        prompts = [
            "<VQA>" * (not row["question"].startswith("<")) + row["question"] for row in batch
        ]
        labels = processor.tokenizer([row["answers"][0] for row in batch], **padded)
        inputs = processor(text=prompts, images=[own[0] for own in images], **padded)
        return dict(inputs, labels=labels["input_ids"].where(labels["attention_mask"].bool(), -100))

    kind = "video" if job.task == "video_score" else "image"
    contents = [
        [{"type": kind}] * bool(row["images"]) + [{"type": "text", "text": row["question"]}]
        for row in batch
    ]
    prompts = [
        processor.apply_chat_template(
            [{"role": "user", "content": own}], add_generation_prompt=True
        )
        for own in contents
    ]
    if kind == "video":
        notes = [
            {
                "total_num_frames": len(own),
                "fps": 1,
                "frames_indices": range(len(own)),
                "duration": len(own),
            }
            for own in images
        ]
        inputs = processor(
            text=prompts, videos=images, video_metadata=notes, do_sample_frames=False, **padded
        )
        return dict(
            inputs, labels=torch.tensor([list(map(float, row["answers"])) for row in batch])
        )
    answers = [f" {row['answers'][0]}{processor.tokenizer.eos_token}" for row in batch]
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    inputs = processor(text=texts, images=images if any(images) else None, **padded)
    ends = inputs["attention_mask"].sum(1, keepdim=True)
    lengths = torch.tensor(
        [[len(ids)] for ids in processor.tokenizer(answers, add_special_tokens=False)["input_ids"]]
    )
    places = torch.arange(inputs["input_ids"].shape[1])
    return dict(
        inputs, labels=inputs["input_ids"].where((places >= ends - lengths) & (places < ends), -100)
    )


def main(job: Job) -> None:
    hf.set_seed(job.seed)
    arguments = hf.TrainingArguments(
        output_dir=job.output,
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
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        eval_strategy="epoch",
        eval_on_start=True,
        prediction_loss_only=True,
        save_strategy="epoch",
        remove_unused_columns=False,
        label_names=["labels"],
        report_to="none",
    )
    tokens = job.task == "text_to_video"
    collator = (
        partial(collate_tokens, job)
        if tokens
        else partial(collate, job, hf.AutoProcessor.from_pretrained(job.processor))
    )
    trainer = hf.Trainer(load(job), arguments, collator, job.train, job.validation)
    trainer.train()
    history = {key: value for row in trainer.state.log_history for key, value in row.items()}
    losses = {f"{name}_val_loss": history[f"eval_{name}_loss"] for name in job.validation}
    Path(job.output, "final_metrics.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(Job(**json.loads(Path(sys.argv[1]).read_text())))
