"""Importing this fails, in one line, unless there is a TensorFlow that still has Estimator."""

import importlib

from undeterred._extras import MissingExtra, require

require("tensorflow", "undeterred.estimator", "estimator")

_tensorflow = importlib.import_module("tensorflow")
if not hasattr(_tensorflow, "estimator"):
    raise MissingExtra(
        f"undeterred.estimator needs TensorFlow 2.15, as {_tensorflow.__version__} has no "
        "Estimator. In your clone of Undeterred, on Python 3.11 or older, run: "
        'pip install ".[estimator]"',
        name="tensorflow.estimator",
    )
