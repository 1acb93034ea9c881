"""Snapshots of a code folder: what goes in, and the archives, stored once by content."""

import contextlib
import gzip
import io
import os
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from undeterred.errors import InvalidExperimentException, NotFoundException, StorageError
from undeterred.storage.files import METADATA_FILE, blocks_of, hash_of, is_inside, unpack
from undeterred.system.disk import atomic_write, writing_to
from undeterred.system.home import Home
from undeterred.system.secrets import Secrets

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_BYTES = 95 * 2**20
MAX_TAR_BYTES = 2 * MAX_BYTES  # With the headers of its files.
MAX_ENTRIES = 20_000
IGNORE_FILE = ".detignore"

_IN_MEMORY_BYTES = 2**22
_DAMAGE = (tarfile.ReadError, gzip.BadGzipFile, zlib.error, EOFError)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ALWAYS_IGNORED = (
    *("__pycache__/", "*.py[co]", "*$py.class"),
    *(".git/", ".vscode/", ".idea/", ".mypy_cache/", ".pytest_cache/", ".ruff_cache/"),
    *(".terraform/", "*.tfstate", "*.tfstate.*", "terraform", "terraform_data", "terraform.tfvars"),
    *("/shared_fs", f"/{IGNORE_FILE}"),
)


@dataclass
class Listing:
    """What a snapshot would hold, by relative path. Those of folders end with a slash."""

    sources: dict[str, Path] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    linked: Collection[str] = ()
    left_out: dict[str, str] = field(default_factory=dict)  # With the reason for each.
    replaced: dict[str, bytes] = field(default_factory=dict)  # Stored in place of any source.


@dataclass(frozen=True)
class Source:
    """Where code came from: its folder, a name for it, and the command and commit behind it.

    `private` has the originals of its private files, as Latin-1 text so that a request can carry
    them, and `secret_texts` what those hold.
    """

    origin: str
    name: str
    provenance: dict[str, Any]
    private: dict[str, str] = field(default_factory=dict, repr=False)
    secret_texts: list[str] = field(default_factory=list, repr=False)

    @property
    def secrets(self) -> Secrets:
        originals = {name: text.encode("latin-1") for name, text in self.private.items()}
        return Secrets(files=originals, texts=frozenset(self.secret_texts))


def list_code(
    root: Path | None, includes: Sequence[Path] = (), linked: Collection[str] = ()
) -> Listing:
    """Decide what enters a snapshot, without reading it.

    `includes` go beside the root's files. What is `linked` will be a link in a trial's folder.
    """
    if root is not None and not root.is_dir():
        raise InvalidExperimentException(f"The code folder {root} does not exist.")
    listing = Listing(linked=linked)
    parts: list[tuple[Path | None, list[Path]]] = [(root, _children(root))] if root else []
    for path in includes:
        if not path.exists():
            raise InvalidExperimentException(f"Cannot include {path}: it does not exist.")
        parts.append((None, [Path(os.path.abspath(path))]))  # noqa: PTH100 (keeps a link's name)
    for folder, paths in parts:
        ancestors = (folder.resolve(),) if folder else ()
        for name, path in _walk(listing, ignore_rules(folder), paths, "", ancestors):
            if name in listing.sources:
                raise InvalidExperimentException(f"Cannot include {path}: the code has a {name}.")
            listing.sources[name] = path
            listing.sizes[name] = 0 if name.endswith("/") else path.stat().st_size
            if len(listing.sizes) > MAX_ENTRIES:
                raise _too_large(root, listing, f"more than the {MAX_ENTRIES:,} files")
    if (total := sum(listing.sizes.values())) > MAX_BYTES:
        excess = f"{_mebibytes(total)}, more than the {_mebibytes(MAX_BYTES)}"
        raise _too_large(root, listing, excess)
    return listing


def save(home: Home, listing: Listing) -> str:
    """Store a snapshot and return its name. The same code always gets the same name."""
    with _as_tar(listing) as tar:
        return keep(home, tar)


def packed(listing: Listing) -> Iterator[bytes]:
    """The code as a tar file, to be `received` where the store is."""
    with _as_tar(listing) as tar:
        yield from blocks_of(tar)


@contextlib.contextmanager
def received(content: Iterable[bytes]) -> Iterator[IO[bytes]]:
    """Yield a tar file to `keep`, after checking that it holds only what a listing could."""
    with _scratch_file() as file:
        for block in content:
            file.write(block)
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for count, member in enumerate(tar, start=1):
                    is_plain = member.type in (tarfile.REGTYPE, tarfile.DIRTYPE)
                    if count > MAX_ENTRIES or not is_plain or not is_inside(member.name):
                        raise tarfile.TarError(f"it cannot hold {member.name!r}")
        except tarfile.TarError as error:
            raise InvalidExperimentException(f"The code is no snapshot: {error}.") from None
        yield file


def keep(home: Home, tar: IO[bytes]) -> str:
    """Store a tar file as a snapshot, unless the store has it, and return its name."""
    snapshot = name_of(tar)
    if not archive(home, snapshot).exists():
        tar.seek(0)
        with writing_to(home.snapshots):
            home.snapshots.mkdir(parents=True, exist_ok=True)
            with (
                atomic_write(archive(home, snapshot), sync=True, sync_parent=True) as partial,
                partial.open("wb") as file,
                gzip.GzipFile("", "wb", 1, file, 0) as zipped,
            ):
                shutil.copyfileobj(tar, zipped)
    return snapshot


def name_of(tar: IO[bytes]) -> str:
    tar.seek(0)
    return hash_of(blocks_of(tar))


def archive(home: Home, snapshot: str) -> Path:
    return home.snapshots / f"{snapshot}.tar.gz"


def copies(home: Home, snapshot: str) -> Path:
    """The folder through which checkpoints and working folders share a snapshot's files."""
    return home.snapshots / snapshot


def remove(home: Home, snapshot: str) -> None:
    shutil.rmtree(copies(home, snapshot), ignore_errors=True)
    archive(home, snapshot).unlink(missing_ok=True)


def content_of(path: Path) -> bytes:
    """The content of a file that is listed."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None


def is_sound(home: Home, snapshot: str) -> bool:
    """Whether a snapshot exists, and its hash still matches its name."""
    try:
        with gzip.open(archive(home, snapshot)) as tar:
            return hash_of(blocks_of(tar)) == snapshot
    except (OSError, *_DAMAGE):
        return False


def require_sound(home: Home, snapshot: str) -> None:
    if not is_sound(home, snapshot):
        raise _unusable(archive(home, snapshot))


def extract(home: Home, snapshot: str, target: Path) -> None:
    with writing_to(target), _opened(home, snapshot) as tar:
        unpack(tar, target)


def names(home: Home, snapshot: str) -> list[str]:
    """The paths of a snapshot's files."""
    with _opened(home, snapshot) as tar:
        return [member.name for member in tar if member.isfile()]


def read(home: Home, snapshot: str, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    with _opened(home, snapshot) as tar:
        for member in tar:
            if wanted(member.name) and (file := tar.extractfile(member)):
                yield member.name, file.read()


@contextlib.contextmanager
def _opened(home: Home, snapshot: str) -> Iterator[tarfile.TarFile]:
    if not (path := archive(home, snapshot)).exists():
        raise _unusable(path)
    try:
        with tarfile.open(path) as tar:
            yield tar
    except _DAMAGE:
        raise _unusable(path) from None


def _unusable(path: Path) -> NotFoundException | StorageError:
    error, state = (StorageError, "damaged") if path.exists() else (NotFoundException, "missing")
    return error(f"The code snapshot {path} is {state}. Try: undeterred doctor --repair")


@contextlib.contextmanager
def _scratch_file() -> Iterator[IO[bytes]]:
    with (
        writing_to(Path(tempfile.gettempdir())),
        tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file,
    ):
        yield file


@contextlib.contextmanager
def _as_tar(listing: Listing) -> Iterator[IO[bytes]]:
    with _scratch_file() as file:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for name in sorted(
                {*listing.sources, *listing.replaced}, key=lambda name: name.split("/")
            ):
                _add(tar, listing, name)
        file.seek(0)
        yield file


def _add(tar: tarfile.TarFile, listing: Listing, name: str) -> None:
    entry, path = tarfile.TarInfo(name), listing.sources.get(name)
    if name.endswith("/"):
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
        tar.addfile(entry)
        return
    content = listing.replaced.get(name) or content_of(listing.sources[name])
    entry.size, entry.mode = len(content), 0o755 if path and os.access(path, os.X_OK) else 0o644
    tar.addfile(entry, io.BytesIO(content))


def ignore_rules(root: Path | None, *more_files: str) -> "GitIgnoreSpec":
    """What is always left out, and what a folder's own ignore files list."""
    from pathspec import GitIgnoreSpec  # Every trial and script imports this module, and few pack.

    if root is None:
        return GitIgnoreSpec.from_lines(_ALWAYS_IGNORED)
    rules = GitIgnoreSpec.from_lines(_ALWAYS_IGNORED)
    for path in filter(Path.exists, (root / name for name in (*more_files, IGNORE_FILE))):
        try:
            rules += GitIgnoreSpec.from_lines(path.read_text(encoding="utf-8-sig").splitlines())
        except (OSError, ValueError) as error:
            raise InvalidExperimentException(f"Cannot read {path}: {error}") from None
    own = [f"/{name}" for name in Home.CONTENTS] if _is_store(root) else []
    return rules + GitIgnoreSpec.from_lines(own)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise _unreadable(folder, error) from None


def _walk(
    listing: Listing,
    rules: "GitIgnoreSpec",
    paths: Sequence[Path],
    prefix: str,
    ancestors: Sequence[Path],
) -> Iterator[tuple[str, Path]]:
    """Links are followed, so that a snapshot never depends on anything outside it."""
    for path in paths:
        name = prefix + path.name + ("/" if path.is_dir() else "")
        ignored = rules.check_file(name).include
        if ignored or name.rstrip("/") in listing.linked:
            continue
        if path.is_file():
            yield name, path
        elif not path.is_dir():
            listing.left_out[name] = "a broken link or a special file"
        elif path.resolve() in ancestors:
            listing.left_out[name] = "a link to a folder that holds it"
        elif ignored is None and (reason := not_code(path)):  # False means `!name` was written.
            listing.left_out[name] = reason
        else:
            yield name, path
            yield from _walk(listing, rules, _children(path), name, (*ancestors, path.resolve()))


def not_code(folder: Path) -> str | None:
    """Name the kind of a folder that is never code, or return None for any other."""
    try:
        if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir():
            return "a Python environment"
        if _is_store(folder):
            return "a store"
        metadata = folder / METADATA_FILE
        if metadata.is_file() and (
            _UUID.fullmatch(folder.name) or b'"steps_completed"' in metadata.read_bytes()
        ):
            return "a checkpoint"
    except OSError as error:
        raise _unreadable(folder, error) from None
    return None


def _is_store(folder: Path) -> bool:
    return Home(folder).catalog.exists() and Home(folder).journals.is_dir()


def _unreadable(path: Path, error: OSError) -> InvalidExperimentException:
    return InvalidExperimentException(
        f"Cannot read {path}: {error.strerror}. List it in {IGNORE_FILE} to leave it out."
    )


def _too_large(root: Path | None, listing: Listing, excess: str) -> InvalidExperimentException:
    largest = sorted(listing.sizes.items(), key=lambda item: -item[1])[:5]
    lines = [f"  {_mebibytes(size):>12}  {name}" for name, size in largest]
    return InvalidExperimentException(
        f"The code holds {excess} that a snapshot may. The largest files:\n"
        + "\n".join(lines)
        + "\nName data under `links:` in the config, so that trials see it without a copy, and "
        f"list what they do not need in {(root or Path()) / IGNORE_FILE}."
    )


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
