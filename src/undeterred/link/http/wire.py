"""How the client's calls and their results travel: as MessagePack, which keeps every value exact.

A stream is a series of frames. Each is a length, a SHA-256 and that many bytes of MessagePack, and
an empty one ends it. So a frame is checked before it is used, and a stream that is cut short shows.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from undeterred.errors import StorageError
from undeterred.system import packing

MESSAGE = "application/msgpack"
STREAM = "application/octet-stream"
VERSION_HEADER = "Undeterred-Version"

_HEADER = struct.Struct("<Q32s")
_MAX_FRAME_BYTES = 2**28
_SEND_BYTES = 2**16

# What MessagePack has no type for, beside `packing`'s integers. A file's name need not be UTF-8.
_INTEGERS, _FLOATS, _RAW_TEXT = 1, 2, 4
_ARRAYS = {np.dtype("<i8"): _INTEGERS, np.dtype("<f8"): _FLOATS}


class Answer(msgspec.Struct):
    result: Any
    warnings: list[str]
    version: str


class BrokenStream(StorageError):
    """What arrived is not all that was sent."""


def encode(value: Any) -> bytes:
    try:
        return msgspec.msgpack.encode(value, enc_hook=_simplified)
    except (OverflowError, UnicodeEncodeError):
        simple = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=_simplified)
        return msgspec.msgpack.encode(_marked(simple), enc_hook=_simplified)


def decode(data: bytes) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=_from_extension)


def typed(value: Any, kind: Any) -> Any:
    """A decoded value as that type. Raises `msgspec.ValidationError` if it is not one."""
    return msgspec.convert(
        value, kind, dec_hook=lambda to, held: Path(held) if to is Path else held
    )


def framed(values: Iterable[Any]) -> Iterator[bytes]:
    waiting = bytearray()
    for payload in map(encode, values):
        waiting += _HEADER.pack(len(payload), hashlib.sha256(payload).digest()) + payload
        if len(waiting) >= _SEND_BYTES:
            yield bytes(waiting)
            waiting.clear()
    yield bytes(waiting) + _HEADER.pack(0, hashlib.sha256().digest())


def unframed(chunks: Iterable[bytes]) -> Iterator[Any]:
    source, arrived = iter(chunks), bytearray()

    def take(count: int) -> bytes:
        while len(arrived) < count:
            if (chunk := next(source, None)) is None:
                raise BrokenStream("The transfer was cut short. Try again.")
            arrived.extend(chunk)
        taken = bytes(arrived[:count])
        del arrived[:count]
        return taken

    while True:
        length, sha256 = _HEADER.unpack(take(_HEADER.size))
        if length > _MAX_FRAME_BYTES or hashlib.sha256(payload := take(length)).digest() != sha256:
            raise BrokenStream("The transfer was damaged on its way. Try again.")
        if not length:
            next(source, None)  # A connection is used again only once it has been read to its end.
            return
        yield decode(payload)


class _Unusual:
    """Unlike an extension itself, it can be a key."""

    def __init__(self, code: int, data: bytes) -> None:
        self.extension = Ext(code, data)


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_marked(key): _marked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_marked(item) for item in value]
    if packing.is_long(value):
        return _Unusual(packing.LONG_INTEGER, b"%x" % value)
    if isinstance(value, str) and not value.isascii():
        return _Unusual(_RAW_TEXT, value.encode(errors="surrogatepass"))
    return value


def _simplified(value: Any) -> Any:
    if isinstance(value, _Unusual):
        return value.extension
    if isinstance(value, np.ndarray) and value.dtype in _ARRAYS:
        return Ext(_ARRAYS[value.dtype], value.tobytes())
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path | str):
        return str(value)
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent to a server.")


def _from_extension(code: int, data: memoryview) -> Any:
    if code == _RAW_TEXT:
        return str(data, "utf-8", "surrogatepass")
    if code in (_INTEGERS, _FLOATS):
        return np.frombuffer(data, "<i8" if code == _INTEGERS else "<f8").copy()
    return packing.from_extension(code, data)
