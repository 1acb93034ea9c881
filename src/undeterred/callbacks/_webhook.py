"""Tell a web service that a trial has finished or failed."""

import html
import logging
import os
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any

import msgspec

from undeterred._masking import Masker
from undeterred.callbacks import _arguments, _fate
from undeterred.harness import Callback, Trainer
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.callbacks")

_URL = re.compile(r"https?://[!-~]+", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Za-z_]\w*")
_WORDING = {
    _fate.FINISHED: "finished at step {}",
    _fate.RETRYING: "failed at step {}, and will be restarted",
    _fate.FAILED: "failed at step {}",
}


class Webhook(Callback):
    """POST one JSON message as an attempt ends, if its trial has one of the `events`.

    Such a URL is a secret, so no message shows it. In a config, which is stored, prefer
    `url_variable`: the name of an environment variable that holds it.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        url_variable: str | None = None,
        events: Sequence[str] = _fate.EVENTS,
        timeout: float = 5.0,
    ) -> None:
        if (url is None) == (url_variable is None):
            raise ValueError("Webhook needs exactly one of url and url_variable.")
        if url is not None and not _matches(_URL, url):
            raise ValueError("url must start with http:// or https://, and be percent-encoded.")
        if url_variable is not None and not _matches(_VARIABLE, url_variable):
            raise ValueError("url_variable must be the name of an environment variable.")
        self._url, self._url_variable = url or "", url_variable
        listed = _arguments.names("events", events)
        self._events = [_arguments.choice("An event", event, _fate.EVENTS) for event in listed]
        self._timeout = _arguments.number("timeout", timeout, least=0.001)
        self._validation: dict[str, float] = {}
        self._trainer: Trainer | None = None
        self._earlier_error: BaseException | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"validation": self._validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._validation = state_dict["validation"]

    def pre_setup(self, trainer: Trainer) -> None:
        if trainer.context.distributed.rank != 0:
            return
        if self._url_variable:
            self._url = os.environ.get(self._url_variable, "").strip()
        if _matches(_URL, self._url):
            # `fit` may have been called from an `except` block.
            self._trainer, self._earlier_error = trainer, sys.exc_info()[1]
        else:
            logger.warning("Webhook is off: %s holds no http(s) URL.", self._url_variable)

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if not trainer._is_resuming:
            self._validation = {}

    def on_validate_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        values = plain(metrics, fallback=repr)
        self._validation = {name: v for name, v in values.items() if isinstance(v, int | float)}

    def finalize(self) -> None:
        """Unlike the fit's hooks, this runs exactly once, and also after a failed set-up."""
        trainer, self._trainer = self._trainer, None
        if trainer is None:
            return
        in_flight = sys.exc_info()[1]
        error = None if in_flight is self._earlier_error else in_flight
        try:
            if (event := _fate.fate(trainer, error)) in self._events:
                summary = None if error is None else self._summary(error)
                self._post(self._message(trainer, event, summary))
        except Exception as failure:
            logger.warning("The webhook was not delivered: %s.", _without_url(failure))

    def _summary(self, error: BaseException) -> str:
        masked = Masker(known=[self._url]).text(plain(f"{type(error).__name__}: {error}"))
        return masked.splitlines()[0]

    def _message(self, trainer: Trainer, event: str, error: str | None) -> dict[str, Any]:
        context, name, step = trainer.context, trainer.run.name, trainer.global_step
        subject = f"Trial {context.get_trial_id()} of experiment {context.get_experiment_id()}"
        parts = [subject, name and f"({name})", f"{_WORDING[event].format(step)}.", error]
        return {
            # Slack reads <...> as a link or a mention.
            "text": html.escape(" ".join(filter(None, parts)), quote=False),
            "event": event,
            "name": name,
            "experiment_id": context.get_experiment_id(),
            "trial_id": context.get_trial_id(),
            "step": step,
            "validation": self._validation,
            "error": error,
        }

    def _post(self, message: dict[str, Any]) -> None:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url, msgspec.json.encode(message), headers)
        urllib.request.build_opener(_NoRedirects).open(request, timeout=self._timeout).close()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST becomes a GET, which would succeed without the message."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _matches(pattern: re.Pattern[str], value: Any) -> bool:
    return isinstance(value, str) and pattern.fullmatch(value) is not None


def _without_url(failure: Exception) -> str:
    """An exception's own text may quote the URL."""
    if isinstance(failure, urllib.error.HTTPError):
        failure.close()
        return f"HTTP status {failure.code}"
    return type(failure.reason if isinstance(failure, urllib.error.URLError) else failure).__name__
