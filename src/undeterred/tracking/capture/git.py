"""Ask git where a folder's code came from. Nothing here writes to the repository, or locks it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from undeterred._masking import Masker, without_credentials

_LARGEST_DIFF_BYTES = 500_000
_MOST_UNTRACKED = 1000
_TIMEOUT_SECONDS = 10


def describe(folder: Path, masker: Masker) -> dict[str, Any] | None:
    """None without git or a repository. Before the first commit, `commit` is None."""
    found = _git(folder, "rev-parse", "--show-toplevel")
    if not found:
        return None
    root = Path(os.fsdecode(found.removesuffix(b"\n")))
    branch = _text(_git(root, "symbolic-ref", "--quiet", "--short", "HEAD")).strip()
    commit = _text(_git(root, "rev-parse", "--quiet", "--verify", "HEAD")).strip()
    # `git diff HEAD` would refresh the index, and obey the user's settings for colour and tools.
    diff = _text(_git(root, "diff-index", "--patch", commit, "--")) if commit else ""
    others = ("--others", "--exclude-standard", "--directory", "--no-empty-directory", "-z")
    untracked = _text(_git(root, "ls-files", *others)).split("\0")[:-1]
    return {
        "root": _text(os.fsencode(root)),
        "remote": _remote(root, branch, masker),
        "branch": branch or None,
        "commit": commit or None,
        "diff": masker.text(diff),
        "untracked": untracked[:_MOST_UNTRACKED],
    }


def take_large_diff(description: dict[str, Any]) -> bytes | None:
    """Remove and return a diff that is too large for the catalog."""
    diff: bytes = description["diff"].encode()
    if len(diff) <= _LARGEST_DIFF_BYTES:
        return None
    description["diff"] = None
    return diff


def _remote(root: Path, branch: str, masker: Masker) -> str | None:
    """The one that the branch follows, or else `origin`, or else the first."""
    listed = _text(_git(root, "config", "-z", "--get-regexp", r"^(remote\..*\.url|.*\.remote)$"))
    settings = dict(entry.partition("\n")[::2] for entry in listed.split("\0")[:-1])
    preferred = (f"remote.{settings.get(f'branch.{branch}.remote')}.url", "remote.origin.url")
    for key in (*preferred, *settings):
        if key in settings and key.endswith(".url"):
            return masker.text(without_credentials(settings[key], path_may_hold_at=False))
    return None


def _git(folder: Path, *arguments: str) -> bytes:
    """Its output, which is empty if git has no answer."""
    if (git := shutil.which("git")) is None:
        return b""
    # No pipes, which a worker forked meanwhile would hold open. With `close_fds` off, Python
    # uses `posix_spawn`, and so opens none of its own either.
    with tempfile.TemporaryFile() as output:
        failed = subprocess.call(
            [git, "--no-optional-locks", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            close_fds=False,
            timeout=_TIMEOUT_SECONDS,
        )
        output.seek(0)
        return b"" if failed else output.read()


def _text(output: bytes) -> str:
    return output.decode(errors="backslashreplace")
