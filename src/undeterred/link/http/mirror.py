"""Bring the server's copy of a trial's folder up to date: TensorBoard files and the like."""

import contextlib
import os
import stat
import tarfile
import tempfile
from pathlib import Path

from undeterred.link.http.attempt_client import AttemptClient, FileChanged
from undeterred.link.http.messages import TRIAL_FOLDERS, FolderChanges
from undeterred.link.http.spool import AttemptSpool
from undeterred.storage import files, private_files
from undeterred.system.disk import writing_to

_Versions = dict[str, tuple[int, int]]


def update(outbox: AttemptSpool, sender: AttemptClient) -> list[str]:
    """Return the names that cannot be sent. A file that is being rewritten goes next time."""
    root = outbox.trial_folder
    sent = outbox.read("mirrored", _Versions) or {}
    present, links, left_out = _survey(root)
    if outbox.token:
        is_private = private_files.is_private_in(root / "work")
        for name in [n for n in present if n.startswith("work/") and present[n] != sent.get(n)]:
            if _is_code(name, present[name]) or is_private(name.removeprefix("work/")):
                del present[name]
        left_out = [name for name in left_out if not (root / name).is_symlink()]  # Its `links`.
    if present == sent:
        return left_out
    changes = FolderChanges({}, {}, sorted(sent.keys() - present.keys()))
    for name in (name for name, version in present.items() if sent.get(name) != version):
        if name in links:
            changes.links[name] = links[name]
        else:
            with contextlib.suppress(FileNotFoundError):
                changes.files[name] = files.digest(root / name)
    while missing := set(sender.call("POST", "/folder", list[str], changes)):
        for name, digest in list(changes.files.items()):
            if digest.sha256 in missing:
                try:
                    sender.upload(root / name, digest)
                    missing.remove(digest.sha256)
                except FileChanged:
                    del changes.files[name]
    for name in changes.removed:
        del sent[name]
    outbox.write(
        "mirrored", sent | {name: present[name] for name in (*changes.files, *changes.links)}
    )
    return left_out


def restore_model_dir(outbox: AttemptSpool, sender: AttemptClient) -> None:
    """A trial's attempts share it, so a file that one adds to must not replace the whole."""
    with writing_to(outbox.root), tempfile.TemporaryDirectory(dir=outbox.root) as scratch:
        sender.fetch("/model-dir", Path(scratch, "tar"))
        with tarfile.open(Path(scratch, "tar")) as tar:
            files.unpack(tar, outbox.trial_folder / "model_dir")
    outbox.write("mirrored", _survey(outbox.trial_folder)[0])


def _is_code(name: str, version: tuple[int, int]) -> bool:
    """The server unpacks a managed trial's snapshot itself. Its files are dated 1970."""
    return version[1] == 0 or "/__pycache__/" in name


def _survey(root: Path) -> tuple[_Versions, dict[str, str], list[str]]:
    """Links lead to data, so none is followed. Those to a name beside them are kept as links."""
    present, links, left_out = {}, {}, []
    for top in TRIAL_FOLDERS:
        for parent, folders, others in os.walk(root / top):
            for path in (Path(parent, entry) for entry in (*folders, *others)):
                name = str(path.relative_to(root))
                with contextlib.suppress(FileNotFoundError):
                    status = path.lstat()
                    target = str(path.readlink()) if stat.S_ISLNK(status.st_mode) else ""
                    if stat.S_ISDIR(status.st_mode):
                        continue
                    is_beside = target not in ("", ".", "..") and "/" not in target
                    is_plain = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
                    if (is_beside or is_plain) and files.is_utf8(name + target):
                        present[name] = status.st_size, status.st_mtime_ns
                        if is_beside:
                            links[name] = target
                    else:
                        left_out.append(name)
    return present, links, left_out
