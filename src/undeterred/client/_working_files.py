"""Copy out the files that a trial keeps in its own folders."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pathspec

from undeterred.catalog.results.folders import LATEST, MODEL_DIR, ModelFolder, WorkingFolder
from undeterred.client import _arguments, _downloads
from undeterred.errors import NotFoundException, StorageError
from undeterred.service.arguments import InvalidRequest
from undeterred.service.operations import FileOperations
from undeterred.system.disk import writing_to


def download(
    stored: FileOperations,
    folder: WorkingFolder | ModelFolder,
    sizes: Mapping[str, int],
    patterns: Iterable[str] | None,
    target: Path,
) -> dict[str, int]:
    """Copy these files, or those of them that match a glob, and return their sizes."""
    names = list(sizes)
    if patterns is not None:
        names = _matching(folder.trial_id, names, _arguments.names(patterns))
    if _downloads.is_within(stored, folder, target):
        title = "working folder" if isinstance(folder, WorkingFolder) else MODEL_DIR
        raise StorageError(f"{target} is in trial {folder.trial_id}'s {title}. Choose another.")
    _downloads.copy_loose(stored, folder, names, target)
    return {name: sizes[name] for name in names}


def link_latest(latest: Iterable[str], copied: Iterable[str], target: Path) -> None:
    """Put a `latest` link beside each of those folders that holds a file which was copied."""
    folders = {parent for name in copied for parent in Path(name).parents[:-1]}
    for folder in folders.intersection(map(Path, latest)):
        link = target / folder.with_name(LATEST)
        with writing_to(link):
            link.unlink(missing_ok=True)
            link.symlink_to(folder.name)


def _matching(trial_id: int, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            rule = pathspec.GitIgnoreSpec.from_lines([f"/{pattern.removeprefix('./')}"])
        except ValueError:
            raise InvalidRequest(f"{pattern!r} is not a valid glob.") from None
        if not (matched := set(filter(rule.match_file, names))):
            raise NotFoundException(f"None of trial {trial_id}'s listed files matches {pattern!r}.")
        chosen |= matched
    return sorted(chosen)
