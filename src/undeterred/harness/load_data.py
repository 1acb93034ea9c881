"""What a checkpoint holds so that its trial can be built again, under Determined's names."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from undeterred.harness import fingerprint, pinning, word_order
from undeterred.harness.context import ContextState, TrialContext, state_of
from undeterred.storage import private_files, script_code
from undeterred.storage.code_copies import CODE_FOLDER
from undeterred.system import secrets
from undeterred.system.home import Home
from undeterred.system.masking import Masker
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.harness")

LOAD_DATA_FILE = "load_data.json"
FINGERPRINT_KEY = "fingerprint"


def write(folder: Path, context: TrialContext, trial_class: type, **more: Any) -> None:
    """Describe the trial, and put its code beside that."""
    state = state_of(context)
    module, spec = trial_class.__module__, state.attempt.spec
    if module in ("__main__", "__mp_main__"):
        main = sys.modules[module]
        module = main.__spec__.name if main.__spec__ else Path(vars(main).get("__file__", "")).stem
    load_data = {
        **more,
        **_masked_settings(state),
        "trial_cls_spec": f"{module}:{trial_class.__qualname__}",
        "checkpoint_uuid": folder.name,
        "trial_id": context.get_trial_id(),
        "experiment_id": context.get_experiment_id(),
        "experiment_uuid": spec.experiment_uuid,
        "script_folder": None if spec.managed else str(script_code.origin()),
        "trial_seed": context.get_trial_seed(),
    }
    stored = {**plain(load_data, fallback=repr), FINGERPRINT_KEY: state.fingerprint}
    (folder / LOAD_DATA_FILE).write_text(json.dumps(stored, indent=2))
    state.attempt.link.extract_code(folder / CODE_FOLDER)


def _masked_settings(state: ContextState) -> dict[str, Any]:
    """The trial's settings as the catalog has them, so that `identify` can put secrets back."""
    own = secrets.of_this_process()
    config = own.hidden(plain(state.config, fallback=repr))
    if config and config.get("callbacks"):
        from undeterred.config import masked  # It brings pydantic, as building them has already.

        config = masked(config)
    hparams = own.hidden(plain(state.hparams, fallback=repr), "hyperparameters")
    return dict(Masker().value({"experiment_config": config, "hparams": hparams}))


def read(folder: Path) -> dict[str, Any] | None:
    path = folder / LOAD_DATA_FILE
    return dict(json.loads(path.read_bytes())) if path.exists() else None


def identify(context: TrialContext, load_data: Mapping[str, Any]) -> None:
    """Give the context of a trial that is not running the ids, seed and secrets that it had."""
    state, own = state_of(context), _stored_secrets(load_data)
    given = {"hyperparameters": state.hparams, "data": (state.config or {}).get("data")}
    own = own.with_environment(given)
    for (key, shown), name in own.missing(given).items():
        remedy = f" If it needs the value, set the variable {name}." if name else ""
        logger.warning(
            "A checkpoint holds no secrets, so the trial's %s is %s.%s", key, shown, remedy
        )
    state.hparams = own.revealed(state.hparams, "hyperparameters")
    state.config = own.revealed(state.config)
    context.run.id = load_data.get("trial_id", 0)
    state.experiment_id = load_data.get("experiment_id", 0)
    state.trial_seed = load_data.get("trial_seed", 0)


def true_code(folder: Path, load_data: Mapping[str, Any]) -> Path:
    """Return the folder from which to import a checkpoint's code, with its secrets put back."""
    originals, origin = _stored_secrets(load_data).files, load_data.get("script_folder")
    return private_files.runnable(folder / CODE_FOLDER, originals, origin)


def _stored_secrets(load_data: Mapping[str, Any]) -> secrets.Secrets:
    return secrets.load(Home.from_environment(), load_data.get("experiment_uuid", ""))


def rebuild(
    load_data: Mapping[str, Any], load_class: Callable[[], Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Import and build a trial again, with the split and the order of words that it had."""
    saved = load_data.get(FINGERPRINT_KEY, {})
    with contextlib.ExitStack() as stack:
        seed_as_trial = None
        if (split_seed := saved.get("split_seed")) is not None:
            rebuilding = pinning.rebuilding(split_seed, load_data["trial_seed"])
            seed_as_trial = stack.enter_context(rebuilding)
        trial_class = load_class()
        if seed_as_trial:
            seed_as_trial()
        trial = trial_class(*args, **kwargs)
    if saved:
        word_order.put_back(word_order.roots_of(trial), saved["word_order"])
        _warn_of_other_statistics(trial, saved["statistics"])
    return trial


def _warn_of_other_statistics(trial: Any, then: Mapping[str, str]) -> None:
    now = fingerprint.statistics({"trial": trial}, ())
    if paths := [path for path, digest in now.items() if then.get(path, digest) != digest]:
        logger.warning(
            "%s came out differently than when the trial was trained, as statistics of an "
            "unseeded split do.",
            ", ".join(paths),
        )


def uuid_of(folder: Path) -> str:
    """Return a checkpoint's UUID. It may have been downloaded into a folder of any name."""
    return str((read(folder) or {}).get("checkpoint_uuid", folder.name))
