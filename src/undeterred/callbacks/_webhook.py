"""Tell a web service that a trial has finished or failed."""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from undeterred.harness import Callback, Trainer, arguments, webhooks
from undeterred.harness.context import state_of
from undeterred.harness.webhooks import Account, Subscription
from undeterred.journal import notes
from undeterred.journal.records import Outcome
from undeterred.system.masking import Masker
from undeterred.tracking.endings import ending
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.callbacks")

_URL = re.compile(r"https?://[!-~]+", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Za-z_]\w*")


class Webhook(Callback):
    """POST a JSON message when a trial finishes or fails.

    Only a supervisor knows what becomes of a managed trial, so there it sends the message.

    Args:
        url: Where to send it. This is a secret, so no log line shows it.
        url_variable: The environment variable that holds the URL. Prefer it in a config, which is
            stored.
        events: Any of `finished`, `retrying`, `failed`, `paused` and `canceled`.
        timeout: The seconds to wait for the service.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        url_variable: str | None = None,
        events: Sequence[str] = (webhooks.FINISHED, webhooks.RETRYING, webhooks.FAILED),
        timeout: float = 5.0,
    ) -> None:
        if (url is None) == (url_variable is None):
            raise ValueError("Webhook needs exactly one of url and url_variable.")
        if url is not None and not _matches(_URL, url):
            raise ValueError("url must start with http:// or https://, and be percent-encoded.")
        if url_variable is not None and not _matches(_VARIABLE, url_variable):
            raise ValueError("url_variable must be the name of an environment variable.")
        self._url, self._url_variable = url or "", url_variable
        listed = arguments.names("events", events)
        self._events = [arguments.choice("An event", event, webhooks.EVENTS) for event in listed]
        self._timeout = arguments.number("timeout", timeout, least=0.001)
        self._validation: dict[str, float] = {}
        self._active: tuple[Trainer, Subscription] | None = None
        self._earlier_error: BaseException | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"validation": self._validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._validation = state_dict["validation"]

    def pre_setup(self, trainer: Trainer) -> None:
        if trainer.context.distributed.rank != 0:
            return
        if (subscription := self.__subscription__(os.environ)) is None:
            logger.warning("Webhook is off: %s holds no http(s) URL.", self._url_variable)
            return
        # `fit` may have been called from an `except` block.
        self._active, self._earlier_error = (trainer, subscription), sys.exc_info()[1]
        if state_of(trainer.context).attempt.spec.managed:
            _hand_over(subscription)

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if not state_of(trainer.context).is_resuming:
            self._validation = {}

    def on_validate_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        self._validation = webhooks.numbers_in(plain(metrics, fallback=repr))

    def finalize(self) -> None:
        """Send or hand over the message. This runs exactly once, even after a failed set-up."""
        if self._active is None:
            return
        (trainer, subscription), self._active = self._active, None
        in_flight = sys.exc_info()[1]
        error = None if in_flight is self._earlier_error else in_flight
        summary = (
            None if error is None else Masker().text(plain(f"{type(error).__name__}: {error}"))
        )
        account = Account(trainer.global_step, self._validation, summary)
        context = trainer.context
        if state_of(context).attempt.spec.managed:
            _hand_over(msgspec.structs.replace(subscription, account=account))
        else:
            ids = context.get_experiment_id(), context.get_trial_id()
            subscription.send(_event_of_script(trainer, error), *ids, trainer.run.name, account)

    def __subscription__(self, variables: Mapping[str, str]) -> Subscription | None:
        """Say what to send where. A supervisor asks too, with its trials' variables."""
        url = variables.get(self._url_variable, "").strip() if self._url_variable else self._url
        return Subscription(url, self._events, self._timeout) if _matches(_URL, url) else None


def _hand_over(subscription: Subscription) -> None:
    """Leave a note for the supervisor. It replaces an earlier fit's for this URL and events."""
    key = hashlib.sha256(repr((subscription.url, subscription.events)).encode()).hexdigest()
    notes.leave(notes.WEBHOOK + key, msgspec.msgpack.encode(subscription))


def _event_of_script(trainer: Trainer, error: BaseException | None) -> str:
    """What becomes of a plain script's trial, which nobody restarts."""
    if error is None:
        is_short = trainer.global_step < trainer.loop.max_steps
        is_paused = is_short and not trainer.context.get_stop_requested()
        is_paused = is_paused and state_of(trainer.context).attempt.link.preemption_requested()
        return webhooks.PAUSED if is_paused else webhooks.FINISHED
    outcome = ending(error).outcome
    if outcome in (Outcome.COMPLETED, Outcome.INVALID_HP):
        return webhooks.FINISHED
    return webhooks.CANCELED if outcome is Outcome.KILLED else webhooks.FAILED


def _matches(pattern: re.Pattern[str], value: Any) -> bool:
    return isinstance(value, str) and pattern.fullmatch(value) is not None
