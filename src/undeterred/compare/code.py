"""Differences in code: between two snapshots, and between what git said of two trials."""

import difflib
import hashlib
import io
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

from undeterred.catalog.results.environments import provenance_of
from undeterred.catalog.store import Store
from undeterred.storage import snapshot
from undeterred.system.home import Home

# Matching lines can take time that grows with the square of their number.
_MOST_LINES = 5000
_LARGEST_FILE_BYTES = 500_000
_MOST_BYTES_IN_ALL = 3_000_000


class FileChange(msgspec.Struct, frozen=True):
    """A changed file. Its unified `diff` is null if it is not text, or is too long."""

    path: str
    change: Literal["added", "removed", "changed"]
    diff: str | None


class Revision(msgspec.Struct, frozen=True):
    """A trial's code. `uncommitted` is its diff from `commit`: null if unknown or too large.

    `is_exact` is false if secrets were masked in that diff, or files were left out of it.
    """

    trial_id: int
    has_snapshot: bool
    remote: str | None
    branch: str | None
    commit: str | None
    uncommitted: str | None
    untracked: list[str]
    is_exact: bool = True


class CodeComparison(msgspec.Struct, frozen=True):
    """How two trials' code differs. `files` is null unless both have a snapshot."""

    old: Revision
    new: Revision
    files: list[FileChange] | None


class _File(NamedTuple):
    digest: bytes
    text: str | None


_ABSENT = _File(b"", "")


def compare_code(store: Store, old_trial_id: int, new_trial_id: int) -> CodeComparison:
    (old, before), (new, after) = _code_of(store, old_trial_id), _code_of(store, new_trial_id)
    if before is None or after is None:
        return CodeComparison(old, new, None)
    if before == after:
        return CodeComparison(old, new, [])
    changes = _changes(_files(*before), _files(*after))
    return CodeComparison(old, new, list(changes))


def _code_of(store: Store, trial_id: int) -> tuple[Revision, tuple[Home, str] | None]:
    experiment = store.catalog.experiment(store.catalog.trial(trial_id).experiment_id)
    git = provenance_of(experiment, store.attempts.of_trial(trial_id)).get("git") or {}
    revision = Revision(
        trial_id,
        has_snapshot=experiment.snapshot is not None,
        remote=git.get("remote"),
        branch=git.get("branch"),
        commit=git.get("commit"),
        uncommitted=git.get("diff"),
        untracked=git.get("untracked", []),
        is_exact=not (git.get("diff_masked") or git.get("diff_left_out")),
    )
    return revision, store.files.code(experiment.id) if experiment.snapshot else None


def _files(home: Home, name: str) -> dict[str, _File]:
    return {
        path: _File(hashlib.sha256(content).digest(), _as_text(content))
        for path, content in snapshot.read(home, name, lambda _: True)
    }


def _as_text(content: bytes) -> str | None:
    is_long = len(content) > _LARGEST_FILE_BYTES or content.count(b"\n") > _MOST_LINES
    return None if is_long or b"\0" in content else content.decode(errors="backslashreplace")


def _changes(before: dict[str, _File], after: dict[str, _File]) -> Iterator[FileChange]:
    room = _MOST_BYTES_IN_ALL
    for path in sorted(before.keys() | after.keys()):
        old, new = before.get(path, _ABSENT), after.get(path, _ABSENT)
        if old.digest == new.digest:
            continue
        shown, diff = path.encode(errors="backslashreplace").decode(), None
        if old.text is not None and new.text is not None and room > 0:
            room -= len(old.text) + len(new.text)
            diff = _unified(shown, old.text, new.text)
        yield FileChange(
            shown, "added" if old is _ABSENT else "removed" if new is _ABSENT else "changed", diff
        )


def _unified(path: str, old: str, new: str) -> str:
    # `splitlines` would also break at a form feed.
    old_lines, new_lines = (io.StringIO(text, newline="\n").readlines() for text in (old, new))
    lines = difflib.unified_diff(old_lines, new_lines, f"a/{path}", f"b/{path}")
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
