"""A layer is a virtual environment over a base: it sees the base's packages, and adds its own."""

import importlib.metadata
import json
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from undeterred.errors import InvalidExperimentException
from undeterred.launch.shims import SHIMS
from undeterred.system.disk import atomic_write
from undeterred.tracking.capture.facts import installed

_DESCRIBE = """
import json, sys
sites = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
print(json.dumps([sys.version_info[:2], sites]))
"""
_OLDEST = (3, 10)
STARTUP_HOOK = "startup-hook.sh"
# Set while the hook runs again, in a layer that already has what it installs.
ALREADY_INSTALLED = "UNDETERRED_ALREADY_INSTALLED"

_OUR_PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    version: tuple[int, int]
    site_folders: list[Path]

    @classmethod
    def find(cls, setting: str, relative_to: Path) -> "Interpreter":
        """Find an interpreter from its path, its name on `PATH`, or an environment's folder."""
        # Not resolved: a venv's interpreter is a link to one outside it.
        path = (relative_to / Path(setting).expanduser()).absolute()
        executable = shutil.which(path / "bin" / "python" if path.is_dir() else path)
        executable = executable or (None if "/" in setting else shutil.which(setting))
        if executable is None:
            raise InvalidExperimentException(
                f"{setting} is neither a Python interpreter nor an environment's folder"
            )
        try:
            output = subprocess.check_output(
                [executable, "-E", "-c", _DESCRIBE], cwd="/", timeout=60
            )
            (major, minor), folders = json.loads(output.splitlines()[-1])
        except (OSError, subprocess.SubprocessError, ValueError, IndexError):
            raise InvalidExperimentException(f"{executable} does not run as Python") from None
        if (major, minor) < _OLDEST:
            raise InvalidExperimentException(
                f"{executable} is Python {major}.{minor}, and a trial needs 3.10 or later"
            )
        return cls(Path(executable), (major, minor), [Path(folder) for folder in folders])


@dataclass(frozen=True)
class Layer:
    folder: Path
    base: Interpreter

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def ready_flag(self) -> Path:
        """Exists once the layer is complete, with all that the startup hook installs."""
        return self.folder / "ready"

    @property
    def _site(self) -> Path:
        return self.folder / "lib" / "python{}.{}".format(*self.base.version) / "site-packages"

    def packages(self) -> dict[str, str]:
        return installed([self._site, *self.base.site_folders])

    def create(self) -> None:
        """Build the layer from nothing, since an earlier try may have stopped anywhere."""
        shutil.rmtree(self.folder, ignore_errors=True)
        subprocess.run(
            [self.base.executable, "-m", "venv", "--without-pip", self.folder], check=True
        )
        # This very Undeterred, whichever the base has, so that trial and supervisor agree.
        (self._site / _OUR_PACKAGE.name).symlink_to(_OUR_PACKAGE)
        self.write_pth()

        present = self.packages()
        if "pip" not in present:
            subprocess.run([self.python, "-m", "ensurepip"], check=True)
        for name in ("pip", "pip3", "pip{}.{}".format(*self.base.version)):
            self._add_command(name, "-m", "pip")
        for script in self.base.executable.parent.iterdir():
            if not (self.python.parent / script.name).exists() and _is_python_script(script):
                self._add_command(script.name, str(script))
        if "undeterred" not in present:
            needed = [
                r for r in importlib.metadata.requires("undeterred") or () if "extra ==" not in r
            ]
            subprocess.run([self.python, "-m", "pip", "install", "--quiet", *needed], check=True)

    def write_pth(self) -> None:
        """Write the file that ties the layer to its base and to this release, unless it is current.

        The file names a module of ours, which a layer cached by another release may know by
        another name. Other trials may be starting the layer's Python meanwhile.
        """
        lines = [f"import site; site.addsitedir({str(path)!a})" for path in self.base.site_folders]
        # On PYTHONPATH as well, but a hook may well replace that.
        lines.append(f"import sys; sys.path.insert(0, {str(SHIMS)!a})")
        lines.append(f"import undeterred.launch.pip_guard as g; g.guard({ALREADY_INSTALLED!r})")
        path, text = self._site / "_layer.pth", "\n".join(lines) + "\n"
        if not path.exists() or path.read_text() != text:
            with atomic_write(path) as partial:
                partial.write_text(text)

    def _add_command(self, name: str, *arguments: str) -> None:
        """Add a command that runs in the layer. The base's own, such as torchrun, would miss it."""
        path = self.python.with_name(name)
        path.write_text(f'#!/bin/sh\nexec {shlex.join([str(self.python), *arguments])} "$@"\n')
        path.chmod(0o755)


def _is_python_script(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first, _, second = file.read(1024).partition(b"\n")
    except OSError:
        return False
    # pip starts a script through sh when the interpreter's path is long or has a space.
    return first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec'"))
