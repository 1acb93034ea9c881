"""Tell three interleaved spirals apart."""

import keras
import numpy as np

from undeterred.keras import TFKerasTrial


def spirals(samples, seed):
    generator = np.random.default_rng(seed)
    arm, radius = generator.integers(3, size=samples), generator.uniform(0.1, 1, samples)
    angle = 2 * np.pi * arm / 3 + 4 * radius + generator.normal(0, 0.2, samples)
    return radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), arm


class SpiralTrial(TFKerasTrial):
    def build_model(self):
        hparams = self.context.get_hparams()
        model = keras.Sequential(
            [
                keras.Input((2,)),
                keras.layers.Dense(hparams["width"], activation="relu"),
                keras.layers.Dropout(hparams["dropout"]),
                keras.layers.Dense(hparams["width"], activation="relu"),
                keras.layers.Dense(3, activation="softmax"),
            ]
        )
        model.compile(
            optimizer=keras.optimizers.Adam(hparams["learning_rate"]),
            loss="sparse_categorical_crossentropy",
            metrics=["accuracy"],
        )
        return model

    def build_training_data_loader(self):
        return spirals(1024, seed=0)

    def build_validation_data_loader(self):
        return spirals(256, seed=1)
