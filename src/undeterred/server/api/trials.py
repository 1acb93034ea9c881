"""One trial, and what it recorded besides its curves."""

import io
import itertools
import time
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Query
from starlette.responses import Response

from undeterred.catalog.results import environments, timeline
from undeterred.catalog.results.results import LogFilter
from undeterred.catalog.results.resumes import Resume
from undeterred.catalog.rows import State
from undeterred.errors import NotFoundException
from undeterred.journal.records import MediaKind
from undeterred.server.responses import as_download
from undeterred.server.routing import CurrentStore, Routes, UnrefreshedStore
from undeterred.system import tables

routes = Routes("trials")

_MAX_LINES = 10_000
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_LineId = Query(ge=0, lt=2**63)


class TrialDetail(msgspec.Struct):
    """`name`, `labels`, `managed` and `metric` are its experiment's. `status` is its own text."""

    id: int
    experiment_id: int
    name: str
    workspace: str
    project: str
    labels: list[str]
    user: str
    managed: bool
    state: State
    status: str | None
    progress: float
    steps_completed: int
    restarts: int
    seed: int
    created: float
    ended: float | None
    metric: str | None
    smaller_is_better: bool
    best_validation: float | None
    latest_training: dict[str, Any] | None
    latest_validation: dict[str, Any] | None
    hparams: dict[str, Any]
    metadata: dict[str, Any]
    error: str | None
    attempts: list[environments.AttemptSummary]
    resumes: list[Resume]


class LogLine(msgspec.Struct):
    id: int
    attempt: int
    time: float
    rank: int | None
    stream: str
    text: str


class LogPage(msgspec.Struct):
    """Oldest first. `more` means that the limit cut it short. Follow with `cursor` as `after`."""

    lines: list[LogLine]
    more: bool
    cursor: int


class MediaSeries(msgspec.Struct):
    """The items of one kind, title and series: an id for each step, in step order."""

    kind: MediaKind
    title: str
    series: str
    steps: list[int]
    ids: list[int]


class SplitSummary(msgspec.Struct):
    """`overlap` has the samples shared with each other split: null if their datasets differ."""

    name: str
    size: int
    dataset: str | None
    dataset_length: int | None
    overlap: dict[str, int | None]


class Environment(msgspec.Struct):
    """How a trial or one of its attempts was started. What was not recorded is null."""

    command: dict[str, Any] | None
    arguments: dict[str, Any] | None
    hparams: dict[str, Any] | None
    machine: dict[str, Any] | None
    git: dict[str, Any] | None
    packages: dict[str, str] | None


@routes.get("/trials/{trial_id}")
def get_trial(store: CurrentStore, trial_id: int) -> TrialDetail:
    row = store.catalog.trial(trial_id)
    experiment = store.catalog.experiment(row.experiment_id)
    attempts = store.attempts.of_trial(trial_id)
    joined = {
        "managed": experiment.managed,
        "metric": experiment.metric,
        "smaller_is_better": experiment.smaller_is_better,
        "error": environments.error_of(experiment, row, attempts),
        "attempts": attempts,
        "resumes": store.results.resumes(trial_id),
    }
    return msgspec.convert(msgspec.structs.asdict(row) | joined, TrialDetail, from_attributes=True)


@routes.get("/trials/{trial_id}/logs")
def get_logs(
    store: CurrentStore,
    trial_id: int,
    after: Annotated[int | None, _LineId] = None,
    before: Annotated[int | None, _LineId] = None,
    limit: Annotated[int, Query(ge=1, le=_MAX_LINES)] = 1000,
    search: Annotated[str, Query(max_length=1000)] = "",
    rank: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    stream: Literal["stdout", "stderr"] | None = None,
) -> LogPage:
    """The first lines that follow the id `after`, or else the last that precede `before`."""
    store.catalog.trial(trial_id)
    where = LogFilter(
        ranks=None if rank is None else [rank], streams=stream and [stream], text=search or None
    )
    # The cursor passes the lines that did not match, so that following never searches them again.
    newest = store.results.logs(trial_id, before_id=before, limit=1, newest_first=True)
    cursor = newest[0].id if newest else 0
    rows = store.results.logs(
        trial_id,
        where,
        after_id=after or 0,
        before_id=cursor + 1,
        limit=limit + 1,
        newest_first=after is None,
    )
    more, rows = len(rows) > limit, sorted(rows[:limit], key=lambda row: row.id)
    if more and after is not None:
        cursor = rows[-1].id
    return LogPage(msgspec.convert(rows, list[LogLine], from_attributes=True), more, cursor)


@routes.get("/trials/{trial_id}/media")
def list_media(store: CurrentStore, trial_id: int) -> list[MediaSeries]:
    """A step appears once for each item that was logged at it."""
    store.catalog.trial(trial_id)
    found: dict[tuple[MediaKind, str, str], MediaSeries] = {}
    for row in store.media.of_trial(trial_id):
        key = row.kind, row.title, row.series
        series = found.setdefault(key, MediaSeries(*key, [], []))
        series.steps.append(row.step)
        series.ids.append(row.id)
    return list(found.values())


@routes.get("/media/{media_id}")
def get_media(store: UnrefreshedStore, media_id: int) -> Response:
    """An image as PNG, and any other kind as the JSON that it is stored as."""
    if abs(media_id) >= 2**63:
        raise NotFoundException(f"There is no media item {media_id}.")
    data = store.media.data(media_id)
    is_image = data.startswith(_PNG_SIGNATURE)
    suffix, media_type = ("png", "image/png") if is_image else ("json", "application/json")
    headers = as_download(f"media-{media_id}.{suffix}")
    return Response(data, media_type=media_type, headers=headers)


@routes.get("/trials/{trial_id}/splits")
def list_splits(store: CurrentStore, trial_id: int) -> list[SplitSummary]:
    store.catalog.trial(trial_id)
    splits = store.results.splits(trial_id)
    overlaps: dict[str, dict[str, int | None]] = {name: {} for name in splits}
    for one, other in itertools.combinations(splits, 2):
        overlaps[one][other] = overlaps[other][one] = splits[one].overlap(splits[other])
    return [
        SplitSummary(name, len(split.ids), split.dataset, split.dataset_length, overlaps[name])
        for name, split in splits.items()
    ]


@routes.get("/trials/{trial_id}/splits/download")
def download_splits(store: CurrentStore, trial_id: int, name: str | None = None) -> Response:
    """CSV with a row for each sample of the split `name`, or of every split."""
    store.catalog.trial(trial_id)
    splits = store.results.splits(trial_id)
    if name is not None and name not in splits:
        raise NotFoundException(f"Trial {trial_id} has no split {name!r}.")
    chosen, text = splits if name is None else [name], io.StringIO()
    tables.write_csv(text, ["split", "id"], ((n, i) for n in chosen for i in splits[n].ids))
    headers = as_download(f"trial-{trial_id}-{name or 'splits'}.csv")
    return Response(text.getvalue(), media_type="text/csv", headers=headers)


@routes.get("/trials/{trial_id}/environment")
def get_environment(store: CurrentStore, trial_id: int, attempt: int | None = None) -> Environment:
    """What the trial began with, or what one `attempt` recorded for itself."""
    trial, attempts = store.catalog.trial(trial_id), store.attempts.of_trial(trial_id)
    experiment = store.catalog.experiment(trial.experiment_id)
    if attempt is None:
        known = environments.provenance_of(experiment, attempts)
        packages = environments.packages_of(experiment, attempts)
        return Environment(**{p: known.get(p) for p in environments.PARTS}, packages=packages)
    if not 1 <= attempt <= len(attempts):
        raise NotFoundException(f"Trial {trial_id} has no attempt {attempt}.")
    chosen = environments.describe_attempts(experiment, trial, attempts)[attempt - 1]
    return msgspec.convert(chosen, Environment, from_attributes=True)


@routes.get("/trials/{trial_id}/timeline")
def get_timeline(store: CurrentStore, trial_id: int) -> list[timeline.Span]:
    """Where its time went. Each stretch is named by what the trial recorded at its end."""
    trial, attempts = store.catalog.trial(trial_id), store.attempts.of_trial(trial_id)
    return timeline.of_trial(store.database, trial, attempts, time.time())
