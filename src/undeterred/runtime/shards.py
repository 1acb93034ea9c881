"""Bring a sharded checkpoint's files to the chief, from nodes that do not share its disk."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from undeterred.runtime.distributed import DistributedContext
from undeterred.storage import files
from undeterred.system.disk import writing_to


class _Piece(NamedTuple):
    """The next bytes of a file, or with a name that ends in a slash a folder."""

    name: str
    mode: int = 0o666
    data: bytes = b""


@contextlib.contextmanager
def node_folder(folder: Path, ranks: DistributedContext) -> Iterator[Path]:
    """A folder for the ranks of another node to write into, in place of the chief's."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        if ranks.local_rank == 0:
            shutil.rmtree(folder, ignore_errors=True)


def collect(folder: Path, ranks: DistributedContext) -> None:
    """Send all files to the chief, called on every rank. Of two with one name, the first counts."""
    names = files.listing(folder) if ranks.local_rank == 0 else []
    taken = set().union(*ranks.allgather(names)[: ranks.rank])
    pieces = _pieces(folder, [name for name in names if name not in taken] if ranks.rank else [])
    while True:
        arrived = [piece for piece in ranks.gather(next(pieces, None)) or () if piece]
        if not ranks.broadcast(bool(arrived)):
            return
        with writing_to(folder):
            for piece in arrived:
                _add(folder, piece)


def _pieces(folder: Path, names: Sequence[str]) -> Iterator[_Piece]:
    for name in names:
        if name.endswith("/"):
            yield _Piece(name)
        else:
            yield _Piece(name, (folder / name).stat().st_mode & 0o777 | 0o600)
            yield from (_Piece(name, data=block) for block in files.blocks(folder / name))


def _add(folder: Path, piece: _Piece) -> None:
    path = folder / piece.name
    # Another node may be the one that sends a folder, and later.
    (path if piece.name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
    if not piece.name.endswith("/"):
        path.touch(piece.mode)
        with path.open("ab") as file:
            file.write(piece.data)
