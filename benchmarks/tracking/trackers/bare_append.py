"""The least that survives `kill -9`: one checksummed `write` a call, and no ingestion."""

import contextlib
import struct
import time
import zlib
from collections.abc import Iterator

import msgspec

from benchmarks.tracking import work

_FRAME = struct.Struct("<II")


@contextlib.contextmanager
def opened(name: str) -> Iterator[work.Log]:
    with (work.STORE / name).open("ab", buffering=0) as file:

        def log(values: dict[str, float], step: int) -> None:
            payload = msgspec.msgpack.encode((step, time.time(), values))
            file.write(_FRAME.pack(len(payload), zlib.crc32(payload)) + payload)

        yield log


def read(name: str, *metrics: str) -> list[work.Curve]:
    steps, _, rows = zip(*_records(name), strict=True)
    return [(steps, [row[metric] for row in rows]) for metric in metrics]


def _records(name: str) -> list[tuple[int, float, dict[str, float]]]:
    records = []
    with (work.STORE / name).open("rb") as file:
        while frame := file.read(_FRAME.size):
            records.append(msgspec.msgpack.decode(file.read(_FRAME.unpack(frame)[0])))
    return records
