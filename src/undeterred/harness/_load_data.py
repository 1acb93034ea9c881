"""What a checkpoint holds so that its trial can be built again, under Determined's names."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undeterred.harness._context import TrialContext
from undeterred.tracking.values import plain

LOAD_DATA_FILE = "load_data.json"
CODE_FOLDER = "code"


def write(folder: Path, context: TrialContext, trial_class: type, **more: Any) -> None:
    """Describe the trial, and put its code beside that."""
    module = trial_class.__module__
    if module in ("__main__", "__mp_main__"):
        main = sys.modules[module]
        module = main.__spec__.name if main.__spec__ else Path(vars(main).get("__file__", "")).stem
    load_data = {
        **more,
        "experiment_config": context._exp_conf,
        "hparams": context._hparams,
        "trial_cls_spec": f"{module}:{trial_class.__qualname__}",
        "checkpoint_uuid": folder.name,
        "trial_id": context.get_trial_id(),
        "experiment_id": context.get_experiment_id(),
        "trial_seed": context.get_trial_seed(),
    }
    (folder / LOAD_DATA_FILE).write_text(json.dumps(plain(load_data, fallback=repr), indent=2))
    context._core._link.extract_code(folder / CODE_FOLDER)


def read(folder: Path) -> dict[str, Any] | None:
    path = folder / LOAD_DATA_FILE
    return dict(json.loads(path.read_bytes())) if path.exists() else None


def identify(context: TrialContext, load_data: Mapping[str, Any]) -> None:
    """Give the context of a trial that is not running the ids and the seed that it ran with."""
    context.run.id = load_data.get("trial_id", 0)
    context._experiment_id = load_data.get("experiment_id", 0)
    context._trial_seed = load_data.get("trial_seed", 0)


def uuid_of(folder: Path) -> str:
    """A checkpoint may have been downloaded into a folder of any name."""
    return str((read(folder) or {}).get("checkpoint_uuid", folder.name))
