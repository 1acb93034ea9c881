"""What a live display shows of an experiment."""

from typing import Annotated

import msgspec

from undeterred.catalog.entities import ranking
from undeterred.catalog.rows import LogRow, State
from undeterred.catalog.runs.supervision import SearchEvent, Supervision
from undeterred.catalog.store import Store
from undeterred.system.masking import Masker

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_MOST_LINES = 10_000


class Cursor(msgspec.Struct, frozen=True):
    log_id: _Count
    notice_bytes: _Count


class News(msgspec.Struct, frozen=True):
    """An experiment's new log lines and notices. `is_last` once its supervisor has exited."""

    cursor: Cursor
    lines: list[LogRow]
    notices: list[str]
    waiting_for: list[str]
    is_last: bool


class Progress:
    def __init__(self, store: Store) -> None:
        self._store = store

    def validations_after(
        self, experiment_id: int, report_id: int
    ) -> tuple[list[SearchEvent], int]:
        events, newest = Supervision(self._store, experiment_id).validations_after(report_id)
        if events:
            mask = self._masker(experiment_id).value
            events = [msgspec.structs.replace(e, metrics=mask(e.metrics)) for e in events]
        return events, newest

    def leaders(self, experiment_id: int, count: _Count) -> list[int]:
        return ranking.leaders(self._store.database, experiment_id, count)

    def count_trials(self, experiment_id: int) -> dict[State, int]:
        return Supervision(self._store, experiment_id).count_trials()

    def cursor(self, experiment_id: int) -> Cursor:
        """Where `news` of what happens from now on begins."""
        self._store.catalog.experiment(experiment_id)
        newest = Supervision(self._store, experiment_id).newest_log_id()
        return Cursor(newest, len(self._notices(experiment_id, 0)))

    def news(self, experiment_id: int, since: Cursor) -> News:
        from undeterred.orchestration.host import slots

        # Asked first: a supervisor that ends between the queries may have said more.
        supervisor = self._store.catalog.experiment(experiment_id).supervisor
        lines, log_id = Supervision(self._store, experiment_id).logs_after(
            since.log_id, _MOST_LINES
        )
        said = self._notices(experiment_id, since.notice_bytes)
        claims = slots.claims()
        own = [claim for claim in claims if supervisor and claim.pid == supervisor.pid]
        is_waiting = any(claim.is_waiting and not claim.held for claim in own)
        return News(
            Cursor(log_id, since.notice_bytes + len(said)),
            lines,
            self._masker(experiment_id).text(said.decode(errors="replace")).splitlines(),
            [claim.purpose for claim in claims if claim.held and is_waiting],
            is_last=supervisor is None and len(lines) < _MOST_LINES,
        )

    def _masker(self, experiment_id: int) -> Masker:
        return Masker({}, self._store.masks.secrets(experiment_id).texts)

    def _notices(self, experiment_id: int, start: int) -> bytes:
        from undeterred.orchestration.control import supervisor_log

        path = supervisor_log(self._store.home, experiment_id)
        if not path.exists() or path.stat().st_size <= start:
            return b""
        with path.open("rb") as file:
            file.seek(start)
            return file.read()
