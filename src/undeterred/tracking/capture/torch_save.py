"""Record the files that `torch.save` writes, as references."""

import fnmatch
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from undeterred.journal.jobs import Stage
from undeterred.link.base import Link
from undeterred.storage.backend import staging_in
from undeterred.system.home import IN_THE_STORE, Home
from undeterred.tracking.patching import Guard, Patch, once_imported, patched
from undeterred.tracking.recorder import Recorder
from undeterred.tracking.values import plain

_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def watching(recorder: Recorder, globs: Sequence[str]) -> Patch:
    guard = Guard("torch_save")

    def take(_result: None, obj: object, f: Any, *_: Any, **__: Any) -> None:
        link, path = recorder.link, _written_file(f)
        if link is None or path is None or _is_in_a_checkpoint(path, link):
            return
        folder = Path.cwd()
        name = str(path.relative_to(folder) if path.is_relative_to(folder) else path)
        if any(fnmatch.fnmatch(form, g) for form in (name, path.name, str(path)) for g in globs):
            from undeterred.tracking import artifacts

            metadata = {"saved_by": "torch.save"}
            recorder.reach(Stage.USES_TRIAL)
            with recorder.guarding():
                artifacts.refer(
                    recorder.link or link, plain(name), str(path), metadata, automatic=True
                )

    return once_imported("torch", guard, lambda torch: [patched(torch, "save", guard.after(take))])


def _written_file(target: Any) -> Path | None:
    """The file that was saved to, or None for a buffer, a pipe, or a file with no name."""
    name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    if not isinstance(name, str | os.PathLike):
        return None
    path = Path(os.fsdecode(name))
    return path.resolve() if path.is_file() else None


def _is_in_a_checkpoint(path: Path, link: Link) -> bool:
    home = Home(Path(link.spec.home))
    storages = [home.locate(place) for place in (link.spec.storage, IN_THE_STORE)]
    storages.append(staging_in(link.spec.folder))
    return any(re.match(f"{re.escape(str(s.resolve()))}/{_UUID}/", str(path)) for s in storages)
