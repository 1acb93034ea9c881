"""The share of a batch that a classifier gets wrong."""

import torch

from undeterred import check


def error_rate(predictions: torch.Tensor, labels: torch.Tensor) -> float:
    """For one score per class, shaped (samples, classes), and one class index per sample."""
    return _share_wrong(predictions.argmax(dim=1), labels)


def binary_error_rate(predictions: torch.Tensor, labels: torch.Tensor) -> float:
    """For probabilities shaped (samples,) or (samples, 1), and labels of 0 or 1."""
    check.is_in(tuple(predictions.shape[1:]), [(), (1,)], "There must be one probability a sample")
    return _share_wrong(predictions.flatten().round(), labels)


def _share_wrong(chosen: torch.Tensor, labels: torch.Tensor) -> float:
    check.eq(labels.ndim, 1, "The labels must have one dimension")
    check.equal_lengths(chosen, labels, "There must be one label for each prediction")
    return int(torch.count_nonzero(chosen.long() != labels.long())) / len(labels)
