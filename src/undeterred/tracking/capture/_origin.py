"""Record a script's repository, machine and packages, from a thread so that it need not wait."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from undeterred._masking import Masker
from undeterred.store.intake import records
from undeterred.store.link import Link
from undeterred.store.processes import forks
from undeterred.tracking.capture import facts
from undeterred.tracking.capture._patching import Guard, logger
from undeterred.tracking.capture._switches import Switches

if TYPE_CHECKING:
    from undeterred.tracking._run import Run

_LONGEST_WAIT_SECONDS = 30
_INSTALLED = (f"{Path(os.__file__).parent}/", f"{Path(sys.executable).parent}/")


@contextlib.contextmanager
def recording(run: "Run", link: Link, chosen: Switches, masker: Masker) -> Iterator[None]:
    script = getattr(sys.modules["__main__"], "__file__", None)
    script = Path(script).resolve() if script else None
    folder = script.parent if script else Path.cwd()
    if chosen.command:
        with Guard("command"):
            run._append(records.Provenance({"command": facts.command(masker)}))

    def record() -> None:
        if chosen.git:
            with Guard("git"):
                _record_git(run, link, folder, script, masker)
        if chosen.packages:
            with Guard("packages"):
                run._append(records.Packages(facts.importable()))
        if chosen.command:
            with Guard("command"):
                with forks.held_off:
                    from undeterred import gpus

                names = [gpus.name(uuid) for uuid in gpus.visible()]
                run._append(records.Provenance({"machine": facts.machine(names)}))

    thread = threading.Thread(target=record, name="undeterred-origin", daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join(_LONGEST_WAIT_SECONDS)
        if thread.is_alive():
            logger.warning("The run closes before its git commit, packages and machine are known.")


def _record_git(run: "Run", link: Link, folder: Path, script: Path | None, masker: Masker) -> None:
    with forks.held_off:
        from undeterred.tracking.capture import git

    main = script if script and _is_users(str(script)) else None
    if (checkout := git.read(folder, main, _imported_files())) is None:
        return
    description = checkout.describe(masker)
    if (diff := git.take_large_diff(description)) is not None:
        # A later script must not replace the first one's.
        name = "git.diff" if link.spec.number == 1 else f"git-{link.spec.number}.diff"
        with run._guarding(), link.saving_artifact(name, "file", {}) as saved:
            (saved / name).write_bytes(diff)
        description["diff_artifact"] = name
    run._append(records.Provenance({"git": description}))


def _imported_files() -> list[Path]:
    """The user's own modules so far. Reading a lazy module's attribute would load it."""
    modules = (one for one in list(sys.modules.values()) if issubclass(type(one), ModuleType))
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    sources = (file for file in files if isinstance(file, str) and file.endswith(".py"))
    return [Path(file).resolve() for file in sources if _is_users(file)]


def _is_users(file: str) -> bool:
    """Whether a file is no part of Python or of an environment, which may lie in the repository."""
    return "-packages/" not in file and not file.startswith(_INSTALLED)
