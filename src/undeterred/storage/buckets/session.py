"""Requests to one bucket, which are repeated while it is away, and fail in one clear line."""

import itertools
import logging
import math
import os
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from undeterred.errors import StorageError, UndeterredError
from undeterred.storage.buckets import services
from undeterred.storage.buckets.address import Address
from undeterred.storage.buckets.keys import Keys
from undeterred.system.masking import MASK, Masker

logger = logging.getLogger(__name__)

PATIENCE_VARIABLE = "UNDETERRED_STORAGE_PATIENCE"
_DEFAULT_PATIENCE_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS = 15.0

_T = TypeVar("_T")


class Absent(StorageError):
    """The bucket does not exist, or holds no such object."""


def patience_of_a_run() -> float:
    """A run has more to lose than a command, which can simply be given again."""
    setting = os.environ.get(PATIENCE_VARIABLE) or _DEFAULT_PATIENCE_SECONDS
    try:
        seconds = float(setting)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UndeterredError(f"{PATIENCE_VARIABLE} must be a number of seconds, not {setting!r}.")
    return seconds


class Session:
    def __init__(self, address: Address, keys: Keys, patience: float) -> None:
        services.require(address)
        self._address = address
        self._keys = keys
        self._patience = patience

    def ask(self, verb: str, subject: Address, request: Callable[[Any], _T]) -> _T:
        """Call `request` with the file system. It must be safe to repeat."""
        what = f"{verb} {subject}{f' at {subject.endpoint}' if subject.endpoint else ''}"
        give_up = None
        for failures in itertools.count():
            try:
                return request(services.connect(self._address, self._keys))
            except FileNotFoundError:
                raise Absent(f"Cannot {what}: it, or its bucket, does not exist.") from None
            except Exception as error:  # The libraries' errors have no other common base.
                reason = self._reason(error)
                if services.is_refusal(error) or not self._patience:
                    raise StorageError(f"Cannot {what}: {reason}.") from None
            give_up = give_up or time.monotonic() + self._patience
            if (left := give_up - time.monotonic()) <= 0:
                break
            if not failures:
                logger.warning(
                    "Cannot %s: %s. Trying for up to %g s.", what, reason, self._patience
                )
            # The trial's own random state must not depend on an outage.
            jitter = random.SystemRandom().uniform(0.5, 1)
            time.sleep(min(0.5 * 1.5 ** min(failures, 10) * jitter, _LONGEST_PAUSE_SECONDS, left))
        raise StorageError(f"Cannot {what}, after trying for {self._patience:g} s: {reason}.")

    def _reason(self, error: Exception) -> str:
        kind = type(error).__name__
        unsaid = "it does not answer" if kind.endswith("TimeoutError") else kind
        text = getattr(error, "strerror", None) or str(error) or unsaid
        for key in self._keys.values():
            text = text.replace(key, MASK)
        return Masker().text(text.strip().partition("\n")[0]).rstrip(".")
