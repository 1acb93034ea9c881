"""Requests to one bucket, which are repeated while it is away, and fail in one clear line."""

import logging
import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

from undeterred.errors import StorageError, UndeterredError
from undeterred.storage.buckets import services
from undeterred.storage.buckets.address import Address
from undeterred.storage.buckets.keys import Keys
from undeterred.system.masking import MASK, Masker
from undeterred.system.retry import retry

logger = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "UNDETERRED_STORAGE_PATIENCE"
_DEFAULT_TIMEOUT_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS = 15.0

_T = TypeVar("_T")


class Absent(StorageError):
    """The bucket does not exist, or holds no such object."""


def run_retry_timeout() -> float:
    """Return how many seconds a run retries for. A command does not, as it can be given again."""
    setting = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    try:
        seconds = float(setting)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UndeterredError(f"{TIMEOUT_VARIABLE} must be a number of seconds, not {setting!r}.")
    return seconds


class Session:
    """Sends requests to one bucket, and retries them for up to `retry_timeout` seconds."""

    def __init__(self, address: Address, keys: Keys, retry_timeout: float) -> None:
        services.require(address)
        self._address = address
        self._keys = keys
        self._retry_timeout = retry_timeout

    def ask(self, verb: str, subject: Address, request: Callable[[Any], _T]) -> _T:
        """Call `request` with the file system. It must be safe to repeat."""
        what = f"{verb} {subject}{f' at {subject.endpoint}' if subject.endpoint else ''}"

        def may_pass(error: Exception) -> bool:
            return not (isinstance(error, FileNotFoundError) or services.is_refusal(error))

        def warn(error: Exception) -> None:
            reason = self._reason(error)
            logger.warning(
                "Cannot %s: %s. Trying for up to %g s.", what, reason, self._retry_timeout
            )

        try:
            return retry(
                lambda: request(services.connect(self._address, self._keys)),
                Exception,  # The libraries' errors have no other common base.
                timeout=self._retry_timeout,
                max_pause=_LONGEST_PAUSE_SECONDS,
                should_retry=may_pass,
                on_first_retry=warn,
            )
        except FileNotFoundError:
            raise Absent(f"Cannot {what}: it, or its bucket, does not exist.") from None
        except Exception as error:
            if self._retry_timeout and may_pass(error):
                what += f", after trying for {self._retry_timeout:g} s"
            raise StorageError(f"Cannot {what}: {self._reason(error)}.") from None

    def _reason(self, error: Exception) -> str:
        kind = type(error).__name__
        unsaid = "it does not answer" if kind.endswith("TimeoutError") else kind
        text = getattr(error, "strerror", None) or str(error) or unsaid
        for key in self._keys.values():
            text = text.replace(key, MASK)
        return Masker().text(text.strip().partition("\n")[0]).rstrip(".")
