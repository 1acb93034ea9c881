"""What users can import, type and call changes only on purpose."""

import importlib
import inspect
import pkgutil

import pytest
import surface

import undeterred

REGENERATE = "run `.venv/bin/python tests/surface.py` and commit tests/surface.txt"


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(surface.PINNED.read_text().splitlines()), set(surface.listing())
    lost, added = sorted(pinned - found), sorted(found - pinned)
    if lost:
        advice = (
            "These public lines were removed or changed, which breaks programs that use them. "
            f"Restore them or, if every earlier use still works, {REGENERATE}:"
        )
    else:
        advice = f"These lines are new, and public for good once released. If meant, {REGENERATE}:"
    if changes := [*(f"- {line}" for line in lost), *(f"+ {line}" for line in added)]:
        pytest.fail("\n".join([advice, *changes]), pytrace=False)


def test_every_package_is_known_to_be_public_or_internal():
    names = {module.name for module in pkgutil.iter_modules(undeterred.__path__)}
    known = {name.partition(".")[0] for name in surface.PUBLIC} | surface.INTERNAL
    assert {name for name in names if not name.startswith("_")} == known


@pytest.mark.parametrize("module", ["client", "core", "search", "clearml", "callbacks"])
def test_reading_the_source_finds_what_importing_does(module):
    lines = list(surface.python_names())
    names = {line.partition("(")[0].split()[0] for line in lines}
    aliases = {line.split()[0] for line in lines if " is " in line}
    members = {tuple(name.split(".")[-2:]) for name in names}
    imported = importlib.import_module(f"undeterred.{module}")
    for name in imported.__all__:
        public, value = f"undeterred.{module}.{name}", getattr(imported, name)
        assert public in names
        if inspect.isclass(value) and public not in aliases:
            for member, method in inspect.getmembers(value, inspect.isfunction):
                if not member.startswith("_") and method.__module__.startswith("undeterred"):
                    owners = (name, *(base.__name__ for base in value.__mro__[1:]))
                    assert members & {(owner, member) for owner in owners}, f"{public}.{member}"
