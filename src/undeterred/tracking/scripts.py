"""Open and close the attempt of a plain script, which has no supervisor to do it."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from undeterred.errors import InvalidExperimentException
from undeterred.journal.records import Outcome
from undeterred.journal.spec import AttemptSpec
from undeterred.link import background
from undeterred.link.base import end_script
from undeterred.link.direct import briefly_open
from undeterred.storage import private_files, script_code, snapshot
from undeterred.system import forks, heartbeat, permissions
from undeterred.system.home import IN_THE_STORE, Home
from undeterred.system.masking import Masker, remember, remembered
from undeterred.tracking import early_secrets, exiting, settings

logger = logging.getLogger("undeterred.core")


def begin(
    config: Mapping[str, Any] | None = None,
    hparams: Mapping[str, Any] | None = None,
    *,
    with_code: bool = False,
    **identity: Any,
) -> AttemptSpec:
    own_config = settings.as_dict({} if config is None else config)
    own_config["name"] = own_config.get("name") or Path(sys.argv[0]).stem.lstrip("-") or "script"
    home = Home.from_environment()
    permissions.create(home)
    hparams = settings.as_dict({} if hparams is None else hparams)
    early_secrets.learn_around()
    shown_config, shown_hparams = Masker().value([own_config, hparams])
    save_code = _save_code if with_code else lambda _: None
    if home.url:
        with forks.held_off:
            from undeterred.link.http import scripts as remote

        spec = remote.begin(home, shown_config, shown_hparams, save_code, **identity)
    else:
        spec = _begin_here(home, shown_config, shown_hparams, save_code(home), **identity)
    # The script itself still needs its secrets. A continued run keeps its first names.
    kept = spec.config if identity.get("resume") else own_config
    return msgspec.structs.replace(spec, hparams=hparams, config=kept)


def with_storage(spec: AttemptSpec, argument: str, **folders: str | None) -> AttemptSpec:
    """Put an attempt's files in the folders that its script names, where that can be done."""
    chosen: dict[str, Any] = {field: path for field, path in folders.items() if path is not None}
    if spec.server is None:
        return msgspec.structs.replace(spec, **chosen)
    if set(chosen.values()) - {IN_THE_STORE}:
        logger.warning("%s has no effect: the server keeps this run's files.", argument)
    return spec


def finish(spec: AttemptSpec, outcome: Outcome, error: BaseException | None = None) -> None:
    heartbeat.stop(spec.uuid)
    if isinstance(error, exiting.UnknownExit):
        with forks.held_off:  # A last beat must not be cut off while it holds the catalog.
            exiting.finish_by_exit_status(spec)
    else:
        end_script(Home(Path(spec.home), spec.server), spec.uuid, outcome)


def _begin_here(
    home: Home,
    config: Mapping[str, Any],
    hparams: Mapping[str, Any],
    code: str | None,
    **identity: Any,
) -> AttemptSpec:
    from undeterred.catalog.runs import scripts

    with briefly_open(home) as store:
        spec = scripts.begin(store, config, hparams, snapshot=code, **identity)

    def renew_lease() -> None:
        """For readers under another host name, who cannot see this process."""
        if home.catalog.exists():
            with briefly_open(home) as store:
                store.attempts.renew_lease(spec.uuid)
            background.ingest_if_crowded(home, spec.uuid)

    heartbeat.start(spec.uuid, renew_lease)
    return spec


def _save_code(home: Home) -> str | None:
    try:
        listing = script_code.list_code()
        remember(private_files.withhold(listing, remembered()).texts)
        return snapshot.save(home, listing)
    except (InvalidExperimentException, OSError) as error:
        logger.warning("Checkpoints will not hold the code. %s", error)
        return None
