"""Read a trial's splits and best checkpoint back, and score them again with scikit-learn.

python analyze.py [TRIAL_ID]
"""

import argparse
import tempfile

import data
import torch
from sklearn.metrics import classification_report

from undeterred import client, pytorch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial_id", type=int, nargs="?", help="default: the newest experiment's")
    trial_id = parser.parse_args().trial_id
    if trial_id is None:
        newest = max(client.list_experiments(), key=lambda experiment: experiment.id)
        trial_id = newest.top_checkpoint().training.trial_id
    trial = client.get_trial(trial_id)

    splits = trial.splits()
    shared = set(splits["train"]) & set(splits["validation"])
    print(
        f"Trial {trial.id} trained on {len(splits['train']):,} samples and validated on "
        f"{len(splits['validation']):,}; {len(shared)} are in both."
    )

    with tempfile.TemporaryDirectory() as folder:
        loaded = pytorch.load_trial_from_checkpoint_path(trial.top_checkpoint().download(folder))
    images, labels = data.load(loaded.context.get_data_config().get("path"))[splits["validation"]]
    with torch.no_grad():
        scores = torch.cat([loaded.model.eval()(batch) for batch in images.split(256)])
    predictions = scores.argmax(dim=1)
    print(classification_report(labels, predictions, digits=4))

    wrong = torch.tensor(splits["validation"])[predictions != labels]
    print(f"The first of the {len(wrong)} samples it gets wrong: {sorted(wrong.tolist())[:10]}")


if __name__ == "__main__":
    main()
