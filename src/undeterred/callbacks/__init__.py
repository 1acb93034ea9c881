"""Stock callbacks for any framework. `undeterred.pytorch.callbacks` has those that need PyTorch."""

from undeterred.callbacks._early_stopping import EarlyStopping
from undeterred.callbacks._non_finite import NonFiniteGuard
from undeterred.callbacks._throughput import Throughput
from undeterred.callbacks._webhook import Webhook

__all__ = ["EarlyStopping", "NonFiniteGuard", "Throughput", "Webhook"]
