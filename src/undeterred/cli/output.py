"""Print tables, CSV, JSON and messages. Text that users wrote is never taken as markup."""

import datetime
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from undeterred.system.tables import printable as printable
from undeterred.system.tables import to_json as to_json
from undeterred.system.tables import write_csv as write_csv


def say(message: str) -> None:
    print(printable(message))


def warn(message: str) -> None:
    print(f"Warning: {printable(message)}", file=sys.stderr)


def fail(message: str) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(1)


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
