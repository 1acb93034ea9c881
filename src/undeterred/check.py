"""Assertions that stay on under `python -O`. Each takes a final `reason` for its message."""

import reprlib
from collections.abc import Container, Sized
from typing import Any


class CheckFailedError(Exception):
    """A check did not hold."""


def _require(holds: Any, reason: str | None, expectation: str, *values: Any) -> None:
    if not holds:
        detail = expectation.format(*map(reprlib.repr, values))
        raise CheckFailedError(f"{reason} (expected {detail})" if reason else f"Expected {detail}.")


def true(val: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is true."""
    _require(val, reason, "{} to be true", val)


def false(val: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is false."""
    _require(not val, reason, "{} to be false", val)


def is_none(val: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is None."""
    _require(val is None, reason, "{} to be None", val)


def is_not_none(val: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is not None."""
    _require(val is not None, reason, "a value other than None")


def eq(x: Any, y: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `x` equals `y`."""
    _require(x == y, reason, "{} to equal {}", x, y)


def not_eq(x: Any, y: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `x` differs from `y`."""
    _require(x != y, reason, "{} to differ from {}", x, y)


def gt(x: Any, y: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `x` is above `y`."""
    _require(x > y, reason, "{} to be above {}", x, y)


def gt_eq(x: Any, y: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `x` is at least `y`."""
    _require(x >= y, reason, "{} to be at least {}", x, y)


def lt(x: Any, y: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `x` is below `y`."""
    _require(x < y, reason, "{} to be below {}", x, y)


def lt_eq(x: Any, y: Any, reason: str | None = None) -> None:
    """Fail with `reason` unless `x` is at most `y`."""
    _require(x <= y, reason, "{} to be at most {}", x, y)


def equal_lengths(x: Sized, y: Sized, reason: str | None = None) -> None:
    """Fail with `reason` unless `x` and `y` have the same length."""
    _require(len(x) == len(y), reason, "equal lengths, not {} and {}", len(x), len(y))


def len_eq(val: Sized, expected_len: int, reason: str | None = None) -> None:
    """Fail with `reason` unless `val` has the length `expected_len`."""
    _require(len(val) == expected_len, reason, "a length of {}, not {}", expected_len, len(val))


def is_in(val: Any, expected: Container[Any], reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is in `expected`."""
    _require(val in expected, reason, "{} to be in {}", val, expected)


def not_in(val: Any, expected: Container[Any], reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is not in `expected`."""
    _require(val not in expected, reason, "{} not to be in {}", val, expected)


def is_type(val: Any, expected: type, reason: str | None = None) -> None:
    """Fail with `reason` unless the type of `val` is exactly `expected`."""
    _require(type(val) is expected, reason, "{} to be of exactly {}", val, expected)


def is_instance(val: Any, expected: type | tuple[type, ...], reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is an instance of `expected`."""
    _require(isinstance(val, expected), reason, "{} to be an instance of {}", val, expected)


def is_not_instance(val: Any, expected: type | tuple[type, ...], reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is no instance of `expected`."""
    _require(not isinstance(val, expected), reason, "{} to be no instance of {}", val, expected)


def is_subclass(val: Any, expected: type, reason: str | None = None) -> None:
    """Fail with `reason` unless `val` is a subclass of `expected`."""
    _require(issubclass(val, expected), reason, "{} to be a subclass of {}", val, expected)


# The older spellings.
check_true, check_false = true, false
check_none = check_is_none = is_none
check_not_none = check_is_not_none = is_not_none
check_eq, check_not_eq = eq, not_eq
check_gt, check_gt_eq, check_lt, check_lt_eq = gt, gt_eq, lt, lt_eq
check_len, check_eq_len = len_eq, equal_lengths
check_in, check_not_in = is_in, not_in
check_type, check_issubclass = is_type, is_subclass
check_isinstance, check_not_isinstance = is_instance, is_not_instance
