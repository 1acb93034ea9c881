import keras
import numpy as np

from undeterred.keras import TFKerasTrial

METRIC = "val_loss"
RESUME_TOLERANCE = 0


class Trial(TFKerasTrial):
    def build_model(self):
        line = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dropout(0.05), line])
        model.compile(keras.optimizers.SGD(self.context.get_hparam("rate"), momentum=0.5), "mse")
        return model

    def build_training_data_loader(self):
        x = np.linspace(0.9, 1.1, 20, dtype="float32")[:, None]
        return x, 2 * x

    build_validation_data_loader = build_training_data_loader
