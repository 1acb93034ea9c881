"""The folders in which an experiment's trials run."""

import shutil
from pathlib import Path

from undeterred.journal.spec import AttemptSpec
from undeterred.orchestration.host.paths import Paths
from undeterred.storage import code_copies, private_files, snapshot
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.system.secrets import Secrets


class WorkingFolders:
    """The copies of the code that trials run in. A trial's attempts share one, which is kept.

    A startup hook's `git clone` or `mkdir` would fail the second time. So with a hook each attempt
    has a copy of its own, and the trial's folder is a link to the latest. Nodes other than the
    chief's have their own too, as they would without a shared disk.
    """

    def __init__(
        self, home: Home, code: str, secrets: Secrets, paths: Paths, has_hook: bool
    ) -> None:
        self._home = home
        self._code = code
        self._secrets = secrets
        self._paths = paths
        self._has_hook = has_hook
        self._names = snapshot.names(home, code)

    def prepare(self, spec: AttemptSpec) -> Path:
        """Return an attempt's folder, with the true code in files that no other folder shares."""
        folder = self._of(spec)
        if folder.exists():
            code_copies.undo_edits(self._home, self._code, self._names)
            code_copies.unshare(folder, self._names)
        else:
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            snapshot.extract(self._home, self._code, partial)
            with writing_to(folder):
                partial.rename(folder)
        with writing_to(folder):
            self._paths.make_links(folder)
            if folder == spec.folder / "work":
                own = spec.trial_folder / "work"
                own.unlink(missing_ok=True)
                own.symlink_to(folder.relative_to(own.parent))
            private_files.put_back(folder, self._secrets.files)
        return folder

    def clean_up(self, spec: AttemptSpec) -> None:
        """Leave no secret, and no copy of unchanged code, in the folder of an ended attempt."""
        folder = self._of(spec)
        private_files.take_away(folder)
        # Where the next attempt runs in this folder too, it may count on what this one wrote.
        private_files.lock_away(folder, self._secrets.texts if self._has_hook else ())
        if not spec.server:  # A spool's folders are about to go.
            for parent in {(folder / name).parent for name in self._names}:
                shutil.rmtree(parent / "__pycache__", ignore_errors=True)
            code_copies.share_working_folder(self._home, self._code, folder, self._names)

    def _of(self, spec: AttemptSpec) -> Path:
        if spec.placement and spec.placement.node:
            return spec.folder / f"work-{spec.placement.node}"
        # A spool's folders last for one attempt in any case.
        return (spec.folder if self._has_hook and not spec.server else spec.trial_folder) / "work"
