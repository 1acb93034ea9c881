"""Work out, from inside an attempt that is ending, what becomes of its trial."""

import re
from collections.abc import Mapping
from typing import Any

from undeterred.harness import Trainer
from undeterred.store.intake.records import Outcome
from undeterred.store.link import Link
from undeterred.tracking.endings import ending

FINISHED, RETRYING, FAILED = EVENTS = ("finished", "retrying", "failed")


def fate(trainer: Trainer, error: BaseException | None) -> str | None:
    """One of `EVENTS`, or None after a pause, a cancellation or Ctrl-C."""
    if error is None:
        return None if _is_interrupted(trainer) else FINISHED
    ended = ending(error)
    if ended.outcome is Outcome.KILLED:
        return None
    if ended.outcome in (Outcome.COMPLETED, Outcome.INVALID_HP):
        return FINISHED
    link = trainer.context._core._link
    is_retried = ended.outcome is Outcome.FAILED and _may_restart(link, ended.error or "")
    return RETRYING if is_retried else FAILED


def _is_interrupted(trainer: Trainer) -> bool:
    if trainer.global_step >= trainer.loop.max_steps or trainer.context.get_stop_requested():
        return False
    link = trainer.context._core._link
    if not link.preemption_requested():
        return False
    # A searcher ends a trial by the same signal that pauses one.
    stop_step = link.trial().stop_step
    return stop_step is None or trainer.global_step < stop_step


def _may_restart(link: Link, error: str) -> bool:
    spec = link.spec
    if not spec.managed or any(_forbids_restart(p, error) for p in spec.config["log_policies"]):
        return False
    return bool(link.trial().restarts < spec.config["max_restarts"])


def _forbids_restart(policy: Mapping[str, Any], error: str) -> bool:
    if policy.get("action") != "cancel_retries" or not policy.get("pattern"):
        return False
    return any(re.search(policy["pattern"], line) for line in error.splitlines())
