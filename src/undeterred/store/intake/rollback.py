"""Hide what a trial recorded past the point that it went back to. Nothing is deleted.

Hiding is done once, here, so that every read is a plain `WHERE NOT hidden` and every chunk's
summary describes only points that show.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from undeterred.store import schema as t
from undeterred.store.intake.records import SYSTEM
from undeterred.store.reading.series import Series, decode_chunk, encode_chunk
from undeterred.store.rows import CheckpointRow

_BEFORE_ANY_STEP = -(2**63)


def hide_after_checkpoint(
    connection: sa.Connection, trial_id: int, checkpoint: CheckpointRow | None
) -> None:
    step = checkpoint.step if checkpoint else _BEFORE_ANY_STEP
    for table in (t.reports, t.checkpoints):
        past = table.update().where(table.c.trial_id == trial_id, table.c.step > step)
        connection.execute(past.values(hidden=True))

    results = (t.series.c.trial_id == trial_id, t.series.c.group != SYSTEM)
    by_step = [*results, t.chunks.c.max_step > step]
    media_is_past = t.media.c.step > step
    if checkpoint and (moment := checkpoint.replays_after) is not None:
        # `run.log` steps may count epochs or samples, so only time tells what will be redone.
        by_time = [*results, t.series.c.free_steps, t.chunks.c.max_time > moment]
        _hide_points(connection, by_time, lambda points: points.time > moment)
        by_step.append(~t.series.c.free_steps)
        media_is_past = t.media.c.time > moment
    _hide_points(connection, by_step, lambda points: points.step > step)
    shown = t.media.update().where(t.media.c.trial_id == trial_id, ~t.media.c.hidden)
    connection.execute(shown.where(media_is_past).values(hidden=True))


def hide_rereported(
    connection: sa.Connection, attempt: "sa.Row[Any]", group: str, step: int
) -> None:
    """A script may go back further than its latest checkpoint; its reports show how far."""
    superseded = t.reports.update().where(
        t.reports.c.trial_id == attempt.trial_id,
        t.reports.c.group == group,
        t.reports.c.step >= step,
        t.reports.c.attempt_id != attempt.id,
    )
    connection.execute(superseded.values(hidden=True))
    candidates = [
        t.series.c.trial_id == attempt.trial_id,
        t.series.c.group == group,
        ~t.series.c.free_steps,
        t.chunks.c.max_step >= step,
        t.chunks.c.attempt_id != attempt.id,
    ]
    _hide_points(connection, candidates, lambda points: points.step >= step)


def _hide_points(
    connection: sa.Connection,
    candidates: list[sa.ColumnElement[bool]],
    is_past: Callable[[Series], NDArray[np.bool_]],
) -> None:
    query = sa.select(t.chunks.c.id).join(t.series).where(~t.chunks.c.hidden, *candidates)
    for chunk_id in connection.scalars(query).all():
        chunk = connection.execute(t.chunks.select().where(t.chunks.c.id == chunk_id)).one()
        points = decode_chunk(chunk.data)
        past = is_past(points)
        update = t.chunks.update().where(t.chunks.c.id == chunk_id)
        if past.all():
            connection.execute(update.values(hidden=True))
        elif past.any():
            connection.execute(update.values(encode_chunk(points[~past])))
            owner = {"series_id": chunk.series_id, "attempt_id": chunk.attempt_id, "hidden": True}
            connection.execute(t.chunks.insert(), {**encode_chunk(points[past]), **owner})
