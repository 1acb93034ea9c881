"""Read a trial's log in pages: from its start, from its end, or as it grows."""

import datetime
import itertools
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from undeterred.catalog.results.results import LogFilter
from undeterred.catalog.rows import LogRow, State
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest, require_counts
from undeterred.system.home import Home

Moment = str | float | datetime.datetime

_PAGE_LINES = 10_000
_FOLLOW_SECONDS = 0.2
_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_LEVEL_PREFIX = re.compile(f"({'|'.join(_LEVELS)}):")


def read_log(
    home: Home,
    trial_id: int,
    *,
    follow: bool = False,
    head: int | None = None,
    tail: int | None = None,
    rank_ids: Sequence[int] | None = None,
    stdtypes: Sequence[str] | None = None,
    min_level: str | None = None,
    timestamp_before: Moment | None = None,
    timestamp_after: Moment | None = None,
    search_text: str | None = None,
) -> Iterator[LogRow]:
    """Iterate over a trial's lines. A bad argument is refused at the call, not at the first."""
    require_counts(head=head, tail=tail)
    if head is not None and tail is not None:
        raise InvalidRequest("Give head or tail, not both.")
    streams = [stdtypes] if isinstance(stdtypes, str) else stdtypes
    for stream in streams or ():
        if stream not in ("stdout", "stderr"):
            raise InvalidRequest(f"A stdtype is stdout or stderr, not {stream!r}.")
    where = LogFilter(
        ranks=rank_ids or None,
        streams=streams or None,
        after=_seconds(timestamp_after),
        before=_seconds(timestamp_before),
        text=search_text,
    )
    log = _Log(home, trial_id, where, _levels_from(min_level or _LEVELS[0]))
    return itertools.islice(log.after(0, follow), head) if tail is None else log.last(tail, follow)


def level_of(row: LogRow) -> str:
    """A line's level is the one that it begins with, as in `LOG_FORMAT`."""
    found = _LEVEL_PREFIX.match(row.text)
    return found[1] if found else "INFO"


def format_line(row: LogRow) -> str:
    rank = "" if row.rank is None else f" [rank={row.rank}]"
    moment = datetime.datetime.fromtimestamp(row.time, datetime.timezone.utc)
    return f"[{moment:%Y-%m-%dT%H:%M:%S.%fZ}]{rank} || {row.text}"


@dataclass(frozen=True)
class _Log:
    home: Home
    trial_id: int
    where: LogFilter
    levels: Sequence[str]

    def after(self, seen_id: int, follow: bool) -> Iterator[LogRow]:
        while True:
            with connect(self.home) as service:
                # Asked first: a trial that ends between the two queries may have written more.
                state = service.catalog.trial(self.trial_id).state
                page = service.results.logs(
                    self.trial_id, self.where, after_id=seen_id, limit=_PAGE_LINES
                )
            yield from (row for row in page if level_of(row) in self.levels)
            seen_id = page[-1].id if page else seen_id
            if len(page) < _PAGE_LINES:
                if not follow or state not in (State.QUEUED, State.RUNNING):
                    return
                time.sleep(_FOLLOW_SECONDS)

    def last(self, count: int, follow: bool) -> Iterator[LogRow]:
        with connect(self.home) as service:
            newest = service.results.logs(self.trial_id, limit=1, newest_first=True)
        newest_id = newest[0].id if newest else 0
        yield from reversed(list(itertools.islice(self._before(newest_id + 1), count)))
        if follow:
            yield from self.after(newest_id, follow)

    def _before(self, seen_id: int) -> Iterator[LogRow]:
        while True:
            with connect(self.home) as service:
                page = service.results.logs(
                    self.trial_id,
                    self.where,
                    before_id=seen_id,
                    limit=_PAGE_LINES,
                    newest_first=True,
                )
            yield from (row for row in page if level_of(row) in self.levels)
            if len(page) < _PAGE_LINES:
                return
            seen_id = page[-1].id


def _levels_from(lowest: str) -> Sequence[str]:
    if str(lowest).upper() not in _LEVELS:
        raise InvalidRequest(f"A log level is one of {', '.join(_LEVELS)}, not {lowest!r}.")
    return _LEVELS[_LEVELS.index(lowest.upper()) :]


def _seconds(moment: Moment | None) -> float | None:
    if moment is None:
        return None
    # Before Python 3.11, `fromisoformat` reads too little of RFC 3339.
    import pydantic

    try:
        return pydantic.TypeAdapter(datetime.datetime).validate_python(moment).timestamp()
    except (ValueError, OverflowError):
        raise InvalidRequest(
            f"{moment!r} is not a time. Write it as 2025-03-01T12:00:00Z, or in seconds since 1970."
        ) from None
