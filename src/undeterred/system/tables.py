"""Tables as CSV, JSON or DataFrames. Numbers keep every digit, and text stays text."""

import csv
import datetime
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from undeterred.system import extras

if TYPE_CHECKING:
    import pandas as pd

Destination = str | os.PathLike[str] | None

# Control characters, and those that reorder the text around them. Tabs and newlines are apart.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@")


class Tabular:
    """The conversions that everything with columns shares."""

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the columns as a pandas DataFrame."""
        extras.require("pandas", "to_dataframe()")
        import pandas as pd

        return pd.DataFrame(self._columns())

    def to_csv(self, path: Destination = None) -> str | None:
        """Save the table as CSV to `path`, or return the text if there is none."""
        columns, text = self._columns(), io.StringIO()
        write_csv(text, list(columns), _rows(columns))
        return _saved(text.getvalue(), path)

    def to_json(self, path: Destination = None) -> str | None:
        """Save the rows as a JSON list of objects to `path`, or return the text without one."""
        return _saved(to_json(self._records()), path)

    def _records(self) -> list[dict[str, Any]]:
        columns = self._columns()
        return [dict(zip(columns, row, strict=True)) for row in _rows(columns)]

    def _columns(self) -> dict[str, Any]:
        """Lists or NumPy arrays of one length, by name."""
        raise NotImplementedError


class Table(Tabular):
    """Named columns of one length. `table[name]` is one of them, as a list or a NumPy array."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self._by_name = columns
        self.columns = list(columns)

    def __repr__(self) -> str:
        return f"Table({len(self)} rows, {len(self.columns)} columns)"

    def __len__(self) -> int:
        return len(next(iter(self._by_name.values()), ()))

    def __getitem__(self, name: str) -> Any:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def _columns(self) -> dict[str, Any]:
        return self._by_name


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which NaN and the infinities are strings and times are ISO 8601."""
    return json.dumps(_strict(value), indent=indent, allow_nan=False)


def write_csv(file: TextIO, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, headers))
    writer.writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
    return to_json(value) if isinstance(value, Mapping | list) else _strict(value)


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value.isoformat() if isinstance(value, datetime.datetime) else value


def _rows(columns: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    plain = (cells if isinstance(cells, list) else cells.tolist() for cells in columns.values())
    return zip(*plain, strict=True)


def _saved(text: str, path: Destination) -> str | None:
    if path is None:
        return text
    Path(path).expanduser().write_text(text, encoding="utf-8", newline="")
    return None
