"""Find a plain script's code: the project's modules that it imports, and the small files beside it.

Nobody chose a folder for it, so the search is bounded, and passes over whatever it cannot read.
"""

import ast
import collections
import contextlib
import functools
import itertools
import os
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from undeterred.errors import InvalidExperimentException
from undeterred.storage import files, snapshot

_LARGEST_FILE_BYTES = 2**20
_MOST_BYTES = 2**24
_MOST_FOLDERS = 100
_MOST_ENTRIES = 5000
_MOST_FILES = 2000
# A folder below the script's with more entries than this holds data.
_MOST_IN_A_SUBFOLDER = 200
_SETTINGS = (".py", ".yaml", ".yml", ".toml", ".json", ".ini", ".cfg")
_GIT_SECONDS = 2


def list_code() -> snapshot.Listing:
    """List this process's code. Each module has the path under which it is imported."""
    root, folder = _script_folders()
    sources = _modules(root)
    tops = {folder.relative_to(root).as_posix(): folder}
    for name, path in sources.items():
        if "/" in name and not path.is_relative_to(folder):  # A package may read its own files.
            tops[name.partition("/")[0]] = path.parents[name.count("/") - 1]
    room = _MOST_BYTES
    beside = itertools.chain.from_iterable(itertools.starmap(_small_files, tops.items()))
    for name, path, size in itertools.islice(beside, _MOST_FILES):
        if name not in sources and size <= room:
            sources[name], room = path, room - size
    parents = {f"{p}/": root / p for name in sources for p in Path(name).parents[:-1]}
    return snapshot.Listing(sources | parents)


def origin() -> Path:
    """The folder from which the paths of this process's code start."""
    return _script_folders()[0]


def _script_folders() -> tuple[Path, Path]:
    """The folder from which the script is imported, and that of the script or its top package.

    In a notebook, or under a program such as pytest, both are the working folder.
    """
    main = sys.modules["__main__"]
    if (found := _located(main)) is None or _is_library(found[1]):
        return Path.cwd(), Path.cwd()
    name, root = found
    return root, root / name.partition("/")[0] if "/" in name else root


def _modules(root: Path) -> dict[str, Path]:
    """The project's modules that have been imported, and those that these may import later."""
    project = _repository(root) or root

    @functools.cache
    def is_local(folder: Path) -> bool:
        # Another repository is a library's, installed to be edited.
        return (_repository(folder) or project).is_relative_to(project) and not _is_library(folder)

    folders = [root, *filter(is_local, (Path(entry).resolve() for entry in map(str, sys.path)))]
    imported = filter(None, map(_located, list(sys.modules.values())))
    unread = [(name, folder) for name, folder in imported if is_local(folder)]
    found: dict[str, Path] = {}
    while unread and len(found) < _MOST_FILES:
        name, folder = unread.pop()
        is_ours = name.startswith(("undeterred/", "determined/"))
        if name not in found and not is_ours and _size(path := folder / name) is not None:
            found[name] = path
            unread += itertools.product(_imported_by(name, path), folders[::-1])
    return found


def _located(module: object) -> tuple[str, Path] | None:
    """A module's source file, as a path below the folder from which it was imported."""
    try:
        own = object.__getattribute__(module, "__dict__")  # A lazy module would load otherwise.
    except AttributeError:
        return None
    file, package = own.get("__file__"), own.get("__package__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    depth = len(package.split(".")) if package and isinstance(package, str) else 0
    folder, *parts = os.path.abspath(file).rsplit("/", depth + 1)  # noqa: PTH100 (keeps links)
    return "/".join(parts), _resolved(folder or "/")


def _imported_by(name: str, path: Path) -> Iterator[str]:
    """The paths that a module's import statements may mean."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as for an invalid escape.
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = []
            if isinstance(node, ast.ImportFrom):
                base = name.split("/")[: -node.level] if node.level else []
                base += node.module.split(".") if node.module else []
            for alias in node.names:
                for stem in itertools.accumulate([*base, *alias.name.split(".")], "{}/{}".format):
                    yield from (f"{stem}.py", f"{stem}/__init__.py")


def _small_files(prefix: str, top: Path) -> Iterator[tuple[str, Path, int]]:
    """The files at and below a folder that nothing ignores, the nearest first."""
    # These hold everything that their user has, and are no project.
    is_project = not Path.home().resolve().is_relative_to(top) and top != _resolved("/tmp")
    rules = snapshot.ignore_rules(top, *([] if _repository(top) else [".gitignore"]))
    queue = collections.deque([top])
    for _ in range(_MOST_FOLDERS):
        folder = queue.popleft()
        paths = _entries(folder, is_top=folder == top)
        for path in _not_ignored_by_git(folder, paths):
            name = path.relative_to(top).as_posix()
            if os.path.isdir(path):  # noqa: PTH112 - Path's raises if it may not look.
                is_plain = is_project and not path.name.startswith(".") and not path.is_symlink()
                if is_plain and not rules.match_file(f"{name}/") and _is_code(path):
                    queue.append(path)
            elif (is_project or _is_setting(path)) and not rules.match_file(name):
                size = _size(path)
                if size is not None and size <= _LARGEST_FILE_BYTES:
                    yield Path(prefix, name).as_posix(), path, size
        if not queue:
            return


def _entries(folder: Path, *, is_top: bool) -> list[Path]:
    """Settings and code come first. Of a folder of data, they are all that counts."""
    try:
        with os.scandir(folder) as entries:
            paths = [Path(entry) for entry in itertools.islice(entries, _MOST_ENTRIES)]
    except OSError:
        return []
    if len(paths) > _MOST_IN_A_SUBFOLDER and not is_top:
        paths = [path for path in paths if path.suffix == ".py"]
    paths = [path for path in paths if files.is_utf8(path.name) and path.name != ".git"]
    return sorted(paths, key=lambda path: (not _is_setting(path), path))


def _not_ignored_by_git(folder: Path, paths: list[Path]) -> list[Path]:
    ignored = set()
    if paths and _repository(folder):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            answer = subprocess.run(
                ["git", "-C", folder, "check-ignore", "-z", "--stdin"],
                input=b"".join(b"./%b\0" % os.fsencode(path.name) for path in paths),
                capture_output=True,
                timeout=_GIT_SECONDS,
            )
            ignored = set(os.fsdecode(answer.stdout).split("\0"))
    return [path for path in paths if f"./{path.name}" not in ignored]


def _is_setting(path: Path) -> bool:
    return path.suffix in _SETTINGS and not path.name.startswith(".")


def _is_code(folder: Path) -> bool:
    try:
        return not snapshot.not_code(folder)
    except InvalidExperimentException:
        return False


def _size(path: Path) -> int | None:
    """None unless it is a file that can be read."""
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113
    return path.stat().st_size if is_readable else None


def _repository(folder: Path) -> Path | None:
    return next((one for one in (folder, *folder.parents) if os.path.lexists(one / ".git")), None)


def _is_library(folder: Path) -> bool:
    """Whether a folder on the import path holds Python's own modules, or installed ones."""
    if folder.is_relative_to(_resolved(sysconfig.get_path("stdlib"))):
        return True
    if folder == _resolved(sysconfig.get_path("scripts")):
        return True
    if {"site-packages", "dist-packages"} & set(folder.parts):
        return True
    return any(path.suffix == ".dist-info" for path in _entries(folder, is_top=True))


@functools.cache
def _resolved(folder: str) -> Path:
    return Path(folder).resolve()
