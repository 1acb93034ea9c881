"""Find a Python interpreter, and learn where its packages are."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from undeterred.errors import InvalidExperimentException

_DESCRIBE = """
import json, sys
sites = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
print(json.dumps([sys.version_info[:2], sites]))
"""
_OLDEST = (3, 10)


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    version: tuple[int, int]
    site_folders: list[Path]

    @classmethod
    def find(cls, setting: str, relative_to: Path) -> "Interpreter":
        """From an interpreter's path or its name on `PATH`, or an environment's folder."""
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
