"""Read the metric that a callback watches."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from undeterred.errors import InvalidExperimentException, suggestion
from undeterred.tracking.values import one_number


def watched(callback: object, name: str, metrics: Mapping[str, Any]) -> float | None:
    """Return a metric as a number, or None if the batch or validation had no value to give."""
    subject = f"{type(callback).__name__} watches the metric {name!r}"
    if name not in metrics:
        hint = suggestion(name, list(map(str, metrics)))
        raise InvalidExperimentException(f"{subject}, which was not reported. {hint}")
    value = metrics[name]
    try:
        return one_number(name, value)
    except TypeError:
        is_array = isinstance(value, np.ndarray)
        found = f"an array of shape {value.shape}" if is_array else f"a {type(value).__name__}"
        raise InvalidExperimentException(
            f"{subject}, which must be one number, not {found}."
        ) from None
