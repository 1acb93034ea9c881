"""ClearML's plots as figures in Plotly's format, which are plain dicts."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from undeterred.journal.records import overlaid
from undeterred.tracking import foreign, tables

Trace = dict[str, Any]
Labels = Sequence[str] | None
Layout = Mapping[str, Any] | None


@dataclasses.dataclass
class SeriesInfo:
    """One line of a plot. `data` has a row of x and y for each point."""

    name: str
    data: Any
    labels: Labels = None


def figure(traces: Iterable[Trace], layout: Mapping[str, Any], extra: Layout) -> dict[str, Any]:
    data = [_pruned(trace) for trace in traces]
    return {"data": data, "layout": overlaid(_pruned(layout), dict(extra or {}))}


def heading(title: str, series: str | None, comment: str | None = None) -> dict[str, Any]:
    text = title if series in (None, title) else f"{title}/{series}"
    return {"title": {"text": f"{text}: {comment}" if comment else text}}


def axes(**titles: str | None) -> dict[str, Any]:
    return {axis: {"title": {"text": text}} for axis, text in titles.items()}


def bars(series: str, values: Any, labels: Labels, xlabels: Labels) -> list[Trace]:
    """A trace for each row of `values`."""
    rows = _matrix("values", np.atleast_2d(np.array(listed(values), object)))
    names = [series] if labels is None else list(labels)
    if len(names) == 1:
        names *= len(rows)
    if len(names) != len(rows):
        raise ValueError(f"There are {len(names)} labels for {len(rows)} rows of values.")
    return [
        {"type": "bar", "name": name, "x": xlabels, "y": row}
        for name, row in zip(names, rows, strict=True)
    ]


def points(series: SeriesInfo, coordinates: str, mode: str) -> Trace:
    """`coordinates` is "xy" or "xyz"."""
    rows = _matrix("The points", series.data)
    if rows.shape[1] != len(coordinates):
        raise ValueError(f"Each point needs {len(coordinates)} coordinates, not {rows.shape[1]}.")
    kind = "scatter3d" if "z" in coordinates else "scatter"
    columns = dict(zip(coordinates, rows.T, strict=True))
    return {"type": kind, "name": series.name, "mode": mode, "text": series.labels, **columns}


def clouds(series: str, scatter: Any, labels: Any, mode: str) -> list[Trace]:
    """One set of points in space, or a list of sets with a list of labels for each."""
    sets = listed(scatter)
    if not sets or np.ndim(sets[0]) < 2:
        return [points(SeriesInfo(series, sets, labels), "xyz", mode)]
    labelled = zip(sets, labels or [None] * len(sets), strict=True)
    return [points(SeriesInfo(series, *pair), "xyz", mode) for pair in labelled]


def grid(kind: str, matrix: Any, xlabels: Labels, ylabels: Labels) -> Trace:
    return {"type": kind, "z": _matrix("matrix", matrix), "x": xlabels, "y": ylabels}


def listed(values: Any) -> Any:
    """Nested lists, from an array, an iterable, a series or the rows of a frame."""
    if foreign.is_pandas_frame(values):
        values = values.itertuples(index=False, name=None)
    elif hasattr(values, "columns") and (frame := foreign.as_frame(values)) is not None:
        values = frame.rows()
    is_whole = hasattr(values, "tolist") or not isinstance(values, Iterable)
    return tables.cell(values if is_whole else list(values))


def _matrix(what: str, values: Any) -> np.ndarray:
    rows = np.array(listed(values), object)
    if rows.ndim != 2:
        raise ValueError(f"{what} must have two dimensions, not {rows.ndim}.")
    return rows


def _pruned(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without what was not given, at any depth."""
    inner = {k: (_pruned(v) or None) if isinstance(v, Mapping) else v for k, v in settings.items()}
    return {key: value for key, value in inner.items() if value is not None}
