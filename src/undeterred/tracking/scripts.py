"""Open and close the attempt of a plain script, which has no supervisor to do it."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from undeterred._masking import Masker
from undeterred.errors import InvalidExperimentException
from undeterred.store import snapshot
from undeterred.store.home import Home
from undeterred.store.link import AttemptSpec, briefly_open
from undeterred.store.records import Outcome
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
    from undeterred.store import scripts

    settings = plain(dict(config or {}), fallback=repr)
    settings["name"] = settings.get("name") or Path(sys.argv[0]).stem.lstrip("-") or "script"
    home, saved = Home.from_environment(), None
    if code is not None:
        try:
            saved = snapshot.save(home, snapshot.list_code(code))
        except InvalidExperimentException as error:
            logger.warning("Checkpoints will not hold the code. %s", error)
    hparams = plain(dict(hparams or {}), fallback=repr)
    masked = Masker().value
    with briefly_open(home) as store:
        spec = scripts.begin(store, masked(settings), masked(hparams), snapshot=saved, **identity)
    # The script itself still needs its secrets. A continued run keeps its first names.
    kept = spec.config if identity.get("resume") else settings
    return msgspec.structs.replace(spec, hparams=hparams, config=kept)


def finish(spec: AttemptSpec, outcome: Outcome, error: BaseException | None = None) -> None:
    if isinstance(error, exiting.UnknownExit):
        exiting.finish_by_exit_status(spec)
        return
    with briefly_open(Home(Path(spec.home))) as store:
        store.attempts.end_script(spec.uuid, outcome)
