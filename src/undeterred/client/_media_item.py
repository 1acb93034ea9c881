import os
from pathlib import Path
from typing import Any

from undeterred.catalog.results.attachments import MediaRow
from undeterred.client._file_names import file_name
from undeterred.client._metrics import utc
from undeterred.journal.records import MediaKind
from undeterred.service.access import connect
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.tracking import media


class MediaItem:
    """One image, histogram, table, confusion matrix or figure. Its contents are read on demand."""

    def __init__(self, home: Home, row: MediaRow) -> None:
        self._home = home
        self._row = row
        self.id = row.id
        self.kind: str = row.kind.value
        self.title = row.title
        self.series = row.series
        self.step = row.step
        self.time = utc(row.time)
        self.size = row.size

    def __repr__(self) -> str:
        place = f"title={self.title!r}, series={self.series!r}, step={self.step}"
        return f"MediaItem(kind={self.kind!r}, {place})"

    def load(self) -> Any:
        """A PIL image, or for the other kinds a dict."""
        return media.load(self._row.kind, self._data())

    def download(self, path: str | os.PathLike[str] = "media") -> Path:
        """Write it under a folder as `<title>/<series>/step<step>-<id>.png` or `.json`."""
        folder = Path(path).expanduser() / file_name(self.title) / file_name(self.series)
        suffix = "png" if self._row.kind is MediaKind.IMAGE else "json"
        file = folder / f"step{self.step}-{self.id}.{suffix}"
        data = self._data()
        with writing_to(file):
            folder.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        return file

    def _data(self) -> bytes:
        with connect(self._home) as service:
            return service.media.data(self.id)
