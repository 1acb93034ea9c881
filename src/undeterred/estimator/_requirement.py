"""Importing this fails, in one line, unless there is a TensorFlow that still has Estimator."""

import importlib

from undeterred.system.extras import MissingExtra, advice, require

require("tensorflow", "undeterred.estimator", "estimator")

_tensorflow = importlib.import_module("tensorflow")
if not hasattr(_tensorflow, "estimator"):
    raise MissingExtra(
        "undeterred.estimator needs TensorFlow 2.15 and so Python 3.11 or older, as "
        f"{_tensorflow.__version__} has no Estimator. {advice('estimator')}",
        name="tensorflow.estimator",
    )
