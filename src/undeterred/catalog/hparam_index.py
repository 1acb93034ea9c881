"""Keep a trial's hyperparameters in a form that SQL can compare."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import schema as t

_FORGET = t.hparams.delete().where(t.hparams.c.trial_id == sa.bindparam("trial"))


def write(connection: sa.Connection, trial_id: int, hparams: Mapping[str, Any]) -> None:
    """Index a trial's hyperparameters. Call it whenever `trials.hparams` is set."""
    connection.execute(_FORGET, {"trial": trial_id})
    named = dict(leaves(hparams)).items()
    if rows := [{"trial_id": trial_id, "name": name, **_columns(value)} for name, value in named]:
        connection.execute(t.hparams.insert(), rows)


def leaves(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _columns(value: Any) -> dict[str, Any]:
    if isinstance(value, int) and abs(value) >= 2**53:  # The digits tell it from its neighbours.
        return {"number": float(str(value)), "text": str(value)}
    if isinstance(value, int | float):
        return {"number": None if math.isnan(value) else float(value), "text": None}
    return {"number": None, "text": value if isinstance(value, str | None) else json.dumps(value)}
