"""Encode things to look at. Images are PNG, and the rest is strict JSON of these shapes:

histogram         {"counts": [n], "edges": [n + 1] or null, "labels": [n] or null,
                   "nan": count, "negative_infinity": count, "positive_infinity": count}
table             {"columns": [names], "rows": [[cells], ...]}
confusion matrix  {"matrix": [[numbers], ...], "labels": [names] or null}; a row is a true class
figure            plotly's own: {"data": [...], "layout": {...}}

A number that is not finite is `{"$float": "NaN"}`, "Infinity" or "-Infinity" (see `tagged`), which
no text can be mistaken for. In a figure it is null, which plotly draws as a gap.
"""

import io
import json
import operator
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from undeterred.journal.records import MediaKind
from undeterred.system.extras import is_a
from undeterred.tracking import foreign, tables, tagged

MAX_BYTES = 64 * 2**20

Encoded = tuple[MediaKind, bytes]


def image(value: Any, layout: str | None = None) -> Encoded:
    """Encode a path, a PIL image, or an array or tensor that is grey, RGB or RGBA.

    Black to white is 0..1 for floats and 0..255 for integers, widened to take in any value that
    lies outside. NaN is black. If both ends of the shape could be the channels and there is no
    `layout`, a PyTorch tensor is CHW and anything else HWC.
    """
    from undeterred.tracking import images

    return _within_limit(MediaKind.IMAGE, images.to_png(value, layout))


def histogram(values: Any, bins: int = 64) -> Encoded:
    """Encode equal bins over the finite values. The others are counted apart."""
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a whole number from 1 up, not {bins!r}.")
    array = foreign.numbers(values, "a histogram").astype(np.float64).ravel()
    is_finite = np.isfinite(array)
    finite = array[is_finite]
    counts, edges = np.histogram(finite, _edges(finite, operator.index(bins)))
    return _histogram(counts, edges.tolist(), None, left_out=array[~is_finite])


def histogram_of_counts(counts: Any, edges: Any = None, labels: Any = None) -> Encoded:
    """Bars that are already counted, with the edges between them or a label for each."""
    heights = foreign.numbers(counts, "a histogram")
    if heights.ndim != 1:
        raise ValueError(f"A histogram's counts must be one list, not of shape {heights.shape}.")
    if edges is not None:
        edges = foreign.numbers(edges, "a histogram's edges").astype(np.float64)
        if edges.shape != (len(heights) + 1,) or not (edges[:-1] <= edges[1:]).all():
            raise ValueError(
                f"{len(heights)} counts need {len(heights) + 1} edges, in rising order."
            )
        edges = edges.tolist()
    return _histogram(heights, edges, _labels(labels, len(heights)), left_out=np.empty(0))


def table(value: Any) -> Encoded:
    """Encode a frame, an array, a list of records, a dict of columns, or rows."""
    columns, rows = tables.columns_and_rows(value)
    return _within_limit(MediaKind.TABLE, tagged.dumps({"columns": columns, "rows": rows}))


def confusion_matrix(matrix: Any, labels: Any = None) -> Encoded:
    cells = foreign.numbers(matrix, "a confusion matrix")
    if cells.ndim != 2:
        raise ValueError(f"A confusion matrix has two dimensions, unlike {cells.shape}.")
    if labels is not None and cells.shape[0] != cells.shape[1]:
        raise ValueError(f"A confusion matrix with labels must be square, unlike {cells.shape}.")
    content = {"matrix": cells.tolist(), "labels": _labels(labels, len(cells))}
    return _within_limit(MediaKind.CONFUSION_MATRIX, tagged.dumps(content))


def figure(value: Any) -> Encoded:
    """Encode a plotly figure or its dict as it is, and a matplotlib one as an image."""
    if is_a(value, "plotly.basedatatypes", "BaseFigure"):
        value = value.to_plotly_json()
    if isinstance(value, Mapping):
        if not isinstance(value.get("data"), list | tuple):
            raise ValueError("A plotly figure's dict must hold a list of traces under 'data'.")
        data = msgspec.json.encode({"layout": {}, **value}, enc_hook=_plotly_part)
        return _within_limit(MediaKind.FIGURE, data)
    buffer = io.BytesIO()
    _matplotlib_figure(value).savefig(buffer, format="png")
    return _within_limit(MediaKind.IMAGE, buffer.getvalue())


def load(kind: MediaKind, data: bytes) -> Any:
    """A PIL image, or a dict of one of the shapes above with NaN and the infinities as floats."""
    if kind is MediaKind.IMAGE:
        from undeterred.tracking import images

        return images.from_bytes(data)
    return json.loads(data) if kind is MediaKind.FIGURE else tagged.loads(data)


def _within_limit(kind: MediaKind, data: bytes) -> Encoded:
    if len(data) > MAX_BYTES:
        raise ValueError(
            f"This {kind.value.replace('_', ' ')} takes {len(data) / 2**20:.1f} MiB, and the limit "
            f"is {MAX_BYTES // 2**20} MiB. Make it smaller, or store it with log_artifact."
        )
    return kind, data


def _edges(finite: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """NumPy's own, but for a range too wide for a float, or too narrow for so many bins."""
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if low == high:
        low, high = low - 0.5, high + 0.5
    inner = np.unique(np.linspace(low / 2, high / 2, bins + 1) * 2)[1:-1]
    return np.concatenate([[low], inner, [high]])


def _histogram(
    counts: NDArray[Any],
    edges: list[float] | None,
    labels: list[str] | None,
    left_out: NDArray[np.float64],
) -> Encoded:
    content = {
        "counts": counts.tolist(),
        "edges": edges,
        "labels": labels,
        "nan": np.isnan(left_out).sum(),
        "negative_infinity": np.isneginf(left_out).sum(),
        "positive_infinity": np.isposinf(left_out).sum(),
    }
    return _within_limit(MediaKind.HISTOGRAM, tagged.dumps(content))


def _labels(labels: Any, needed: int) -> list[str] | None:
    if labels is None:
        return None
    names = [str(tables.cell(label)) for label in tables.listed(labels, "labels")]
    if len(names) != needed:
        raise ValueError(f"{needed} labels are needed, but {len(names)} were given.")
    return names


def _plotly_part(part: Any) -> Any:
    if hasattr(part, "to_plotly_json"):
        return part.to_plotly_json()
    return tables.cell(part.to_list() if hasattr(part, "to_list") else part)


def _matplotlib_figure(value: Any) -> Any:
    if getattr(value, "__name__", None) == "matplotlib.pyplot":
        if not value.get_fignums():
            raise ValueError("pyplot has no open figure. Log it before show() or close().")
        return value.gcf()
    owner = getattr(value, "figure", None)
    if not is_a(owner, "matplotlib.figure", "FigureBase"):
        raise TypeError(
            f"A figure comes from plotly or matplotlib, unlike a {type(value).__name__}."
        )
    return owner.figure  # type: ignore[union-attr]  # That of a subfigure is the whole.
