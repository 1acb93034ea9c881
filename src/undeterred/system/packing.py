"""MessagePack that also holds integers beyond 64 bits, such as a seed. This is a stored format."""

from typing import Any, TypeVar

import msgspec
from msgspec.msgpack import Ext

LONG_INTEGER = 3  # The extension's code. Its data is the integer in hexadecimal text.
# The catalog holds JSON, and Python writes no integer of more than 4,300 digits.
LONGEST_INTEGER_BITS = 14_000

_T = TypeVar("_T")


def encode(value: Any) -> bytes:
    try:
        return msgspec.msgpack.encode(value)
    except OverflowError:
        return msgspec.msgpack.encode(_marked(msgspec.to_builtins(value, builtin_types=[bytes])))


def decode(data: bytes, kind: type[_T]) -> _T:
    """Decode a value of type `kind`. A long integer may stand only where that has `Any`."""
    return msgspec.msgpack.decode(data, type=kind, ext_hook=from_extension)


def is_long(value: Any) -> bool:
    return isinstance(value, int) and not -(2**63) <= value < 2**64


def from_extension(code: int, data: memoryview) -> int:
    if code != LONG_INTEGER:
        raise msgspec.DecodeError(f"MessagePack extension {code} is unknown")
    try:
        if (number := int(bytes(data), 16)).bit_length() <= LONGEST_INTEGER_BITS:
            return number
    except ValueError:
        pass
    raise msgspec.DecodeError("An integer is malformed or too long")


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _marked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_marked(item) for item in value]
    return Ext(LONG_INTEGER, b"%x" % value) if is_long(value) else value
