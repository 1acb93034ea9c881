"""What the commands say of resumes and attempts."""

import collections
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from undeterred.cli import listings, output
from undeterred.errors import NotFoundException

if TYPE_CHECKING:
    from undeterred.client import Attempt, Resume, Trial

AttemptNumber = Annotated[
    int | None, typer.Option("--attempt", metavar="N", help="Show this attempt's, from 1.")
]

_RESUMES_SHOWN = 5


def print_resumes(resumes: Sequence["Resume"], *, in_full: bool = False) -> None:
    """A tally, and a line for the few that say the most, or `in_full` for each."""
    if not resumes:
        return
    tally = collections.Counter(resume.verdict for resume in resumes)
    output.print_heading(f"Resumes: {', '.join(f'{n:,} {word}' for word, n in tally.items())}.")
    telling = [resume for resume in resumes if in_full or resume.points or resume.changes]
    more = 0 if in_full else max(len(telling) - _RESUMES_SHOWN, 0)
    if more:
        telling = sorted(telling, key=lambda r: (not r.difference, not r.changes))[:_RESUMES_SHOWN]
    for resume in telling:
        print(output.cell(resume))
    if more:
        print(f"... and {more:,} more: undeterred trial describe TRIAL_ID")
    if "differs" in tally:
        print(
            "A resume that differs did not go on as the run before it had. Look for a changed "
            "environment, or for state or randomness that its checkpoint does not hold."
        )


def find_attempt(trial: "Trial", number: int) -> "Attempt":
    if not 1 <= number <= len(trial.attempts):
        had = output.counted(len(trial.attempts), "attempt")
        raise NotFoundException(f"Trial {trial.id} has no attempt {number}: it has had {had}.")
    return trial.attempts[number - 1]


def warn_of_others(trial: "Trial", what: str, numbers: Sequence[int]) -> None:
    """Say that some attempts had another `what` than the one that was printed."""
    if numbers:
        which = f"attempt{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
        output.warn(
            f"Trial {trial.id} had {what} in {which}. "
            f"See --attempt {numbers[-1]}, or undeterred trial attempts {trial.id}"
        )


def attempts(trial: "Trial", form: listings.Format) -> listings.Listing:
    """Only JSON has each attempt's packages and machine, and its error in full."""
    columns = "number start_time outcome resumed_step verdict host command changes error"
    verdicts = {resume.attempt: resume.verdict for resume in trial.resumes}
    records = []
    for attempt in trial.attempts:
        record: dict[str, Any] = msgspec.to_builtins(attempt)
        record["start_time"] = listings.time(record.pop("started"))
        record["end_time"] = listings.time(record.pop("ended"))
        record["verdict"] = verdicts.get(attempt.number)
        records.append(record if form is listings.Format.JSON else record | _in_brief(attempt))
    return listings.Listing(columns.split(), records)


def _in_brief(attempt: "Attempt") -> dict[str, Any]:
    from undeterred.catalog.results.environments import describe_changes

    return {
        "host": (attempt.machine or {}).get("host"),
        "command": shlex.join((attempt.command or {}).get("argv", ())),
        "changes": describe_changes(attempt.changes),
        "error": (attempt.error or "").rstrip().rpartition("\n")[2],
    }
