"""Run an experiment's code again, under a config that its user has edited as text."""

import gzip
import io
from collections.abc import Callable
from pathlib import Path

from ruamel.yaml import YAML

from undeterred.catalog.rows import ExperimentRow
from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.config.tree import Reading
from undeterred.config.yaml import from_text
from undeterred.errors import UndeterredError
from undeterred.orchestration.submitting import credentials, originals, submit
from undeterred.storage import snapshot
from undeterred.storage.files import blocks_of


def draft(store: Store, experiment_id: int) -> str:
    """The config as it was written, with its seed and its present names, and no secret."""
    original = store.catalog.experiment(experiment_id)
    _require_code(store, original)
    config = originals.present_config(original)
    shown = credentials.inherited(store.home, original, config).hidden(config)
    yaml, text = YAML(), io.StringIO()
    yaml.width = 2**16
    yaml.indent(sequence=4, offset=2)
    yaml.dump(shown, text)
    return text.getvalue()


def clone(
    store: Store, experiment_id: int, text: str | None, *, warn: Callable[[str], None]
) -> int:
    """Add a paused experiment and return its id. `text` is the draft, or an edit of it."""
    original = store.catalog.experiment(experiment_id)
    archive = _require_code(store, original)
    # Messages give a place as `config:12`.
    reading = Reading()
    text = draft(store, experiment_id) if text is None else text
    tree = from_text(text, lambda line: f"config:{line}", (), reading)
    loaded, secrets = credentials.load(store.home, original, Draft(tree, reading.mistakes))
    originals.inspect(loaded, original, served=True).enforce(warn)
    source = snapshot.Source(original.origin, original.name, originals.provenance_of_code(original))
    with gzip.open(archive) as tar:
        return submit.add(
            store,
            loaded,
            source,
            blocks_of(tar),
            slots=original.slots,
            project_id=None,
            test_mode=False,
            executor=original.executor,
            original=original,
            inherited=secrets,
        )


def _require_code(store: Store, experiment: ExperimentRow) -> Path:
    if not experiment.managed or experiment.snapshot is None:
        raise UndeterredError(
            f"Experiment {experiment.id} was not started from a config, so it cannot be cloned."
        )
    snapshot.require_sound(store.home, experiment.snapshot)
    return snapshot.archive(store.home, experiment.snapshot)
