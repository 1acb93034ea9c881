"""A trial's media and artifacts."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from undeterred.catalog.results.attachments import MediaRow
from undeterred.client._artifact import Artifact
from undeterred.client._downloads import file_name
from undeterred.client._metrics import utc
from undeterred.errors import NotFoundException, suggestion
from undeterred.journal.records import MediaKind
from undeterred.service.access import connect
from undeterred.storage.files import is_utf8
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.tracking import media
from undeterred.tracking.values import checked_step, plain

if TYPE_CHECKING:
    from PIL.Image import Image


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
        """Return a PIL image or, for the other kinds, a dict."""
        return media.load(self._row.kind, self._data())

    def download(self, path: str | os.PathLike[str] = "media") -> Path:
        """Write it in the folder `path` as `<title>/<series>/step<step>-<id>.png` or `.json`."""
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


class OutputOwner:
    """The methods of a trial that read its media and artifacts."""

    id: int
    _home: Home

    def list_artifacts(self) -> list[Artifact]:
        """Return the trial's artifacts."""
        with connect(self._home) as service:
            return [Artifact(self._home, row) for row in service.artifacts.of_trial(self.id)]

    def artifact(self, name: str) -> Artifact:
        """Return the artifact called `name`."""
        with connect(self._home) as service:
            row = service.artifacts.find(self.id, name) if is_utf8(name) else None
        if row is None:
            hint = suggestion(name, [artifact.name for artifact in self.list_artifacts()])
            raise NotFoundException(f"Trial {self.id} has no artifact {name!r}. {hint}")
        return Artifact(self._home, row)

    def list_media(
        self, title: str | None = None, series: str | None = None, step: int | None = None
    ) -> list[MediaItem]:
        """Return the trial's media, in the order of title, series and step.

        `title`, `series` and `step` narrow them, and one that matches nothing is an error.
        """
        with connect(self._home) as service:
            rows = service.media.of_trial(self.id)
        chosen = self._narrowed(rows, "media", title, series, step)
        return [MediaItem(self._home, row) for row in chosen]

    def image(self, title: str, series: str, step: int | None = None) -> "Image":
        """Return the image of a `title` and `series` at `step`, by default the last logged."""
        return cast("Image", self._load([MediaKind.IMAGE], title, series, step))

    def histogram(self, title: str, series: str, step: int | None = None) -> dict[str, Any]:
        """Return the histogram of a `title` and `series` at `step`, by default the last logged.

        It has `counts`, `edges` and `labels`, and says how many values were not finite.
        """
        return dict(self._load([MediaKind.HISTOGRAM], title, series, step))

    def table(self, title: str, series: str, step: int | None = None) -> dict[str, Any]:
        """Return the `columns` and `rows` of a `title` and `series` at `step`, or the last."""
        return dict(self._load([MediaKind.TABLE], title, series, step))

    def confusion_matrix(self, title: str, series: str, step: int | None = None) -> dict[str, Any]:
        """Return the `matrix` and `labels` of a `title` and `series` at `step`, or the last."""
        return dict(self._load([MediaKind.CONFUSION_MATRIX], title, series, step))

    def figure(self, title: str, series: str, step: int | None = None) -> "dict[str, Any] | Image":
        """Return the figure of a `title` and `series` at `step`, by default the last logged.

        It is a dict that plotly's `Figure` takes, or the image that a matplotlib figure became.
        """
        kinds = [MediaKind.FIGURE, MediaKind.IMAGE]
        return cast("dict[str, Any] | Image", self._load(kinds, title, series, step))

    def _load(self, kinds: list[MediaKind], title: str, series: str, step: int | None) -> Any:
        title, series = plain(str(title)), plain(str(series))
        step = None if step is None else checked_step(step)
        with connect(self._home) as service:
            row = service.media.latest(self.id, kinds, title, series, step)
            if row is None:
                rows = [row for row in service.media.of_trial(self.id) if row.kind in kinds]
                what = kinds[0].value.replace("_", " ")
                row = self._narrowed(rows, what, title, series, step)[-1]  # Says what is missing.
        return MediaItem(self._home, row).load()

    def _narrowed(
        self,
        rows: list[MediaRow],
        what: str,
        title: str | None,
        series: str | None,
        step: int | None,
    ) -> list[MediaRow]:
        wanted: list[str] = []
        for field, value in (("title", title), ("series", series), ("step", step)):
            if value is None:
                continue
            wanted.append(f"{field} {value!r}")
            known = {getattr(row, field) for row in rows}
            if value not in known:
                hint = (
                    suggestion(value, known) if isinstance(value, str) else _nearest(value, known)
                )
                raise NotFoundException(
                    f"Trial {self.id} has no {what} with {', '.join(wanted)}. {hint}"
                )
            rows = [row for row in rows if getattr(row, field) == value]
        return rows


def _nearest(step: int, known: set[int]) -> str:
    if not known:
        return "There are none."
    return f"The nearest step is {min(known, key=lambda other: abs(other - step))}."
