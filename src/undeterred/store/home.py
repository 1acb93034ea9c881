"""Where things lie in a store's folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import platformdirs


@dataclass(frozen=True)
class Home:
    # Everything that a store puts in its folder, as glob patterns.
    CONTENTS: ClassVar = (
        *("catalog.db*", "journals", "snapshots", "checkpoints", "experiments", "trials"),
        *("environments", "rank-secret*"),
    )

    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        named = os.environ.get("UNDETERRED_HOME") or platformdirs.user_data_dir("undeterred")
        return cls(Path(named).expanduser().resolve())

    @property
    def catalog(self) -> Path:
        return self.root / "catalog.db"

    @property
    def journals(self) -> Path:
        return self.root / "journals"

    @property
    def snapshots(self) -> Path:
        return self.root / "snapshots"

    def experiment(self, experiment_id: int) -> Path:
        return self.root / "experiments" / str(experiment_id)

    def trial(self, trial_id: int) -> Path:
        return self.root / "trials" / str(trial_id)

    def attempt(self, trial_id: int, number: int) -> Path:
        return self.trial(trial_id) / "attempts" / str(number)

    def attempt_spec(self, trial_id: int, number: int) -> Path:
        return self.attempt(trial_id, number) / "attempt.msgpack"

    def locate(self, location: str) -> Path:
        """Resolve a location from the catalog: relative ones lie inside the store."""
        return self.root / location
