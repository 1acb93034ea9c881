"""Helpers for building a controller's answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from undeterred import check, workload
from undeterred.system.missing import is_masked_array, is_missing


def make_metrics(num_inputs: int | None, batch_metrics: list[dict[str, Any]]) -> workload.Metrics:
    """The metrics of a training workload: every batch's, and their equally weighted means.

    Args:
        num_inputs: The number of records, or None to leave it out.
        batch_metrics: A dict for each batch, all with the same names.
    """
    names = batch_metrics[0].keys() if batch_metrics else {}.keys()
    for batch in batch_metrics:
        if batch.keys() != names:
            check.eq(sorted(batch), sorted(names), "Every batch must return the same metrics")
    averages = {name: average([batch[name] for batch in batch_metrics]) for name in names}
    metrics = {"batch_metrics": batch_metrics, "avg_metrics": averages}
    return metrics if num_inputs is None else {**metrics, "num_inputs": num_inputs}


def wrap_metrics(metrics: workload.Response, stop_requested: bool) -> workload.Response:
    """A workload's answer, with its `metrics` and whether there is a `stop_requested`."""
    if isinstance(metrics, workload.Skipped):
        return metrics
    return {"metrics": metrics, "stop_requested": stop_requested}


def average(values: Sequence[Any]) -> Any:
    """The mean of the `values` that are not missing, or None if they are not numbers.

    Arrays of one shape are averaged element by element, and others over all their elements.
    """
    present = [value for value in values if type(value) is float or not is_missing(value)]
    xp: Any = np.ma if any(map(is_masked_array, present)) else np  # Which leaves those out.
    try:
        array = xp.asarray(present)
    except ValueError:
        array = np.concatenate([np.ma.asarray(value, object).compressed() for value in present])
        array = np.asarray(array.tolist()) if all(map(np.isscalar, array)) else array
    if not array.size or array.dtype.kind not in "biuf":
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        mean = array.mean(axis=0, dtype=np.float64)
    return mean.reshape(())[()] if mean.size == 1 else mean
