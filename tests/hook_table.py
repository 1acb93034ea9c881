"""The table of hooks in the docs, which the tests of every controller hold to be the truth."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[1] / "docs/guide/callbacks.md"


def _rows():
    table = re.search(r"^\| Phase \|.*?\n\n", _PAGE.read_text(), re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = (line.split("|")[1:-1] for line in table.strip().splitlines())
    return [dict(zip((title.strip(" `") for title in header), row, strict=True)) for row in rows]


def order(column="Callback", without=()):
    """The hooks' names, leaving out the phases whose titles hold any of these words."""
    rows = [row for row in _rows() if not any(word in row["Phase"] for word in without)]
    return [name for row in rows for name in re.findall(r"`(\w+)[(`]", row[column])]


def signatures():
    calls = (call for row in _rows() for call in re.findall(r"`(\w+)\((.*?)\)`", row["Callback"]))
    return {name: re.findall(r"\w+", arguments) for name, arguments in calls}
