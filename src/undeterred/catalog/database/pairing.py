"""Tie a store's folder to its one catalog.

A journal that the catalog knows nothing of is deleted, and folders are named after the catalog's
ids, so opening a folder with any other catalog would destroy results. The folder of a store in
PostgreSQL has a note in place of `catalog.db`, which no release can take for an empty catalog.
"""

import re
from dataclasses import dataclass

from undeterred.errors import StorageError
from undeterred.system import permissions
from undeterred.system.disk import atomic_write, writing_to
from undeterred.system.home import Home

_NOTE = "The catalog of store {uuid} is in {database}\n"
_NOTE_FORM = re.compile(_NOTE.format(uuid=r"(\S+)", database="(.*)"))
# An SQLite file is never this short. It must not be read to find out what it is: closing any
# descriptor of a file drops all the locks that the process has on it.
_LONGEST_NOTE = 511
_LONGEST_NAME = 100


class WrongCatalog(StorageError):
    """UNDETERRED_DATABASE and the store's folder do not belong together."""


@dataclass(frozen=True)
class Pairing:
    """A folder's note of its PostgreSQL catalog. That may move, so `database` is for messages."""

    uuid: str
    database: str

    @classmethod
    def of(cls, home: Home) -> "Pairing | None":
        try:
            if not 0 < home.catalog.stat().st_size <= _LONGEST_NOTE:
                return None
            note = _NOTE_FORM.fullmatch(home.catalog.read_text("utf-8", errors="replace"))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StorageError(f"Cannot read {home.catalog}: {error.strerror}.") from None
        return cls(*note.groups()) if note else None

    def save(self, home: Home) -> None:
        note = _NOTE.format(uuid=self.uuid, database=self.database[:_LONGEST_NAME])
        with writing_to(home.root), atomic_write(home.catalog, sync=True, sync_parent=True) as new:
            permissions.make_file(new).write_text(note, "utf-8")
