"""The `trial provenance` command."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from undeterred.cli import output, resumes
from undeterred.cli.options import Json, TrialId, connect
from undeterred.errors import NotFoundException, UndeterredError
from undeterred.system.masking import MASK

if TYPE_CHECKING:
    from undeterred.client import Attempt

app = typer.Typer()


@app.command()
def provenance(
    trial_id: TrialId,
    diff: Annotated[
        bool, typer.Option("--diff", help="Print only the uncommitted changes, for git apply.")
    ] = False,
    attempt: resumes.AttemptNumber = None,
    as_json: Json = False,
) -> None:
    """Show the commit, the command and the machine that a trial began with."""
    from undeterred import client
    from undeterred.catalog.results.environments import PARTS

    if diff and as_json:
        raise UndeterredError("Give --diff or --json, not both. The JSON holds the diff.")
    trial = client.get_trial(trial_id)
    if attempt is None:
        known, packages = trial.provenance, trial.packages
        others = [one.number for one in trial.attempts if _is_otherwise(one, known)]
        resumes.warn_of_others(trial, "another command, commit or machine", others)
    else:
        one = resumes.find_attempt(trial, attempt)
        known = {part: value for part in PARTS if (value := getattr(one, part)) is not None}
        packages = one.packages or {}
    git = known.get("git") or {}
    if as_json:
        output.print_json({**known, "packages": packages})
    elif not diff:
        which = {"Trial": trial_id, "Attempt": attempt}
        output.print_fields({**which, **_fields(known), "Packages": len(packages)})
    elif "diff_artifact" in git:
        _print_diff(trial.artifact(git["diff_artifact"]).load().read_bytes(), git)
    elif git.get("diff") is not None:
        _print_diff(git["diff"].encode(), git)
    else:
        why = "it was too large, and the code snapshot has the changes" if git else "no repository"
        raise UndeterredError(f"No diff was recorded for trial {trial_id}: {why}.")


def _is_otherwise(attempt: "Attempt", known: dict[str, Any]) -> bool:
    parts = ("command", "git", "machine")
    return any(getattr(attempt, part) not in (None, known.get(part)) for part in parts)


def _fields(known: dict[str, Any]) -> dict[str, Any]:
    git, command, machine = (known.get(part) or {} for part in ("git", "command", "machine"))
    return {
        "Repository": git.get("root"),
        "Remote": git.get("remote"),
        "Branch": git.get("branch"),
        "Commit": git.get("commit"),
        "Changes": _changes(git) if git else None,
        "Not in the diff": _left_out(git),
        "Untracked": git.get("untracked"),
        "Command": shlex.join(command.get("argv", ())),
        "Module": command.get("module"),
        "Arguments": known.get("arguments"),
        "Hyperparameters": known.get("hparams"),
        "Folder": command.get("folder"),
        "Interpreter": command.get("interpreter"),
        "Python": machine.get("python") or command.get("python"),
        "Host": machine.get("host"),
        "Platform": machine.get("platform"),
        "CPU": machine.get("cpu"),
        "CPUs": machine.get("cpus"),
        "GPUs": machine.get("gpus"),
        "Ranks": machine.get("ranks"),
        "Threads": machine.get("threads"),
    }


def _changes(git: dict[str, Any]) -> str:
    masked = ", with secrets masked" if git.get("diff_masked") else ""
    if git["diff"] is None:
        return f"a large diff{masked}"
    if files := sum(line.startswith("diff --git ") for line in git["diff"].split("\n")):
        return f"{output.counted(files, 'file')}{masked}; see --diff"
    return "none recorded" if _left_out(git) else "none"


def _left_out(git: dict[str, Any]) -> list[str]:
    return [f"{path} ({reason})" for path, reason in git.get("diff_left_out", {}).items()]


def _print_diff(diff: bytes, git: dict[str, Any]) -> None:
    """Exactly, unless a terminal would obey what is in it."""
    if git.get("diff_masked"):
        output.warn(f"Secrets in this patch are masked as {MASK}, so it may not apply as it is.")
    if left_out := _left_out(git):
        output.warn(f"This patch leaves out {', '.join(left_out)}.")
    if sys.stdout.isatty():
        sys.stdout.write(output.printable(diff.decode()))
    else:
        sys.stdout.buffer.write(diff)


def lineage(fork: dict[str, Any] | None) -> str | None:
    """What `describe` says of the "fork" in a provenance."""
    if fork is None:
        return None
    away = "" if _is_here(fork) else " (since deleted, or another store's)"
    changes = f"a new {', '.join(fork['changed'])}" if fork["changed"] else "no change"
    return f"trial {fork['trial']}{away} at step {fork['step']}, with {changes}"


def _is_here(fork: dict[str, Any]) -> bool:
    """After an import, its original's id may well be another trial's."""
    try:
        with connect() as service:
            return bool(service.catalog.trial(fork["trial"]).uuid == fork["trial_uuid"])
    except NotFoundException:
        return False
