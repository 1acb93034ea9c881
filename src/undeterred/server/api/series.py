"""Series: their names, their curves for a chart, and all their points as CSV."""

import math
from collections.abc import Iterator
from typing import Annotated

from fastapi import Query
from starlette.responses import StreamingResponse

from undeterred.catalog.results.curves import Axis, Curve, Curves, Milestone, SeriesListing, Window
from undeterred.catalog.series import Series
from undeterred.journal.records import TRAINING
from undeterred.server.responses import as_download
from undeterred.server.routing import CurrentStore, Routes

routes = Routes("series")

TrialIds = Annotated[list[int], Query(min_length=1, max_length=200)]


@routes.get("/series")
def list_series(store: CurrentStore, trial: TrialIds) -> SeriesListing:
    """The series that any of these trials has."""
    return Curves(store.database).listing(trial)


@routes.get("/curves")
def get_curves(
    *,
    store: CurrentStore,
    trial: TrialIds,
    name: Annotated[list[str], Query(min_length=1, max_length=100)],
    group: Annotated[tuple[str, ...], Query(max_length=100)] = (),
    axis: Axis = Axis.STEP,
    start: float | None = None,
    end: float | None = None,
    points: Annotated[int, Query(ge=2, le=20_000)] = 2000,
) -> list[Curve]:
    """A curve for each of these names that each trial has, in the given groups or in any.

    A curve with no more than `points` between `start` and `end` comes whole. A longer one is cut
    into half as many buckets, so that it keeps every spike, NaN and infinity. The time axis counts
    seconds since the trial began.
    """
    window = Window(axis, -math.inf if start is None else start, math.inf if end is None else end)
    return Curves(store.database).within(window, trial, group, name, points)


@routes.get("/trials/{trial_id}/milestones")
def list_milestones(store: CurrentStore, trial_id: int) -> list[Milestone]:
    """Where a trial restarted and saved checkpoints, on both axes of its curves."""
    return Curves(store.database).milestones(trial_id)


@routes.get("/trials/{trial_id}/series.csv")
def download_series(
    store: CurrentStore, trial_id: int, name: str, group: str = TRAINING
) -> StreamingResponse:
    """Every point of one series, as step, value and time."""
    pieces = Curves(store.database).pieces(trial_id, group, name)
    headers = as_download(f"trial-{trial_id}-{group}-{name}.csv".replace("/", "-"))
    return StreamingResponse(_as_csv(pieces), media_type="text/csv", headers=headers)


def _as_csv(pieces: Iterator[Series]) -> Iterator[str]:
    for index, piece in enumerate(pieces):
        text = piece.to_csv() or ""
        yield text.partition("\n")[2] if index else text
