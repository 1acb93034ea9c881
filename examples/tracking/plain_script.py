"""Track a plain scikit-learn loop on the 8x8 digits, and read the results back.

python examples/tracking/plain_script.py --learning-rate 0.01
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import undeterred


def train(run, arguments):
    pixels, digits = load_digits(return_X_y=True)
    images = pixels / 16
    train_ids, validation_ids = train_test_split(np.arange(len(images)), random_state=0)
    run.log_split("train", train_ids)
    run.log_split("validation", validation_ids)

    model = MLPClassifier(
        (arguments.width,), learning_rate_init=arguments.learning_rate, random_state=0
    )
    for epoch in range(1, arguments.epochs + 1):
        model.partial_fit(images[train_ids], digits[train_ids], classes=range(10))
        accuracy = model.score(images[validation_ids], digits[validation_ids])
        run.log({"loss": model.loss_}, step=epoch)
        run.log({"accuracy": accuracy}, step=epoch, group="validation")

    chances = model.predict_proba(images[validation_ids])
    truth = digits[validation_ids]
    hardest = validation_ids[chances[np.arange(len(truth)), truth].argmin()]
    run.log_image("samples", "hardest", images[hardest].reshape(8, 8), step=epoch)
    mistakes = confusion_matrix(truth, chances.argmax(1))
    run.log_confusion_matrix("confusion", "validation", mistakes, step=epoch)
    run.log_artifact("first_layer", model.coefs_[0], metadata={"epochs": epoch})


def report(trial_id):
    trial = undeterred.client.get_trial(trial_id)
    accuracy = trial.series("accuracy")
    sizes = {name: len(ids) for name, ids in trial.splits().items()}
    print(f"Trial {trial.id} is {trial.state.name}, with splits of {sizes}")
    print(f"Accuracy after epoch {accuracy.step[-1]}: {accuracy.value[-1]:.3f}")
    print(f"The first layer has the shape {trial.artifact('first_layer').load().shape}")
    good = undeterred.client.find_trials("validation.accuracy > 0.9")
    print(f"Trials above 0.9 so far: {[other.id for other in good]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-2)
    parser.add_argument("--width", type=int, default=64)
    arguments = parser.parse_args()

    # The parsed arguments, the git commit and all that is printed are recorded unasked.
    with undeterred.init(project="digits", name="plain") as run:
        train(run, arguments)
    report(run.id)


if __name__ == "__main__":
    main()
