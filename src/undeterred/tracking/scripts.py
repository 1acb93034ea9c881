"""Open and close the attempt of a plain script, which has no supervisor to do it."""

import functools
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from undeterred._masking import Masker
from undeterred.errors import InvalidExperimentException
from undeterred.store.home import Home
from undeterred.store.intake.records import Outcome
from undeterred.store.link import AttemptSpec, briefly_open, end_script
from undeterred.store.places import locations, snapshot
from undeterred.store.processes import forks, heartbeat
from undeterred.tracking import exiting
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.core")


def begin(
    config: Mapping[str, Any] | None = None,
    hparams: Mapping[str, Any] | None = None,
    *,
    code: Path | None = None,
    **identity: Any,
) -> AttemptSpec:
    settings = plain(dict(config or {}), fallback=repr)
    settings["name"] = settings.get("name") or Path(sys.argv[0]).stem.lstrip("-") or "script"
    home = Home.from_environment()
    hparams = plain(dict(hparams or {}), fallback=repr)
    masked = Masker().value
    save_code = functools.partial(_save_code, code)
    if home.url:
        with forks.held_off:
            from undeterred.store.remote import scripts as remote

        spec = remote.begin(home, masked(settings), masked(hparams), save_code, **identity)
    else:
        spec = _begin_here(home, masked(settings), masked(hparams), save_code(home), **identity)
    # The script itself still needs its secrets. A continued run keeps its first names.
    kept = spec.config if identity.get("resume") else settings
    return msgspec.structs.replace(spec, hparams=hparams, config=kept)


def with_storage(spec: AttemptSpec, argument: str, **folders: str | None) -> AttemptSpec:
    """Put an attempt's files in the folders that its script names, where that can be done."""
    chosen: dict[str, Any] = {field: path for field, path in folders.items() if path is not None}
    if spec.server is None:
        return msgspec.structs.replace(spec, **chosen)
    if set(chosen.values()) - {locations.IN_THE_STORE}:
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
    from undeterred.store.running import scripts

    with briefly_open(home) as store:
        spec = scripts.begin(store, config, hparams, snapshot=code, **identity)

    def renew_lease() -> None:
        """For readers under another host name, who cannot see this process."""
        if home.catalog.exists():
            with briefly_open(home) as store:
                store.attempts.renew_lease(spec.uuid)

    heartbeat.start(spec.uuid, renew_lease)
    return spec


def _save_code(code: Path | None, home: Home) -> str | None:
    try:
        return None if code is None else snapshot.save(home, snapshot.list_code(code))
    except InvalidExperimentException as error:
        logger.warning("Checkpoints will not hold the code. %s", error)
        return None
