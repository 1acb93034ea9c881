"""Turn a filter's tree into SQL over `trials` joined to its experiment, project and workspace."""

import datetime
import functools
import json
import operator
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.entities import experiments, ranking
from undeterred.catalog.queries.filters import (
    And,
    Attribute,
    Comparison,
    Field,
    Filter,
    Hparam,
    Metric,
    Not,
    Or,
    SortKey,
)
from undeterred.catalog.results.results import series_statistic
from undeterred.catalog.rows import State
from undeterred.errors import InvalidFilter, UndeterredError
from undeterred.system.masking import secrets_in

_Condition = sa.ColumnElement[bool]
_LABELS, _NAME, _STATE = Attribute("labels"), Attribute("name"), Attribute("state")
_TIMES = (Attribute("created"), Attribute("ended"))
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBERS: dict[str, sa.ColumnElement[Any]] = {
    "id": t.trials.c.id,
    "experiment_id": t.trials.c.experiment_id,
    "created": t.trials.c.created,
    "ended": t.trials.c.ended,
    "steps_completed": experiments.STEPS_COMPLETED,
    "best_validation": ranking.BEST_VALIDATION,
}
_TEXTS: dict[str, sa.ColumnElement[Any]] = {
    "name": t.experiments.c.name,
    "project": t.projects.c.name,
    "workspace": t.workspaces.c.name,
    "state": t.trials.c.state,
    "task_type": t.experiments.c.task_type,
    "user": t.experiments.c.username,
}
_LABELS_AS_STORED = sa.type_coerce(t.experiments.c.labels, sa.Text)


class Compiler:
    """Compiles filters and sort keys to SQL."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def condition(self, tree: Filter) -> _Condition:
        """Compile a filter. A comparison with a missing value counts as false throughout."""
        match tree:
            case And():
                return sa.and_(sa.true(), *map(self.condition, tree.operands))
            case Or():
                return sa.or_(*map(self.condition, tree.operands))
            case Not():
                return _untrue(self.condition(tree.operand))
            case Comparison():
                if tree.field == _LABELS:
                    return self._of_labels(tree)
                return _compared(tree, self._sides(tree.field))

    def ordering(self, key: SortKey) -> list[sa.ColumnElement[Any]]:
        """Compile a sort key: numbers, then text, then missing values, in either direction."""
        if key.field == _LABELS:
            raise UndeterredError("Trials cannot be sorted by their labels.")
        direction = sa.desc if key.descending else sa.asc
        return [direction(side).nulls_last() for side in self._sides(key.field).values()]

    def _sides(self, field: Field) -> dict[type, sa.ColumnElement[Any]]:
        """Its text is what the reader is shown, or a secret could be found letter by letter."""
        sides, masks = _sides(field), self._connection.get_execution_options().get("masks")
        if masks and (isinstance(field, Hparam) or field == _NAME):
            hparam = field.name if isinstance(field, Hparam) else ""
            if shown := masks.shown_texts(self._connection, hparam):
                sides = sides | {str: sa.case(shown, value=sides[str], else_=sides[str])}
            if hparam and secrets_in(10**8, hparam):  # It may be a password of digits.
                held = sa.select(t.hparams.c.number).filter_by(name=hparam).distinct()
                whole = (n for n in self._connection.scalars(held) if n and n.is_integer())
                hidden = [number for number in whole if secrets_in(int(number), hparam)]
                sides = sides | {float: sa.case((sides[float].not_in(hidden), sides[float]))}
        return sides

    def _of_labels(self, comparison: Comparison) -> _Condition:
        """Databases share no way to look inside JSON, so the lists that match are picked here."""
        if comparison.operator in _ORDERINGS:
            raise InvalidFilter(
                'labels have no order; try labels contains "x"', comparison.position
            )
        if not all(isinstance(value, str) for value in comparison.values):
            raise InvalidFilter("labels are text, which goes in quotes", comparison.position)
        matching = [
            stored
            for stored, labels in self._label_lists.items()
            if (labels.intersection(comparison.values) if comparison.values else labels)
        ]
        has_one = _LABELS_AS_STORED.in_(matching)
        return ~has_one if comparison.operator == "not in" else has_one

    @functools.cached_property
    def _label_lists(self) -> dict[str, set[str]]:
        lists = self._connection.scalars(sa.select(_LABELS_AS_STORED).distinct())
        return {stored: set(json.loads(stored)) for stored in lists}


def _compared(comparison: Comparison, sides: dict[type, sa.ColumnElement[Any]]) -> _Condition:
    present = sa.or_(*(side.is_not(None) for side in sides.values()))
    if comparison.operator == "is not null":
        return present
    values = [_understood(comparison, value) for value in comparison.values]
    if any(type(value) not in sides for value in values):
        kind = "text, which goes in quotes" if str in sides else "a number, and not text"
        name = " ".join(str(comparison.field).splitlines())
        raise InvalidFilter(f"{name} is {kind}", comparison.position)
    if comparison.operator in _ORDERINGS:
        ordered: _Condition = _ORDERINGS[comparison.operator](sides[type(values[0])], values[0])
        return ordered
    if comparison.operator == "contains":
        if not isinstance(values[0], str):
            raise InvalidFilter("'contains' works only on text", comparison.position)
        return sides[str].icontains(values[0], autoescape=True)
    by_kind = {kind: [value for value in values if type(value) is kind] for kind in sides}
    listed = sa.or_(*(sides[kind].in_(some) for kind, some in by_kind.items() if some))
    digits = [str(value) for value in comparison.values if type(value) is int]
    if digits and isinstance(comparison.field, Hparam):  # Long integers share their nearest float.
        listed &= sides[float].is_(None) | sides[str].is_(None) | sides[str].in_(digits)
    return listed if comparison.operator == "in" else present & _untrue(listed)


def _understood(comparison: Comparison, value: float | str) -> float | str:
    """Dates become seconds, and states take their stored spelling."""
    if isinstance(value, str) and comparison.field in _TIMES:
        try:
            return datetime.datetime.fromisoformat(value.replace("Z", "+00:00")).timestamp()
        except (ValueError, OverflowError):
            cause = f'{value!r} is not a time such as "2025-03-01" or "2025-03-01 14:30"'
            raise InvalidFilter(cause, comparison.position) from None
    if isinstance(value, str) and comparison.field == _STATE and comparison.operator != "contains":
        if value.upper() not in State.__members__:
            cause = f"{value!r} is not a state; they are {', '.join(State.__members__)}"
            raise InvalidFilter(cause, comparison.position)
        return value.upper()
    return value if isinstance(value, str) else float(value)


@functools.lru_cache(maxsize=256)
def _sides(field: Field) -> dict[type, sa.ColumnElement[Any]]:
    """A field's value as a number, as text or, for a hyperparameter, as whichever it is."""
    match field:
        case Attribute(name) if name in _TEXTS:
            return {str: _TEXTS[name]}
        case Attribute(name):
            return {float: sa.type_coerce(_NUMBERS[name], sa.Double)}
        case Hparam(name):
            own = (t.hparams.c.trial_id == t.trials.c.id, t.hparams.c.name == name)
            return {
                float: sa.select(t.hparams.c.number).where(*own).scalar_subquery(),
                str: sa.select(t.hparams.c.text).where(*own).scalar_subquery(),
            }
        case Metric(group, name, statistic):
            value = sa.select(series_statistic(statistic)).select_from(t.series)
            own = (t.series.c.group == group, t.series.c.name == name)
            return {
                float: value.where(t.series.c.trial_id == t.trials.c.id, *own).scalar_subquery()
            }


def _untrue(condition: _Condition) -> _Condition:
    return sa.Grouping(condition).is_not(sa.true())
