"""A trial's media and artifacts."""

from typing import TYPE_CHECKING, Any, cast

from undeterred.catalog.results.attachments import MediaRow
from undeterred.client._artifact import Artifact
from undeterred.client._media_item import MediaItem
from undeterred.errors import NotFoundException, suggestion
from undeterred.journal.records import MediaKind
from undeterred.service.access import connect
from undeterred.storage.files import is_utf8
from undeterred.system.home import Home
from undeterred.tracking.values import checked_step, plain

if TYPE_CHECKING:
    from PIL.Image import Image


class OutputOwner:
    """Without a `step`, each of the methods that read media gives the last one logged."""

    id: int
    _home: Home

    def list_artifacts(self) -> list[Artifact]:
        with connect(self._home) as service:
            return [Artifact(self._home, row) for row in service.artifacts.of_trial(self.id)]

    def artifact(self, name: str) -> Artifact:
        with connect(self._home) as service:
            row = service.artifacts.find(self.id, name) if is_utf8(name) else None
        if row is None:
            hint = suggestion(name, [artifact.name for artifact in self.list_artifacts()])
            raise NotFoundException(f"Trial {self.id} has no artifact {name!r}. {hint}")
        return Artifact(self._home, row)

    def list_media(
        self, title: str | None = None, series: str | None = None, step: int | None = None
    ) -> list[MediaItem]:
        """In the order of title, series and step. An argument that matches nothing is an error."""
        with connect(self._home) as service:
            rows = service.media.of_trial(self.id)
        chosen = self._narrowed(rows, "media", title, series, step)
        return [MediaItem(self._home, row) for row in chosen]

    def image(self, title: str, series: str, step: int | None = None) -> "Image":
        return cast("Image", self._load([MediaKind.IMAGE], title, series, step))

    def histogram(self, title: str, series: str, step: int | None = None) -> dict[str, Any]:
        """`counts`, `edges` and `labels`, and how many values were not finite."""
        return dict(self._load([MediaKind.HISTOGRAM], title, series, step))

    def table(self, title: str, series: str, step: int | None = None) -> dict[str, Any]:
        """`columns` and `rows`."""
        return dict(self._load([MediaKind.TABLE], title, series, step))

    def confusion_matrix(self, title: str, series: str, step: int | None = None) -> dict[str, Any]:
        """`matrix` and `labels`."""
        return dict(self._load([MediaKind.CONFUSION_MATRIX], title, series, step))

    def figure(self, title: str, series: str, step: int | None = None) -> "dict[str, Any] | Image":
        """A dict that plotly's `Figure` takes, or the image that a matplotlib figure became."""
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
