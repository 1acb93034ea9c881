"""Turn a config and a code folder into an experiment, and set a supervisor going on it."""

import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from undeterred.config import LoadedConfig, masked
from undeterred.launch import environment
from undeterred.orchestration import preflight
from undeterred.orchestration.machine import Machine
from undeterred.store import locations, snapshot
from undeterred.store.disk import writing_to
from undeterred.store.liveness import Process
from undeterred.store.store import Store

_NAMES_SHOWN = 5


def submit(
    store: Store,
    loaded: LoadedConfig,
    code: Path,
    *,
    slots: int | None = None,
    warn: Callable[[str], None],
) -> int:
    """Add a paused experiment and return its id. Nothing is added if it could not run."""
    findings = preflight.inspect(loaded, code, slots, Machine.detect())
    for warning in findings.warnings:
        warn(warning)
    findings.raise_refusals()

    config = masked(loaded.config.resolved())
    config["name"] = config["name"] or code.resolve().name
    if config["reproducibility"]["experiment_seed"] is None:
        config["reproducibility"]["experiment_seed"] = secrets.randbits(31)
    location = locations.for_checkpoints(config["checkpoint_storage"])
    _require_writable(store.home.locate(location))

    listing = snapshot.list_code(code)
    for reason in sorted(set(listing.left_out.values())):
        names = [name for name, why in listing.left_out.items() if why == reason]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        warn(f"Left out of the code, as {reason}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    return store.catalog.create_experiment(
        config,
        written_config=masked(loaded.written),
        snapshot=snapshot.save(store.home, listing),
        storage=location,
        slots=slots,
    )


def detach(store: Store, experiment_id: int) -> None:
    """Start a supervisor that outlives this process. On return the experiment shows as running."""
    store.refresh()
    folder = store.home.experiment(experiment_id)
    store.catalog.experiment(experiment_id)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        log = (folder / "supervisor.log").open("ab")
    with log:
        process = subprocess.Popen(
            [sys.executable, "-m", "undeterred.orchestration", str(experiment_id)],
            cwd=folder,
            env={**environment.inherited(), "UNDETERRED_HOME": str(store.home.root)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    try:
        store.catalog.claim(experiment_id, Process.of(process.pid))
    except BaseException:
        process.kill()
        raise


def _require_writable(folder: Path) -> None:
    """So that a wrong path shows now, and not at the first checkpoint."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
