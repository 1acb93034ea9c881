"""W&B cannot read an offline run, so `read` parses its file, and is only used as a check."""

import contextlib
import json
import struct
from collections.abc import Iterator

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from benchmarks.tracking import work

# The file is a LevelDB log, in which records are cut into fragments at the ends of blocks.
_FILE_HEADER_BYTES, _BLOCK_BYTES = 7, 32768
_FRAGMENT = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


@contextlib.contextmanager
def opened(name: str) -> Iterator[work.Log]:
    with wandb.init(project=work.PROJECT, id=name, config=work.HPARAMS, dir=work.STORE) as run:
        yield run.log


def read(name: str, *metrics: str) -> list[work.Curve]:
    rows = _history(name)
    return [([row["_step"] for row in rows], [row[m] for row in rows]) for m in metrics]


def _history(name: str) -> list[dict[str, float]]:
    [path] = work.STORE.glob(f"wandb/offline-run-*/run-{name}.wandb")
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in _records(path.read_bytes())
        if r.HasField("history")
    ]


def _records(data: bytes) -> Iterator[Record]:
    offset, payload = _FILE_HEADER_BYTES, b""
    while offset < len(data):
        if (left_in_block := -offset % _BLOCK_BYTES) < _FRAGMENT.size:
            offset += left_in_block
        _, length, kind = _FRAGMENT.unpack_from(data, offset)
        offset += _FRAGMENT.size + length
        payload += data[offset - length : offset]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(payload)
            payload = b""
