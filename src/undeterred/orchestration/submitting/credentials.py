"""Take the secrets out of a config that is to be stored, and find them for one that is to run."""

import os
import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from undeterred.catalog.rows import ExperimentRow
from undeterred.catalog.store import Store
from undeterred.config import LoadedConfig, masked
from undeterred.config.loading import Draft
from undeterred.config.secrets import as_stored, secrets_of
from undeterred.errors import InvalidExperimentException
from undeterred.storage import private_files
from undeterred.system import secrets as vault
from undeterred.system.home import Home
from undeterred.system.masking import MASK, secrets_in
from undeterred.system.processes import caller
from undeterred.system.secrets import Secrets

# The sections whose text reaches running code. In any other, a mask does no harm.
_IN_USE = re.compile(
    r"(entrypoint|hyperparameters|data|callbacks|searcher\.args|links|bind_mounts|slurm"
    r"|environment\.(environment_variables|python))(\.|$)"
)
_WHOLE_VALUE = re.compile(rf"(\w+=)?{re.escape(MASK)}( \(\d+\))?")
_HIDDEN_ARGUMENT = re.compile(rf"(\S+\s+)?\S*{re.escape(MASK)}\S*")


def for_submission(loaded: LoadedConfig, of_code: Secrets) -> Secrets:
    """Return the secrets with which a new experiment begins, and refuse a config that is masked.

    A value that is nothing but stars has been copied from a page, whatever its key.
    """
    within = vault.mapped(loaded.written, lambda _, x: "" if _WHOLE_VALUE.fullmatch(str(x)) else x)
    secrets = replace(of_code, member=caller.get(None)).with_own_stars(within, masked)
    return completed(secrets, loaded.written, "Write it out in the config", loaded)


def load(home: Home, original: ExperimentRow, draft: Draft) -> tuple[LoadedConfig, Secrets]:
    """Load a config that was made from an experiment's own, with that one's secrets put back."""
    shown = draft.load()  # Checked while they are hidden, so that no message quotes one.
    written = shown.written
    secrets = _with_edited_command(inherited(home, original, written), written.get("entrypoint"))
    secrets = completed(secrets, written, "Put it back as it was, or write it out in full", shown)
    return draft.load(reveal=secrets.revealed), secrets


def inherited(home: Home, original: ExperimentRow, written: Mapping[str, Any]) -> Secrets:
    """Return those of an experiment's secrets that the caller may use with this config.

    Another member of a server may change numbers, but with new text could send a secret anywhere.
    """
    secrets, member = _stored(home, original), caller.get(None)
    is_anothers = member and secrets.member not in (None, member)
    if is_anothers and not _texts_in_use(written) <= _texts_in_use(original.written_config):
        return Secrets(member=member)
    return lifted(secrets, original.written_config)  # An older store has them in its catalog.


def lifted(secrets: Secrets, *configs: Mapping[str, Any], are_whole: bool = True) -> Secrets:
    """Return these secrets and those that the configs spell out. Bucket keys are kept apart."""
    stored = [*map(as_stored, configs)]
    given = "\0".join(str(leaf) for _, leaf in vault.leaves(stored))
    exported = {secret for secret in secrets_in(dict(os.environ)) if secret in given}
    texts = secrets.texts.union(exported, *map(secrets_of, stored))
    shown = [masked(config, texts) for config in stored]
    return replace(secrets.adding(stored, shown, is_whole=are_whole), texts=texts)


def columns(
    secrets: Secrets, config: Mapping[str, Any], written: Mapping[str, Any]
) -> dict[str, Any]:
    """Return both forms of a config as the catalog holds them, and under `secrets` the rest."""
    whole = lifted(secrets, written, config)
    if whole.settings != secrets.settings:
        whole = replace(whole, member=secrets.member or caller.get(None))
    config, written = whole.hidden([as_stored(config), as_stored(written)])
    return {"config": config, "written_config": written, "secrets": whole}


def for_trials(store: Store, experiment: ExperimentRow) -> Secrets:
    """Return all the secrets that an experiment's trials need, or raise and name the missing."""
    secrets = _stored(store.home, experiment)
    remedy = f"Give it again with `undeterred experiment continue {experiment.id} --config`"
    secrets = completed(secrets, experiment.config, remedy)
    if experiment.snapshot:
        secrets = private_files.completed(store.home, experiment.snapshot, secrets)
    # An older experiment has its own in its config and its code, and its trials may print them.
    return replace(secrets, texts=secrets.texts | store.masks.secrets(experiment.id).texts)


def completed(
    secrets: Secrets, config: Mapping[str, Any], remedy: str, source: LoadedConfig | None = None
) -> Secrets:
    """Return these secrets and those that the environment gives in place of missing ones.

    Raises if any is missing still, since no trial may run with a mask.
    """
    in_use = vault.mapped(dict(config), lambda key, leaf: leaf if _IN_USE.match(key) else None)
    secrets = secrets.with_environment(in_use)
    refusals = [
        (f"{source.locate(key)}: " if source else "")
        + f"{key} has the hidden value {shown!r}, which was moved or changed, or which this store "
        + f"does not hold for you. {remedy}{f', or set the variable {name}' if name else ''}."
        for (key, shown), name in secrets.missing(in_use).items()
    ]
    if refusals:
        raise InvalidExperimentException("\n".join(refusals))
    return secrets


def _with_edited_command(secrets: Secrets, command: Any) -> Secrets:
    """Return these secrets, made to serve a command whose other arguments were edited."""
    known = secrets.settings.get("entrypoint", {})
    if not (isinstance(command, str) and vault.is_masked(command)) or command in known:
        return secrets
    arguments: dict[str, str] = {}
    for shown, true in known.items():
        pattern = "(.*)".join(map(re.escape, shown.split(MASK)))
        if parts := re.fullmatch(pattern, str(true), re.DOTALL):
            hidden = iter(parts.groups())
            for found in _HIDDEN_ARGUMENT.finditer(shown):
                first, *rest = found[0].split(MASK)
                whole = first + "".join(next(hidden) + piece for piece in rest)
                is_ambiguous = found[0] in arguments and arguments[found[0]] != whole
                arguments[found[0]] = found[0] if is_ambiguous else whole
    true = _HIDDEN_ARGUMENT.sub(lambda found: arguments.get(found[0], found[0]), command)
    if vault.is_masked(true):
        return secrets
    return replace(secrets, settings={**secrets.settings, "entrypoint": {**known, command: true}})


def _stored(home: Home, experiment: ExperimentRow) -> Secrets:
    if experiment.masked or not vault.has_none(home, experiment.uuid):
        return vault.load(home, experiment.uuid)
    return Secrets().with_own_stars(experiment.config, masked)  # Earlier releases wrote no masks.


def _texts_in_use(config: Mapping[str, Any]) -> set[tuple[str, str]]:
    leaves = vault.leaves(dict(config))
    return {(key, leaf) for key, leaf in leaves if isinstance(leaf, str) and _IN_USE.match(key)}
