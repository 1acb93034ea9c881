"""Build and send a webhook's message, for a plain script's callback or for a supervisor."""

import html
import logging
import urllib.error
import urllib.request
from typing import Any

import msgspec

from undeterred.system.masking import Masker

logger = logging.getLogger("undeterred.callbacks")

FINISHED, RETRYING, FAILED, PAUSED, CANCELED = EVENTS = (
    *("finished", "retrying", "failed"),
    *("paused", "canceled"),
)
_WORDING = {
    FINISHED: "finished at step {}",
    RETRYING: "failed at step {}, and will be restarted",
    FAILED: "failed at step {}",
    PAUSED: "was paused at step {}",
    CANCELED: "was canceled at step {}",
}


class Account(msgspec.Struct, frozen=True):
    """How far an attempt came, and the error that ended it."""

    step: int
    validation: dict[str, Any]
    error: str | None


class Subscription(msgspec.Struct, frozen=True):
    """A URL and the events to send there. A chief that exits in good order adds its `account`."""

    url: str
    events: list[str]
    timeout: float
    account: Account | None = None

    def send(
        self, event: str, experiment_id: int, trial_id: int, name: str | None, account: Account
    ) -> None:
        """POST the event if it is one of `events`. A failure only gives a warning."""
        if event not in self.events:
            return
        masker = Masker(known=[self.url])
        error = account.error and masker.text(account.error).splitlines()[0]
        name = name and masker.text(name)
        subject = f"Trial {trial_id} of experiment {experiment_id}"
        parts = [subject, name and f"({name})", f"{_WORDING[event].format(account.step)}.", error]
        message = {
            # Slack reads <...> as a link or a mention.
            "text": html.escape(" ".join(filter(None, parts)), quote=False),
            "event": event,
            "name": name,
            "experiment_id": experiment_id,
            "trial_id": trial_id,
            "step": account.step,
            "validation": masker.value(account.validation),
            "error": error,
        }
        try:
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(self.url, msgspec.json.encode(message), headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=self.timeout).close()
        except Exception as failure:
            logger.warning("The webhook was not delivered: %s.", _without_url(failure))


def numbers_in(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST becomes a GET, which would succeed without the message."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _without_url(failure: Exception) -> str:
    """Describe a failure without the exception's own text, which may quote the URL."""
    if isinstance(failure, urllib.error.HTTPError):
        failure.close()
        return f"HTTP status {failure.code}"
    return type(failure.reason if isinstance(failure, urllib.error.URLError) else failure).__name__
