import numpy as np
import tensorflow as tf

from undeterred.estimator import EstimatorTrial

METRIC = "error"
RESUME_TOLERANCE = 0


class Trial(EstimatorTrial):
    def build_estimator(self):
        def model_fn(features, labels, mode):
            slope = tf.compat.v1.get_variable("slope", initializer=0.0)
            loss = tf.reduce_mean((slope * features - labels) ** 2)
            optimizer = tf.compat.v1.train.MomentumOptimizer(self.context.get_hparam("rate"), 0.5)
            update = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
            metrics = {METRIC: tf.compat.v1.metrics.mean_absolute_error(labels, slope * features)}
            return tf.estimator.EstimatorSpec(mode, None, loss, update, eval_metric_ops=metrics)

        return tf.estimator.Estimator(model_fn)

    def build_train_spec(self):
        return tf.estimator.TrainSpec(self.batches)

    def build_validation_spec(self):
        return tf.estimator.EvalSpec(self.batches, steps=None)

    def batches(self):
        x = np.linspace(0.9, 1.1, 20, dtype="float32")
        rows = tf.data.Dataset.from_tensor_slices((x, 2 * x))
        return rows.shuffle(20).batch(self.context.get_per_slot_batch_size())
