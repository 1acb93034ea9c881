"""Send what a supervisor has decided about a trial to that trial's webhooks."""

import contextlib
import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec

from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig
from undeterred.errors import InvalidExperimentException
from undeterred.harness import registration
from undeterred.harness.webhooks import Account, Subscription, numbers_in
from undeterred.journal import notes
from undeterred.launch import environment, exits

_CLASS_PATHS = ("Webhook", "undeterred.callbacks:Webhook")


class WebhookSender:
    """Sends messages in order, from a thread, so that a slow service holds up no trial."""

    def __init__(self, store: Store, config: ExperimentConfig) -> None:
        self._store = store
        self._config = config
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="undeterred-webhooks")
        self._known: dict[int, list[Subscription]] = {}

    def send(
        self,
        trial_id: int,
        event: str | None,
        error: str | None = None,
        left: Mapping[str, bytes] = {},
    ) -> None:
        """Send an event. `left` holds the notes of the attempt that has just ended, if one has.

        An attempt that died before it built its callbacks has the webhooks of the one before it,
        or else the config's.
        """
        own = [
            msgspec.msgpack.decode(note, type=Subscription)
            for name, note in left.items()
            if name.startswith(notes.WEBHOOK)
        ]
        if own:
            self._known[trial_id] = [msgspec.structs.replace(one, account=None) for one in own]
        if event is None:
            return
        for subscription in own or self._known.get(trial_id) or self._configured:
            trial = self._store.catalog.trial(trial_id)
            told = subscription.account or Account(
                trial.steps_completed, numbers_in(trial.latest_validation or {}), None
            )
            account = msgspec.structs.replace(told, error=error and _summary(error, told.error))
            self._thread.submit(
                subscription.send, event, trial.experiment_id, trial.id, trial.name, account
            )

    def close(self) -> None:
        """Wait for the messages that are on their way."""
        self._thread.shutdown()

    @functools.cached_property
    def _configured(self) -> list[Subscription]:
        found = []
        for entry in self._config.callbacks:
            if entry.class_path in _CLASS_PATHS:
                from undeterred import callbacks

                stock = registration.stock_in(callbacks)
                settings = self._config.environment
                configured = settings.variables("cpu") | settings.variables("cuda")
                variables = environment.for_experiment(self._store.home.root, configured)
                with contextlib.suppress(InvalidExperimentException):  # The trial reports it.
                    webhook = registration.build(entry.class_path, entry.args, stock)
                    found.append(webhook.__subscription__(variables))
        return [subscription for subscription in found if subscription]


def _summary(error: str, chiefs: str | None) -> str:
    """One line for an error. The chief's own will do, unless it only echoes another rank's."""
    if chiefs and chiefs.partition(": ")[2].partition("\n")[0] in error:
        return chiefs
    return exits.headline(error)
