"""What each of a trial's attempts ran with, and what changed from one to the next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec

from undeterred.catalog.hparam_index import leaves
from undeterred.catalog.rows import AttemptRow, ExperimentRow, State, TrialRow
from undeterred.journal.jobs import ARGUMENTS
from undeterred.journal.records import Outcome

ChangeKind = Literal["package", "python", "hardware", "hparam"]

# The keys of an attempt's provenance.
PARTS = ("command", "arguments", "hparams", "git", "machine")
# The keys of a machine's facts that can change results. Its host name and its kernel cannot.
_HARDWARE = {"cpu": "CPU", "cpus": "CPUs", "gpus": "GPUs", "ranks": "ranks", "threads": "threads"}
_CHANGES_SHOWN = 8


class Change(msgspec.Struct, frozen=True):
    """One thing that an attempt had otherwise than the attempt before. None means absent."""

    kind: ChangeKind
    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.name} {_shown(self.before)} -> {_shown(self.after)}"


class AttemptSummary(msgspec.Struct, frozen=True):
    """One start of a trial's processes. `resumed_step` is that of the checkpoint it began from."""

    number: int
    started: float
    ended: float | None
    outcome: Outcome | None
    error: str | None
    resumed_step: int | None


class Attempt(AttemptSummary, frozen=True):
    """One start of a trial's processes, with its environment. What it did not record is None.

    `hparams` and `arguments` are what it was given, which for a later script are not the trial's.
    """

    command: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None
    hparams: dict[str, Any] | None = None
    git: dict[str, Any] | None = None
    machine: dict[str, Any] | None = None
    packages: dict[str, str] | None = None
    changes: list[Change] = []


class ChangeTracker:
    """Given a trial's attempts in order, names what each has changed.

    A fact is compared with the latest attempt that recorded it, so one that died early hides none.
    """

    def __init__(self, earlier: Sequence[AttemptRow] = ()) -> None:
        self._known: dict[tuple[ChangeKind, str], Any] = {}
        for attempt in earlier:
            self.take(attempt.provenance, attempt.packages)

    def take(
        self, provenance: Mapping[str, Any] | None, packages: Mapping[str, str] | None
    ) -> list[Change]:
        """Note an attempt's facts, or some of them, and return those that have changed."""
        changes: list[Change] = []
        for (kind, name), after in _facts(provenance or {}, packages):
            before = self._known.get((kind, name), after)
            self._known[kind, name] = after
            # A single fact is a section of one.
            old, new = ({name: before}, {name: after}) if name else (before, after)
            changes += [
                Change(kind, key, old.get(key), new.get(key))
                for key in sorted(old.keys() | new.keys())
                if repr(old.get(key)) != repr(new.get(key))  # As text, NaN equals itself.
            ]
        return changes


def own_attempts(rows: Sequence[AttemptRow], *, managed: bool) -> list[AttemptRow]:
    """A trial's attempts, less those of scripts that turned out to be another job, and left."""
    return [row for row in rows if managed or row.number == 1 or row.outcome is not Outcome.REFUSED]


def changes_of(rows: Sequence[AttemptRow], *, managed: bool) -> dict[int, list[Change]]:
    """What each of a trial's own attempts changed, by its number."""
    tracker, own = ChangeTracker(), own_attempts(rows, managed=managed)
    return {row.number: tracker.take(row.provenance, row.packages) for row in own}


def describe_attempts(
    experiment: ExperimentRow, trial: TrialRow, rows: Sequence[AttemptRow]
) -> list[Attempt]:
    """A trial's attempts, each with what it recorded and what it changed."""
    changes, attempts = changes_of(rows, managed=experiment.managed), []
    for row in rows:
        known = row.provenance or {}
        if row.number == 1 and not experiment.managed:  # What it was given became the trial's.
            hparams = dict(trial.hparams)
            arguments = hparams.pop(ARGUMENTS) if isinstance(hparams.get(ARGUMENTS), dict) else None
            known = {**known, "arguments": arguments, "hparams": hparams or None}
        attempts.append(
            Attempt(
                number=row.number,
                started=row.started,
                ended=row.ended,
                outcome=row.outcome,
                error=row.error,
                resumed_step=row.resumed_step,
                **{part: known.get(part) for part in PARTS},
                packages=row.packages,
                changes=changes.get(row.number, []),
            )
        )
    return attempts


def error_of(experiment: ExperimentRow, trial: TrialRow, rows: Sequence[AttemptRow]) -> str | None:
    """The error that a trial's latest attempt ended with, unless the trial had completed."""
    own = own_attempts(rows, managed=experiment.managed)
    if not own or (trial.state is State.COMPLETED and own[-1].outcome is not Outcome.INVALID_HP):
        return None
    if own[-1].error is None and own[-1].outcome is Outcome.LOST:
        return "The trial's process vanished without recording why."
    return own[-1].error


def provenance_of(experiment: ExperimentRow, attempts: Sequence[AttemptRow]) -> dict[str, Any]:
    """A trial's provenance: its experiment's, overlaid with its first attempt's."""
    first = next((a.provenance for a in _firsts(experiment, attempts) if a.provenance), {})
    return {**(experiment.provenance or {}), **{k: v for k, v in first.items() if k != "hparams"}}


def packages_of(experiment: ExperimentRow, attempts: Sequence[AttemptRow]) -> dict[str, str] | None:
    """A trial's packages: those of its first attempt."""
    return next((a.packages for a in _firsts(experiment, attempts) if a.packages is not None), None)


def describe_changes(changes: Sequence[Change]) -> str:
    """Changes as one line. A new environment may change hundreds of packages."""
    more = len(changes) - _CHANGES_SHOWN
    return ", ".join(map(str, changes[:_CHANGES_SHOWN])) + (f" and {more} more" if more > 0 else "")


def is_fork(provenance: Mapping[str, Any] | None) -> bool:
    """Whether an experiment is a fork, whose first attempt only stands for the original's work."""
    return "fork" in (provenance or {})


def _firsts(experiment: ExperimentRow, attempts: Sequence[AttemptRow]) -> Sequence[AttemptRow]:
    """The attempts whose facts may stand for the trial's, in order of preference."""
    if not experiment.managed:  # A later attempt may be quite another script.
        return attempts[:1]
    if is_fork(experiment.provenance):
        return [*attempts[1:], *attempts[:1]]
    return attempts


def _facts(
    provenance: Mapping[str, Any], packages: Mapping[str, str] | None
) -> Iterator[tuple[tuple[ChangeKind, str], Any]]:
    """Each recorded fact by its kind and name. One with no name is a section of named values."""
    machine = provenance.get("machine") or {}
    if python := machine.get("python") or (provenance.get("command") or {}).get("python"):
        yield ("python", "Python"), python
    for key, name in _HARDWARE.items():
        if machine.get(key) is not None:
            yield ("hardware", name), machine[key]
    if provenance.get("hparams") is not None:
        yield ("hparam", ""), dict(leaves(provenance["hparams"]))
    if packages is not None:
        yield ("package", ""), packages


def _shown(value: Any) -> str:
    if value is None or value == []:
        return "none"
    return f"[{', '.join(map(str, value))}]" if isinstance(value, list) else str(value)
