"""Record a script's repository, machine and packages, from a thread so that it need not wait."""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from undeterred.journal import records
from undeterred.link.base import Link
from undeterred.system import forks
from undeterred.system.masking import Masker, remember
from undeterred.system.secret_detection import names_a_secret
from undeterred.system.threads import Background
from undeterred.tracking import early_secrets
from undeterred.tracking.capture import command, facts
from undeterred.tracking.capture.options import Switches
from undeterred.tracking.patching import Guard, logger
from undeterred.tracking.recorder import Recorder

if TYPE_CHECKING:
    from undeterred.tracking.capture.git import Checkout

_LONGEST_WAIT_SECONDS = 30
_SETTINGS_WAIT_SECONDS = 10
# A long string with several digits, which settings from elsewhere may yet show to be a secret.
_DOUBTFUL = re.compile(r"""["'](?=(?:[A-Za-z_+=-]{,200}\d){3})[\w+=-]{12,200}["']""")
_INSTALLED = (f"{Path(os.__file__).parent}/", f"{Path(sys.executable).parent}/")


@contextlib.contextmanager
def recording(recorder: Recorder, link: Link, chosen: Switches, masker: Masker) -> Iterator[None]:
    script = getattr(sys.modules["__main__"], "__file__", None)
    script = Path(script).resolve() if script else None
    folder = script.parent if script else Path.cwd()
    has_settings = threading.Event()
    if recorder.script_hparams:
        recorder.script_hparams.when_working.append(has_settings.set)

    def record() -> None:
        checkout = None
        if chosen.git:
            with Guard("git"):
                checkout = _record_checkout(recorder, link, folder, script, masker)
        if chosen.packages:
            with Guard("packages"):
                recorder.append(records.Packages(facts.importable()))
        if chosen.command:
            with Guard("command"):
                with forks.held_off:
                    from undeterred.system import gpus

                names = [gpus.name(uuid) for uuid in gpus.visible()]
                recorder.append(records.Provenance({"machine": facts.machine(names)}))
        if checkout:
            # Arguments and hyperparameters that come after `init` may name a secret in the patch.
            has_settings.wait(_SETTINGS_WAIT_SECONDS)
            with Guard("git"):
                _record_patch(recorder, link, checkout.describe(masker))

    with contextlib.ExitStack() as stack:
        if chosen.command:
            with Guard("command"):
                stack.enter_context(command.recording(recorder, masker))
        thread = Background("origin", record)
        thread.start()
        stack.callback(_wait_for, thread)
        stack.callback(has_settings.set)
        yield


def _wait_for(thread: Background) -> None:
    thread.join(_LONGEST_WAIT_SECONDS)
    if thread.is_alive():
        logger.warning("The run closes before its git commit, packages and machine are known.")


def _record_checkout(
    recorder: Recorder, link: Link, folder: Path, script: Path | None, masker: Masker
) -> "Checkout | None":
    """Record the checkout, or return it if its patch must wait for the script's settings."""
    with forks.held_off:
        from undeterred.tracking.capture import git

        # `tempfile` sets itself up under a lock, which a child forked meanwhile would never get.
        with contextlib.suppress(OSError):
            tempfile.TemporaryDirectory().cleanup()
    main = script if script and _is_users(str(script)) else None
    if (checkout := git.read(folder, main, _imported_files())) is None:
        return None
    remember(checkout.secrets)
    has_patch = bool(checkout.patch or checkout.encoded)
    is_doubtful = names_a_secret(checkout.patch) or _DOUBTFUL.search(checkout.patch)
    if has_patch and (is_doubtful or early_secrets.may_come_to_light()):
        commit = git.Checkout(checkout.facts, left_out={".": "not recorded yet"})
        _record_patch(recorder, link, commit.describe(masker))
        return checkout
    _record_patch(recorder, link, checkout.describe(masker))
    return None


def _record_patch(recorder: Recorder, link: Link, description: dict[str, Any]) -> None:
    from undeterred.tracking.capture import git

    if (diff := git.take_large_diff(description)) is not None:
        # A later script must not replace the first one's.
        name = "git.diff" if link.spec.number == 1 else f"git-{link.spec.number}.diff"
        with recorder.guarding(), link.saving_artifact(name, "file", {}) as saved:
            (saved / name).write_bytes(diff)
        description["diff_artifact"] = name
    recorder.append(records.Provenance({"git": description}))


def _imported_files() -> list[Path]:
    """The user's own modules so far. Reading a lazy module's attribute would load it."""
    modules = (one for one in list(sys.modules.values()) if issubclass(type(one), ModuleType))
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    sources = (file for file in files if isinstance(file, str) and file.endswith(".py"))
    return [Path(file).resolve() for file in sources if _is_users(file)]


def _is_users(file: str) -> bool:
    """Whether a file is no part of Python or of an environment, which may lie in the repository."""
    return "-packages/" not in file and not file.startswith(_INSTALLED)
