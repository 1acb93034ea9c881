"""What a trial's next attempt takes over from the earlier ones, and what it leaves behind."""

import itertools
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.ingestion import rollback
from undeterred.catalog.ingestion.sections import Bookmark, Cut, Places
from undeterred.catalog.rows import CheckpointRow
from undeterred.journal.records import SYSTEM, Outcome, StepCounts


def go_back(
    connection: sa.Connection, trial_id: int, checkpoint: CheckpointRow | None, *, managed: bool
) -> Bookmark:
    """Hide what our own loop will do again, and return the next attempt's first bookmark.

    Default steps go back to their count at the checkpoint. Without one they carry on, as the
    script may resume from a file of its own. So they do in a plain run that had completed.
    """
    query = sa.select(*t.attempts.c["id", "outcome", "bookmark"]).filter_by(trial_id=trial_id)
    earlier = connection.execute(query.order_by(t.attempts.c.id)).all()
    cut = Cut.at_checkpoint(connection, checkpoint.uuid) if checkpoint else _loop_start(earlier)
    if managed and cut.is_own_loop:
        rollback.hide_past(connection, trial_id, cut)
        if checkpoint is None:
            return Bookmark(went_back=True)

    has_completed = any(a.id >= cut.attempt_id and a.outcome == Outcome.COMPLETED for a in earlier)
    if checkpoint and (managed or not has_completed):
        saved = sa.select(t.checkpoints.c.step_counts).filter_by(uuid=checkpoint.uuid)
        if (at_save := connection.scalar(saved)) is not None:
            return Bookmark(counts=msgspec.convert(at_save, StepCounts), went_back=True)
    bookmarks = [Bookmark.of(attempt.bookmark) for attempt in earlier]
    counts = [bookmark.counts for bookmark in bookmarks if managed]
    if not managed or any(bookmark.is_partial for bookmark in bookmarks):
        last = last_steps(connection, trial_id)
        latest = max((step for group, step in last.items() if group != SYSTEM), default=0)
        counts.append(StepCounts({group: step + 1 for group, step in last.items()}, latest))
    return Bookmark(counts=_furthest(counts))


def step_counts(connection: sa.Connection, attempt_uuid: str) -> StepCounts:
    """Return where an attempt's default steps stand now."""
    attempt = connection.execute(t.attempts.select().filter_by(uuid=attempt_uuid)).first()
    if attempt is None:
        return StepCounts()  # Its experiment was deleted.
    bookmark, c = Bookmark.of(attempt.bookmark), t.media.c
    cut = Cut.at_checkpoint(connection, attempt.checkpoint_uuid)
    query = sa.select(*c["title", "series", "attempt_id", "section", "step", "time"])
    items = connection.execute(query.where(c.trial_id == attempt.trial_id, ~c.hidden)).all()
    if items and bookmark.went_back:
        places = Places.of_rows(items)
        counted = ~cut.is_past(places, free_steps=True) | (places.attempt_id == attempt.id)
        items = [*itertools.compress(items, counted)]
    last = {(item.title, item.series): item.step for item in sorted(items, key=lambda i: i.step)}
    media = [(title, series, step) for (title, series), step in last.items()]
    return msgspec.structs.replace(bookmark.counts, media=media, of_own_loop=cut.is_own_loop)


def best_without_repeats(connection: sa.Connection, attempt_uuid: str) -> float | None:
    """Return the experiment's best validation, but for those that an attempt is to do again."""
    own = sa.select(t.attempts, t.trials.c.experiment_id).join(t.trials)
    if (
        attempt := connection.execute(own.where(t.attempts.c.uuid == attempt_uuid)).first()
    ) is None:
        return None
    c, cut = t.reports.c, Cut.at_checkpoint(connection, attempt.checkpoint_uuid)
    query = sa.select(*c["trial_id", "attempt_id", "section", "step", "time", "score"])
    query = query.where(c.experiment_id == attempt.experiment_id, c.score.is_not(None), ~c.hidden)
    direction = sa.select(t.experiments.c.smaller_is_better).filter_by(id=attempt.experiment_id)
    sign = 1 if connection.scalar(direction) else -1
    with connection.execute(query.order_by(c.score)) as best_first:
        for row in best_first:
            is_earlier = row.trial_id == attempt.trial_id and row.attempt_id != attempt.id
            is_past = cut.is_past(Places.of_rows([row]), free_steps=False)[0]
            if not (is_earlier and is_past and row.step != cut.step):
                return float(sign * row.score)
    return None


def last_steps(connection: sa.Connection, trial_id: int) -> dict[str, int]:
    """Return the highest step that shows in each group."""
    query = sa.select(t.series.c.group, sa.func.max(t.chunks.c.max_step)).join(t.chunks)
    query = query.where(t.series.c.trial_id == trial_id, ~t.chunks.c.hidden)
    return dict(connection.execute(query.group_by(t.series.c.group)).all())


def _furthest(counts: Sequence[StepCounts]) -> StepCounts:
    """An attempt that died early may have logged only its set-up, at a low step."""
    by_step = sorted((step, group) for one in counts for group, step in one.groups.items())
    return StepCounts({group: step for step, group in by_step}, max(one.latest for one in counts))


def _loop_start(attempts: "Sequence[sa.Row[int, str, object]]") -> Cut:
    for attempt in attempts:
        if (section := Bookmark.of(attempt.bookmark).before_loop) is not None:
            return Cut(attempt.id, section, is_own_loop=True)
    return Cut()
