"""Give trials their data where they expect it: as links in their folder, or as mounts."""

import functools
import itertools
import posixpath
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from undeterred.config import ExperimentConfig

# Where Determined's containers put the code.
CONTAINER_FOLDER = PurePosixPath("/run/determined/workdir")
_ROOT = Path("/")


@dataclass(frozen=True)
class Share:
    """Data on the host, and the path at which a trial sees it."""

    key: str
    source: Path
    target: Path
    read_only: bool = False

    @property
    def is_link(self) -> bool:
        return not self.target.is_absolute()

    @property
    def is_mount(self) -> bool:
        return not self.is_link and self.target.resolve() != self.source.resolve()


@dataclass(frozen=True)
class Paths:
    shares: list[Share] = field(default_factory=list)

    @classmethod
    def of(cls, config: ExperimentConfig, origin: Path) -> "Paths":
        """Read a config's links and mounts. Relative sources lie in `origin`, the code folder."""

        def share(key: str, source: str, target: str, read_only: bool = False) -> Share:
            path = PurePosixPath(posixpath.normpath(target))
            if path.is_relative_to(CONTAINER_FOLDER):
                path = path.relative_to(CONTAINER_FOLDER)
            return Share(
                key, (origin / Path(source).expanduser()).absolute(), Path(path), read_only
            )

        if isinstance(config.links, list):
            links = [(p if _lies_inside(Path(p)) else Path(p).name, p) for p in config.links]
        else:
            links = list(config.links.items())
        mounts = (
            share("bind_mounts", mount.host_path, mount.container_path, mount.read_only)
            for mount in config.bind_mounts
        )
        return cls([*(share("links", source, name) for name, source in links), *mounts])

    @property
    def link_names(self) -> list[str]:
        return [str(share.target) for share in self.shares if share.is_link]

    @property
    def mounts(self) -> list[Share]:
        return sorted((s for s in self.shares if s.is_mount), key=lambda s: len(s.target.parts))

    def mistakes(self) -> Iterator[tuple[str, str]]:
        """Yield the config key and the text of each mistake."""
        links = [share.target for share in self.shares if share.is_link]
        for share in self.shares:
            if not share.source.exists():
                yield share.key, f"{share.key} names {share.source}, which does not exist"
            elif (share.is_link or share.key == "links") and not _lies_inside(share.target):
                yield share.key, f"{share.target} must be a name inside the trial's folder"
            elif share.is_link and sum(map(share.target.is_relative_to, links)) > 1:
                yield share.key, f"{share.target} is linked twice, or lies inside another link"
        for outer, inner in itertools.combinations(self.mounts, 2):
            if inner.target.is_relative_to(outer.target):
                point = outer.source / inner.target.relative_to(outer.target)
                if not point.exists():
                    yield inner.key, f"{inner.target} lies in another mount, so first make {point}"

    def make_links(self, folder: Path) -> None:
        """Bring a trial's links up to date, as `continue` may have changed them."""
        for share in self.shares:
            if share.is_link:
                link = folder / share.target
                link.parent.mkdir(parents=True, exist_ok=True)
                if link.is_symlink():
                    link.unlink()
                if not link.exists():
                    link.symlink_to(share.source)

    def wrapper(self) -> list[str]:
        """What goes before a command so that it sees the mounts, and the rest of the host as it is.

        A missing mount point cannot be made on the host. So its nearest existing folder is replaced
        by an empty one, into which all that it holds is mounted back.
        """
        if not self.mounts:
            return []
        targets = [mount.target.resolve() for mount in self.mounts]
        missing = [t for t in targets if not t.exists() and not set(t.parents) & set(targets)]
        rebuilt = sorted({next(filter(Path.exists, target.parents)) for target in missing})
        command = ["bwrap"] if _ROOT in rebuilt else ["bwrap", "--dev-bind", "/", "/"]
        for folder in rebuilt:
            command += [] if folder == _ROOT else ["--tmpfs", str(folder)]
            for entry in sorted(folder.iterdir()):
                if entry.is_symlink():
                    command += ["--symlink", str(entry.readlink()), str(entry)]
                else:
                    command += ["--dev-bind-try", str(entry), str(entry)]
        for mount, target in zip(self.mounts, targets, strict=True):
            command += [
                "--ro-bind" if mount.read_only else "--bind",
                str(mount.source),
                str(target),
            ]
        return [*command, "--"]


def _lies_inside(path: Path) -> bool:
    return bool(path.parts) and not path.is_absolute() and not {"..", "~"} & set(path.parts)


@functools.cache
def why_no_bubblewrap() -> str | None:
    if shutil.which("bwrap") is None:
        return "bubblewrap is not installed"
    tried = subprocess.run(
        ["bwrap", "--dev-bind", "/", "/", "true"], capture_output=True, text=True
    )
    return f"bubblewrap does not work here ({tried.stderr.strip()})" if tried.returncode else None
