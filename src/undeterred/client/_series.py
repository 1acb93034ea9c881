"""Read a trial's series by name: one of them, or several as a table."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from undeterred.catalog.series import Series, join, make_series
from undeterred.errors import NotFoundException, suggestion
from undeterred.service.arguments import InvalidRequest
from undeterred.service.operations import Service
from undeterred.system.tables import Table


def one(service: Service, trial_id: int, name: str, group: str | None, superseded: bool) -> Series:
    groups = service.results.series_groups(trial_id, name, superseded)
    if group is None and len(groups) > 1:
        raise InvalidRequest(
            f"Trial {trial_id} has {len(groups)} series named {name!r}. "
            f"Say which group: {_either(groups)}."
        )
    if not groups or group not in (None, *groups):
        _refuse(service, trial_id, name, group)
    return service.results.series(trial_id, group or groups[0], name, superseded)


def table(service: Service, trial_id: int, names: Sequence[str] | None, group: str | None) -> Table:
    """A row for each point. Lining series up by step would lose those whose steps repeat."""
    everything = service.results.series_summaries(trial_id)
    rows = [row for row in everything if group in (None, row.group)]
    if names is not None:
        places = {name: place for place, name in enumerate(names)}
        rows = sorted((row for row in rows if row.name in places), key=lambda row: places[row.name])
        if missing := places.keys() - {row.name for row in rows}:
            _refuse(service, trial_id, min(missing), group)
    elif group is not None and not rows:
        hint = suggestion(group, {row.group for row in everything})
        raise NotFoundException(f"Trial {trial_id} has no series in group {group!r}. {hint}")
    read = service.results.series_by_id([row.id for row in rows])
    rows = [row for row in rows if row.id in read]  # A restart may have just hidden one.
    sizes = [len(read[row.id]) for row in rows]
    points = join([make_series([], [], []), *(read[row.id] for row in rows)])
    groups = np.array([row.group for row in rows], object).repeat(sizes)
    labels = np.array([row.name for row in rows], object).repeat(sizes)
    return Table(
        {
            "group": groups,
            "name": labels,
            "step": points.step,
            "value": points.value,
            "time": points.time,
        }
    )


def _refuse(service: Service, trial_id: int, name: str, group: str | None) -> NoReturn:
    if groups := service.results.series_groups(trial_id, name):
        raise NotFoundException(
            f"Trial {trial_id} has no series {name!r} in group {group!r}. Try {_either(groups)}."
        )
    hint = suggestion(name, {known for _, known in service.results.series_names(trial_id)})
    raise NotFoundException(f"Trial {trial_id} has no series {name!r}. {hint}")


def _either(groups: Sequence[str]) -> str:
    return " or ".join(map(repr, groups))
