"""Find TensorBoard's event files, and take them apart."""

import functools
import importlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from undeterred.errors import UndeterredError
from undeterred.service.arguments import logger
from undeterred.system.event_framing import checksum
from undeterred.system.extras import require

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


def find(root: Path) -> list[Path]:
    """The event files in a folder and below it."""
    found, seen = [], set()
    for parent, folders, names in os.walk(root, followlinks=True):
        folder = Path(parent)
        if folder.resolve() in seen:
            folders.clear()
            continue
        seen.add(folder.resolve())
        folders.sort()
        found += [folder / name for name in sorted(names) if "tfevents" in name]
    return [path for path in found if path.is_file()]


def events(path: Path, after: int) -> Iterator[tuple[Any, int]]:
    """Each summary or session's event that ends past a position, with the position of its end."""
    require("tensorboard", "Reading event files")
    parse = importlib.import_module("tensorboard.compat.proto.event_pb2").Event.FromString
    unparsable = importlib.import_module("google.protobuf.message").DecodeError

    described: dict[str, Any] = {}
    for payload, end in _records(path, after):
        try:
            event = parse(payload)
        except unparsable:
            if end > after:
                logger.warning("Skipped a damaged event in %s.", path)
            continue
        values = event.summary.value
        for value in values:
            # Some writers say what kind of thing a tag is only the first time.
            if value.HasField("metadata"):
                described[value.tag] = value.metadata
            elif described and value.tag in described:
                value.metadata.CopyFrom(described[value.tag])
        if end > after and (values or event.HasField("session_log")):
            yield event, end


def _records(path: Path, after: int) -> Iterator[tuple[bytes, int]]:
    """A torn last record is left for later, as its writer may still be at work."""
    try:
        size, position = path.stat().st_size, 0
        with path.open("rb") as file:
            while after < size and len(header := file.read(_HEADER.size)) == _HEADER.size:
                length, recorded = _HEADER.unpack(header)
                if recorded != _checksum(length):
                    logger.warning("%s is damaged, and was read up to byte %d.", path, position)
                    return
                position += _HEADER.size + length + _FOOTER_BYTES
                if position > size:
                    return
                yield file.read(length + _FOOTER_BYTES)[:length], position
    except OSError as error:
        raise UndeterredError(f"Cannot read {path}: {error.strerror}.") from None


@functools.lru_cache(maxsize=4096)
def _checksum(length: int) -> int:
    """Only lengths are checked: in Python, checking the messages takes longer than all the rest."""
    return checksum(length.to_bytes(8, "little"))
