"""Export and import archives as streams, for a client on another machine."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from undeterred.archive import exporting, importing
from undeterred.archive.importing import ImportedExperiment
from undeterred.catalog.store import Store
from undeterred.storage import files
from undeterred.system.disk import writing_to


class Archives:
    def __init__(self, store: Store) -> None:
        self._store = store

    def pack(self, experiment_ids: list[int]) -> Iterator[bytes]:
        """Stream an archive. It is written whole first, so no refusal can come part-way."""
        with contextlib.ExitStack() as stack:
            with self._scratch() as path:
                exporting.export(self._store, experiment_ids, path)
                file = stack.enter_context(path.open("rb"))
            yield from files.blocks_of(file)

    def unpack(self, name: str, content: Iterator[bytes]) -> list[ImportedExperiment]:
        """Import a streamed archive, which messages call `name`."""
        with self._scratch() as path:
            files.write(path, content)
            return importing.import_archive(self._store, path, name)

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A path beside the catalog, since the temporary folder may be small, or in memory."""
        home = self._store.home
        prefix = f"{home.catalog.name}.transfer-"
        parent = home.root if os.access(home.root, os.W_OK) else Path(tempfile.gettempdir())
        with writing_to(parent), tempfile.TemporaryDirectory("", prefix, parent) as folder:
            yield Path(folder, "archive")
