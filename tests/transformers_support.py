"""A tiny BERT with dropout, on 20 random sentences: five steps to an epoch."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers


class At(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.action()


def arguments(folder, **changes):
    settings = {
        "max_steps": 12,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return transformers.TrainingArguments(str(folder), **{**settings, **changes})


def sentences():
    tokens = torch.randint(10, (20, 4), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row[0] % 2} for row in tokens]


def trainer(args, *callbacks, **changes):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 4}
    config = transformers.BertConfig(
        vocab_size=10, num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    data = {"train_dataset": sentences(), "eval_dataset": sentences()[:8], **changes}
    model = transformers.BertForSequenceClassification(config)
    return transformers.Trainer(model, args, callbacks=list(callbacks), **data)


def logged(trainer, name):
    return [(row["step"], row[name]) for row in trainer.state.log_history if name in row]
