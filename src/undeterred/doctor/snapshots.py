"""Check code snapshots against their names, and rebuild one from a copy that a trial was given."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from undeterred.catalog import checks
from undeterred.catalog.store import Store
from undeterred.doctor.findings import Finding, Progress, set_aside
from undeterred.errors import UndeterredError
from undeterred.storage import locations, snapshot


def damaged(store: Store, progress: Progress, *, quick: bool) -> Iterator[Finding]:
    with store.database.reading() as connection:
        names = sorted({row.snapshot for row in checks.experiments(connection) if row.snapshot})
    for name in progress(names, "Snapshots"):
        path = snapshot.archive(store.home, name)
        if path.exists() if quick else snapshot.is_sound(store.home, name):
            continue
        with store.database.reading() as connection:
            users = [row.id for row in checks.experiments(connection) if row.snapshot == name]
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
    with store.database.reading() as connection:
        trial_ids, saved = checks.holders_of_code(connection, name)
    folders = [store.home.trial(trial_id) / "work" for trial_id in trial_ids]
    return folders + [store.home.locate(one) / "code" for one in saved if not locations.is_url(one)]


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
