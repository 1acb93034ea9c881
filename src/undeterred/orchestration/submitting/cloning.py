"""Run an experiment's code again, under a config that its user has edited as text."""

import copy
import gzip
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from undeterred._masking import MASK
from undeterred.config import LoadedConfig, load_config, masked
from undeterred.config._load import Draft
from undeterred.config._tree import Reading
from undeterred.config._yaml import from_text
from undeterred.errors import UndeterredError
from undeterred.orchestration.submitting import originals, submit
from undeterred.store.places import snapshot
from undeterred.store.places.files import blocks_of
from undeterred.store.rows import ExperimentRow
from undeterred.store.store import Store

# Secrets, by their dotted key and the text that stands in for them. Places in lists do not count.
_Hidden = dict[tuple[str, str], str]


def draft(store: Store, experiment_id: int) -> str:
    """The config as it was written, with its seed and its present names, and no secret."""
    original = store.catalog.experiment(experiment_id)
    _require_code(store, original)
    shown, _ = _hide(originals.present_config(original))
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
    _, hidden = _hide(originals.present_config(original))
    text = draft(store, experiment_id) if text is None else text
    # Checked while its secrets are hidden, so that no message can quote one.
    loaded = load_config(_reveal(_checked(text, hidden, original, warn), hidden))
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
        )


def _require_code(store: Store, experiment: ExperimentRow) -> Path:
    if not experiment.managed or experiment.snapshot is None:
        raise UndeterredError(
            f"Experiment {experiment.id} was not started from a config, so it cannot be cloned."
        )
    snapshot.require_sound(store.home, experiment.snapshot)
    return snapshot.archive(store.home, experiment.snapshot)


def _checked(
    text: str, hidden: _Hidden, original: ExperimentRow, warn: Callable[[str], None]
) -> LoadedConfig:
    """Messages give a place as `config:12`."""
    reading = Reading()
    tree = from_text(text, lambda line: f"config:{line}", (), reading)
    loaded = Draft(tree, reading.mistakes).load()
    findings = originals.inspect(loaded, original, served=True)
    findings.refusals += _unknown_secrets(loaded, hidden)
    findings.enforce(warn)
    return loaded


def _hide(config: dict[str, Any]) -> tuple[dict[str, Any], _Hidden]:
    """Secrets under one key that would look alike are numbered, so that they can be reordered."""
    shown = masked(config)
    hidden: _Hidden = {}
    for (key, holder, at), (_, source, _) in zip(_texts(shown), _texts(config), strict=True):
        if MASK in holder[at]:
            if (key, holder[at]) in hidden:
                holder[at] += f" ({sum(other == key for other, _ in hidden) + 1})"
            hidden[key, holder[at]] = source[at]
    return shown, hidden


def _reveal(loaded: LoadedConfig, hidden: _Hidden) -> dict[str, Any]:
    config = copy.deepcopy(loaded.written)
    for key, holder, at in _texts(config):
        holder[at] = hidden.get((key, holder[at]), holder[at])
    return config


def _unknown_secrets(loaded: LoadedConfig, hidden: _Hidden) -> Iterator[str]:
    for key, holder, at in _texts(loaded.written):
        if MASK in holder[at] and (key, holder[at]) not in hidden:
            yield (
                f"{loaded.locate(key)}: {key} has a hidden value that was moved or changed; "
                "put it back as it was, or write it out in full"
            )


def _texts(holder: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted key, the container and the place in it of every text in a config."""
    for at, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        own = f"{key}.{at}".removeprefix(".") if isinstance(at, str) else key
        if isinstance(value, dict | list):
            yield from _texts(value, own)
        elif isinstance(value, str):
            yield own, holder, at
