"""Ask git where a folder's code came from, and how it differs from its commit.

Nothing here writes to the repository, or locks it. The repository only names the files that may
have changed. Their bytes are compared in a scratch one, which no setting of the user's reaches.
"""

import contextlib
import dataclasses
import io
import itertools
import os
import posix
import re
import signal
import stat
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from undeterred.system.masking import Masker, secrets_in_text, without_credentials
from undeterred.system.secret_detection import is_credential_file

_LARGEST_DIFF_BYTES = 500_000
_LARGEST_FILE_BYTES = 4 * 2**20
_MOST_BYTES_COMPARED = 16 * 2**20
_MOST_NAMES = 1000
_TIMEOUT_SECONDS = 20

_FILE, _PROGRAM, _LINK, _SUBMODULE = b"100644", b"100755", b"120000", b"160000"
_TREE_ENTRY = re.compile(rb"(\d+) \w+ (\w+)\t([^\0]+)\0")
_INDEX_ENTRY = re.compile(rb"(.) (\d+) \w+ \d\t([^\0]+)\0")
_HEADING = re.compile(r"^(@@ [^@]* @@).*", re.MULTILINE)
_STRINGS = re.compile(rb"[ -~]{6,}")
_ENCRYPTED = (":(attr:filter=git-crypt)", ":(attr:filter=crypt)")


class _Version(NamedTuple):
    mode: bytes
    content: bytes


class _Change(NamedTuple):
    """A file as it was committed and as it is. None means that it does not exist."""

    path: bytes
    old: _Version | None
    new: _Version | None


@dataclasses.dataclass
class Checkout:
    """What git said of a working tree, with its secrets still in it.

    `patch` has the text files. Each other file has a patch of its own in `encoded`, in git's
    binary form, with the text that it hides. `left_out` gives a reason for each path.
    """

    facts: dict[str, Any]
    patch: str = ""
    encoded: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    secrets: set[str] = dataclasses.field(default_factory=set)

    def describe(self, masker: Masker) -> dict[str, Any]:
        """Return the record of the working tree, masked with what the masker knows by now."""
        own = Masker({}, known=self.secrets)
        diff, left_out = own.text(masker.text(self.patch)), dict(self.left_out)
        notes: dict[str, Any] = {"diff_masked": True} if diff != self.patch else {}
        for path, (patch, text) in self.encoded.items():
            if own.text(masker.text(text)) == text:
                diff += patch
            else:
                left_out[path] = "holds a secret, and is not UTF-8 text"
        if left_out:
            notes["diff_left_out"] = dict(sorted(left_out.items())[:_MOST_NAMES])
            if len(left_out) > _MOST_NAMES:
                notes["diff_left_out"]["..."] = f"{len(left_out) - _MOST_NAMES:,} more files"
        remote = self.facts["remote"]
        return {**self.facts, "remote": remote and masker.text(remote), "diff": diff, **notes}


def describe(folder: Path, masker: Masker) -> dict[str, Any] | None:
    """Return the record of a folder's working tree, or None without git or a repository."""
    checkout = read(folder)
    return checkout.describe(masker) if checkout else None


def read(folder: Path, script: Path | None = None, modules: Sequence[Path] = ()) -> Checkout | None:
    """Read a folder's working tree. Before the first commit, its `commit` is None.

    An untracked `script` joins the patch, and so do untracked `modules` that git does not ignore.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    if not (found := _Git(folder, deadline).ask("rev-parse", "--show-toplevel")):
        return None
    git = _Git(Path(os.fsdecode(found.removesuffix(b"\n"))), deadline)
    branch = _text(git.ask("symbolic-ref", "--quiet", "--short", "HEAD")).strip()
    commit = git.head()
    others = ("--others", "--exclude-standard", "--directory", "--no-empty-directory", "-z")
    checkout = Checkout(
        {
            "root": _text(os.fsencode(git.folder)),
            "remote": _remote(git, branch),
            "branch": branch or None,
            "commit": commit or None,
            "untracked": _text(git.ask("ls-files", *others)).split("\0")[:-1][:_MOST_NAMES],
        }
    )
    try:
        comparison = _Comparison(checkout, git.folder, script, modules)
        changes = [*comparison.changes(git, commit, commit)]
        _write_patches(checkout, changes, deadline, "sha256" if len(commit) == 64 else "sha1")
    except subprocess.TimeoutExpired:
        checkout.left_out["."] = f"git took more than {_TIMEOUT_SECONDS} s"
    except subprocess.CalledProcessError:
        checkout.left_out["."] = "git could not read the repository"
    return checkout


def take_large_diff(description: dict[str, Any]) -> bytes | None:
    """Remove and return a diff that is too large for the catalog."""
    diff: bytes = description["diff"].encode()
    if len(diff) <= _LARGEST_DIFF_BYTES:
        return None
    description["diff"] = None
    return diff


class _Git(NamedTuple):
    folder: Path
    deadline: float
    environment: Mapping[str, str] | None = None

    def run(self, *arguments: str | bytes, given: bytes = b"") -> bytes:
        git = ("git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", self.folder, *arguments)
        # No pipes, which a worker forked meanwhile would hold open. Nor `subprocess` or `os`:
        # gevent may patch them at any time, with versions that work only in the main thread.
        with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as output:
            source.write(given)
            source.seek(0)
            streams = (
                (os.POSIX_SPAWN_DUP2, source.fileno(), 0),
                (os.POSIX_SPAWN_DUP2, output.fileno(), 1),
                (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            )
            variables = self.environment or os.environ.copy()
            if status := self._wait(
                posix.posix_spawnp("git", git, variables, file_actions=streams)
            ):
                raise subprocess.CalledProcessError(status, "git")
            output.seek(0)
            return output.read()

    def ask(self, *arguments: str) -> bytes:
        """Return git's output, which is empty if it has no answer or is not installed."""
        try:
            return self.run(*arguments)
        except (subprocess.CalledProcessError, FileNotFoundError):
            return b""

    def names(self, command: str, *arguments: str | bytes) -> list[bytes]:
        return self.run(command, "-z", *arguments).split(b"\0")[:-1]

    def head(self) -> str:
        return _text(self.ask("rev-parse", "--quiet", "--verify", "HEAD")).strip()

    def _wait(self, pid: int) -> int:
        with contextlib.suppress(ChildProcessError):  # The script may collect every child itself.
            while not (ended := posix.waitpid(pid, os.WNOHANG))[0]:
                if time.monotonic() > self.deadline:
                    os.kill(pid, signal.SIGKILL)
                    posix.waitpid(pid, 0)
                    raise subprocess.TimeoutExpired("git", _TIMEOUT_SECONDS)
                time.sleep(0.002)
            return ended[1]
        return 0


class _Comparison:
    """Reads the changed files of a repository and its submodules, and notes those left out."""

    def __init__(
        self, checkout: Checkout, root: Path, script: Path | None, modules: Sequence[Path]
    ) -> None:
        self._checkout = checkout
        self._root = root
        self._script = script
        self._sources = [script, *modules] if script else modules
        self._room = _MOST_BYTES_COMPARED

    def changes(self, git: _Git, base: str, head: str) -> Iterator[_Change]:
        """Yield what differs from `base`, which for a submodule is what a fresh clone would get."""
        listed = _TREE_ENTRY.findall(git.run("ls-tree", "-rz", base)) if base else []
        tree = {path: (mode, blob) for mode, blob, path in listed}
        index = _INDEX_ENTRY.findall(git.run("ls-files", "-vsz"))
        submodules = {path for _, mode, path in index if mode == _SUBMODULE}
        status = git.names("status", "--porcelain", "--no-renames", "-uno", "--ignore-submodules")
        paths = {entry[3:] for entry in status} | self._untracked(git, {p for *_, p in index})
        # Git is told not to look at these, which is how people keep local settings.
        paths |= {p for tag, _, p in index if tag not in b"HM" and _on_disk(git.folder, p)}
        if base != head:
            between = ("diff-tree", "-r", "--name-only", base, head)
            paths.update(git.names(*between) if base and head else (path for *_, path in index))
        bases = {path: blob.decode() for path, (mode, blob) in tree.items() if mode == _SUBMODULE}
        for path in bases.keys() - submodules:
            self._leave_out(git, path, "a submodule that was removed")
        if paths := paths - submodules - bases.keys():
            yield from self._read(git, paths, tree)
        for path in sorted(submodules):
            inner = git._replace(folder=git.folder / os.fsdecode(path))
            try:
                if (inner.folder / ".git").exists():
                    yield from self.changes(inner, bases.get(path, ""), inner.head())
            except subprocess.CalledProcessError:
                self._leave_out(git, path, "a submodule that lacks the recorded commit")

    def _untracked(self, git: _Git, tracked: Collection[bytes]) -> set[bytes]:
        inside = (path for path in self._sources if path.is_relative_to(git.folder))
        names = {path: os.fsencode(path.relative_to(git.folder)) for path in inside}
        if not (new := [b":(literal)" + name for name in names.values() if name not in tracked]):
            return set()
        kept = set(git.names("ls-files", "--others", "--exclude-standard", "--", *new))
        return {name for path, name in names.items() if name in kept or path == self._script}

    def _read(
        self, git: _Git, paths: set[bytes], tree: Mapping[bytes, tuple[bytes, bytes]]
    ) -> Iterator[_Change]:
        for path in (encrypted := paths.intersection(git.names("ls-files", *_ENCRYPTED))):
            self._leave_out(git, path, "encrypted in the repository")
        blobs = {path: tree[path][1] + b"\n" for path in paths if path in tree}
        listed = git.run("cat-file", "--batch-check=%(objectsize)", given=b"".join(blobs.values()))
        old = dict(zip(blobs, map(int, listed.split()), strict=True))
        new = {path: found for path in paths if (found := _on_disk(git.folder, path))}
        sizes = {p: (old.get(p, 0), new[p].st_size if p in new else 0) for p in paths - encrypted}
        chosen = []
        for path in sorted(sizes, key=lambda path: (sum(sizes[path]), path)):  # Code before data.
            if max(sizes[path]) > _LARGEST_FILE_BYTES or sum(sizes[path]) > self._room:
                self._leave_out(git, path, "too large")
            else:
                self._room -= sum(sizes[path])
                chosen.append(path)
        wanted = b"".join(blobs.get(path, b"") for path in chosen)
        committed = io.BytesIO(git.run("cat-file", "--batch", given=wanted))
        for path in chosen:
            before = None
            if path in old:
                committed.readline()
                before = _Version(tree[path][0], committed.read(old[path] + 1)[:-1])
            file = git.folder / os.fsdecode(path)
            try:
                after = _version_of(file, new[path].st_mode) if path in new else None
            except OSError as error:
                self._leave_out(git, path, f"cannot be read: {error.strerror}")
                continue
            name = os.fsencode(file.relative_to(self._root))
            if before == after:
                continue
            if any(is_credential_file(_text(name), v.content[:4096]) for v in (before, after) if v):
                self._leave_out(git, path, "a credential file")
            else:
                yield _Change(name, before, after)

    def _leave_out(self, git: _Git, path: bytes, reason: str) -> None:
        name = git.folder.relative_to(self._root) / os.fsdecode(path)
        self._checkout.left_out[_text(os.fsencode(name))] = reason


def _on_disk(folder: Path, path: bytes) -> os.stat_result | None:
    """Git sees no file where a folder has taken its place, or a link that of its folder."""
    file = folder / os.fsdecode(path)
    if not os.path.lexists(file) or file.parent.resolve() != file.parent:
        return None
    found = file.lstat()
    return found if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode) else None


def _version_of(file: Path, mode: int) -> _Version:
    if stat.S_ISLNK(mode):
        return _Version(_LINK, os.readlink(os.fsencode(file)))  # noqa: PTH115 - Path tidies it.
    return _Version(_PROGRAM if mode & stat.S_IXUSR else _FILE, file.read_bytes())


def _write_patches(
    checkout: Checkout, changes: Sequence[_Change], deadline: float, algorithm: str
) -> None:
    """Whole files are searched for secrets, as the lines of a hunk may not show one for one."""
    texts, others = [], []
    for change in sorted(changes, key=lambda change: change.path):
        content = b"\n".join(version.content for version in (change.old, change.new) if version)
        readable = b"\n".join(_STRINGS.findall(content)) if b"\0" in content else content
        text = readable.decode(errors="replace")
        checkout.secrets |= secrets_in_text(text)
        if text.encode() == content:
            texts.append(change)
        else:
            others.append((change, text))
    # A hunk's heading quotes some earlier line cut short, where half a secret would go unnoticed.
    checkout.patch = _HEADING.sub(r"\1", _diff(texts, deadline, algorithm, as_text=True))
    encoded = _diff([change for change, _ in others], deadline, algorithm, as_text=False)
    parts = re.split(r"^(?=diff --git )", encoded, flags=re.MULTILINE)[1:]
    by_file = itertools.groupby(parts, key=lambda part: part.partition("\n")[0])
    for (change, text), (_, patch) in zip(others, by_file, strict=True):
        checkout.encoded[_text(change.path)] = "".join(patch), text


def _diff(changes: Sequence[_Change], deadline: float, algorithm: str, *, as_text: bool) -> str:
    """Commit the old versions and the new ones to a scratch repository, and compare the two."""
    if not changes:
        return ""
    stream = []
    for side in ("old", "new"):
        stream.append(f"commit refs/heads/{side}\ncommitter <> 0 +0000\ndata 0\n".encode())
        for change in changes:
            if version := getattr(change, side):
                quoted = b"".join(b"\\%03o" % byte for byte in change.path)
                head = b'M %s inline "%s"\ndata %d\n' % (version.mode, quoted, len(version.content))
                stream += [head, version.content, b"\n"]
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "XDG_", "HOME"))}
    variables |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        git = _Git(Path(scratch), deadline, variables | {"GIT_DEFAULT_HASH": algorithm})
        git.run("init", "--bare", "--template=")
        (git.folder / "info").mkdir()
        (git.folder / "info/attributes").write_text("* diff" if as_text else "* -diff")
        git.run("fast-import", given=b"".join(stream))
        renames = "--find-renames" if as_text else "--no-renames"
        return _text(git.run("diff-tree", "--binary", renames, "old", "new"))


def _remote(git: _Git, branch: str) -> str | None:
    """The remote that the branch follows, or else `origin`, or else the first."""
    listed = _text(git.ask("config", "-z", "--get-regexp", r"^(remote\..*\.url|.*\.remote)$"))
    settings = dict(entry.partition("\n")[::2] for entry in listed.split("\0")[:-1])
    preferred = (f"remote.{settings.get(f'branch.{branch}.remote')}.url", "remote.origin.url")
    for key in (*preferred, *settings):
        if key in settings and key.endswith(".url"):
            return without_credentials(settings[key], path_may_hold_at=False)
    return None


def _text(output: bytes) -> str:
    return output.decode(errors="backslashreplace")
