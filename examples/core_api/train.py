"""Classify scikit-learn's 8x8 digits with a plain PyTorch loop that uses the Core API.

undeterred run examples/core_api/const.yaml    # Ctrl-C pauses; `undeterred resume` carries on
python examples/core_api/train.py              # recorded too, as an experiment of its own
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import undeterred

DEFAULTS = {"batch_size": 32, "learning_rate": 3e-3, "width": 64, "epochs": 20}
VALIDATION_SAMPLES = 360


def train(context, hparams, seed, latest_checkpoint):
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    # A seed of its own, so that every trial is judged on the same samples.
    ids = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    validation_ids, train_ids = ids[:VALIDATION_SAMPLES], ids[VALIDATION_SAMPLES:]
    context.run.log_split("train", train_ids)
    context.run.log_split("validation", validation_ids)

    torch.manual_seed(seed)
    width = hparams["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.Adam(model.parameters(), hparams["learning_rate"])
    epochs_done = steps = 0
    if latest_checkpoint:
        with context.checkpoint.restore_path(latest_checkpoint) as folder:
            state = torch.load(folder / "state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
        epochs_done, steps = state["epochs"], state["steps"]

    for epoch in range(epochs_done + 1, hparams["epochs"] + 1):
        total_loss = 0.0
        for batch in train_ids[torch.randperm(len(train_ids))].split(hparams["batch_size"]):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total_loss += loss.item() * len(batch)
            steps += 1
        with torch.no_grad():
            is_right = model(images[validation_ids]).argmax(1) == labels[validation_ids]
        accuracy = is_right.double().mean().item()

        context.train.report_training_metrics(steps, {"loss": total_loss / len(train_ids)})
        context.train.report_validation_metrics(steps, {"accuracy": accuracy})
        context.train.report_progress(epoch / hparams["epochs"])
        print(f"Epoch {epoch}: accuracy {accuracy:.3f}")

        with context.checkpoint.store_path({"steps_completed": steps}) as (folder, _):
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "rng": torch.get_rng_state(),
                "epochs": epoch,
                "steps": steps,
            }
            torch.save(state, folder / "state.pt")
        if context.preempt.should_preempt():
            return


if __name__ == "__main__":
    info = undeterred.get_cluster_info()
    with undeterred.core.init() as context:
        if info is None:
            train(context, DEFAULTS, seed=0, latest_checkpoint=None)
        else:
            train(context, info.trial.hparams, info.trial.trial_seed, info.latest_checkpoint)
