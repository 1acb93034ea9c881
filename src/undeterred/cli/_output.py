"""Print tables, CSV, JSON and messages. Text that users wrote is never taken as markup."""

import csv
import datetime
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TextIO

# Control characters, and those that reorder the text around them. Tabs and newlines are apart.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    print(printable(message))


def warn(message: str) -> None:
    print(f"Warning: {printable(message)}", file=sys.stderr)


def fail(message: str) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(1)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and the infinities are strings and times are ISO 8601."""
    return json.dumps(_strict(value), indent=indent, allow_nan=False)


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def cell(value: Any) -> str:
    """A value as one short line, for people to read."""
    return printable(_brief(value)).replace("\n", r"\n").replace("\t", r"\t")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Columns are padded and never cut or wrapped, so that a line can be copied or piped."""
    from rich.cells import cell_len

    lines = [[cell(value) for value in row] for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        padded = (text + " " * (w - cell_len(text)) for text, w in zip(line, widths, strict=True))
        text = "  ".join(padded).rstrip()
        if number == 0:
            print_heading(text)
        else:
            print(text)


def print_fields(fields: Mapping[str, Any]) -> None:
    """One thing's attributes, a line each. Those with no value are left out."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if text := cell(value):
            print(f"{name:<{width}}  {text}")


def print_heading(text: str) -> None:
    import rich.console

    rich.console.Console().out(printable(text), style="bold", highlight=False)


def write_csv(file: TextIO, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, headers))
    writer.writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
    return to_json(value) if isinstance(value, Mapping | list) else _strict(value)


def _strict(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value.isoformat() if isinstance(value, datetime.datetime) else value


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_nested(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_nested, value))
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else json.dumps(value)
    if isinstance(value, datetime.datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    return "" if value is None else str(value)


def _nested(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{_brief(value)}}}"
    if isinstance(value, list | tuple):
        return f"[{_brief(value)}]"
    return "null" if value is None else _brief(value)
