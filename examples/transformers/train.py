"""Fine-tune MiniLM to tell from a docstring which part of Python's standard library it is from.

undeterred run examples/transformers/const.yaml
python examples/transformers/train.py
"""

import importlib
import inspect
import os
import random

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import transformers

import undeterred
from undeterred.transformers import DetCallback

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = {
    "numbers": ["math", "cmath", "decimal", "fractions", "statistics", "random"],
    "files": ["os", "pathlib", "shutil", "tarfile", "tempfile", "zipfile"],
    "networks": ["ftplib", "imaplib", "ipaddress", "poplib", "smtplib", "socket", "ssl"],
}
DEFAULTS = {"learning_rate": 1e-4, "batch_size": 16, "steps": 48}


def summaries(module_name):
    """The first lines of the docstrings of a module's functions, classes and methods."""
    module = importlib.import_module(module_name)
    members = [value for name, value in vars(module).items() if not name.startswith("_")]
    classes = [m for m in members if inspect.isclass(m) and m.__module__ == module_name]
    methods = [value for cls in classes for value in vars(cls).values()]
    routines = [member for member in members + methods if inspect.isroutine(member)]
    return [doc.partition("\n")[0] for doc in map(inspect.getdoc, routines + classes) if doc]


def make_data(tokenizer):
    labels = {
        text: label
        for label, modules in enumerate(TOPICS.values())
        for module in modules
        for text in summaries(module)
    }
    texts = sorted(labels)
    random.Random(0).shuffle(texts)
    rows = [{**tokenizer(t, truncation=True, max_length=24), "label": labels[t]} for t in texts]
    return rows[160:], rows[:160]


def accuracy(outputs):
    return {"accuracy": (outputs.predictions.argmax(1) == outputs.label_ids).mean()}


def main(context):
    hparams = context.info.trial.hparams if context.info else DEFAULTS
    args = transformers.TrainingArguments(
        "output",
        max_steps=hparams["steps"],
        learning_rate=hparams["learning_rate"],
        per_device_train_batch_size=hparams["batch_size"],
        per_device_eval_batch_size=80,
        logging_steps=4,
        eval_strategy="steps",
        eval_steps=12,
        save_steps=24,
        save_total_limit=1,
        report_to="none",
        disable_tqdm=True,
    )
    transformers.set_seed(args.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(TOPICS))
    )
    train, validation = make_data(tokenizer)
    trainer = transformers.Trainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=validation,
        processing_class=tokenizer,
        compute_metrics=accuracy,
        callbacks=[DetCallback(context, args)],
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)


if __name__ == "__main__":
    with undeterred.core.init() as context:
        main(context)
