"""Check code snapshots against their names, and rebuild one from a copy that a trial was given."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.entities import checkpoints
from undeterred.catalog.store import Store
from undeterred.doctor.findings import Finding, Progress, set_aside
from undeterred.errors import UndeterredError
from undeterred.storage import locations, snapshot


def damaged(store: Store, progress: Progress, *, quick: bool) -> Iterator[Finding]:
    c = t.experiments.c
    in_use = sa.select(c.snapshot).where(c.snapshot.is_not(None)).distinct().order_by(c.snapshot)
    with store.database.reading() as connection:
        names = connection.scalars(in_use).all()
    for name in progress(names, "Snapshots"):
        path = snapshot.archive(store.home, name)
        if path.exists() if quick else snapshot.is_sound(store.home, name):
            continue
        with store.database.reading() as connection:
            users = connection.scalars(
                sa.select(c.id).filter_by(snapshot=name).order_by("id")
            ).all()
        if users:
            yield Finding(
                "snapshot",
                f"The code snapshot {path} is {'damaged' if path.exists() else 'missing'}. "
                f"Experiments that use it: {', '.join(map(str, users))}.",
                functools.partial(_restore, store, name),
            )


def _restore(store: Store, name: str) -> str:
    for folder in _copies(store, name):
        with contextlib.suppress(OSError):
            listing = snapshot.Listing(dict(_untouched(folder, "")))
            with snapshot.received(snapshot.packed(listing)) as tar:
                if snapshot.name_of(tar) == name:
                    if (archive := snapshot.archive(store.home, name)).exists():
                        set_aside(store.home, archive)
                    snapshot.keep(store.home, tar)
                    return f"Restored from {folder}."
    raise UndeterredError("No trial has an untouched copy of it.")


def _copies(store: Store, name: str) -> list[Path]:
    trials = sa.select(t.trials.c.id).join(t.experiments).where(t.experiments.c.snapshot == name)
    c = t.checkpoints.c
    saved = sa.select(c.location).where(c.trial_id.in_(trials), checkpoints.HAS_FILES)
    with store.database.reading() as connection:
        folders = [store.home.trial(i) / "work" for i in connection.scalars(trials)]
        on_disk = (one for one in connection.scalars(saved) if not locations.is_url(one))
        return folders + [store.home.locate(location) / "code" for location in on_disk]


def _untouched(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    """A snapshot's files are dated 1970, which tells them from what a trial has written."""
    for path in sorted(folder.iterdir()):
        is_as_extracted = os.lstat(path).st_mtime == 0
        if path.is_dir() and not path.is_symlink():
            name = f"{prefix}{path.name}/"
            if (inside := list(_untouched(path, name))) or is_as_extracted:
                yield from [(name, path), *inside]
        elif is_as_extracted and path.is_file():
            yield prefix + path.name, path
