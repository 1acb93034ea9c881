"""Find checkpoints that Determined wrote, and read what they say without running any of it."""

import dataclasses
import hashlib
import io
import json
import os
import pickle
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from undeterred.catalog.entities.edits import ListedKeys
from undeterred.config import masked, secrets_of
from undeterred.storage.backend import blocks_of
from undeterred.storage.files import METADATA_FILE, is_inside
from undeterred.storage.local import LocalFile
from undeterred.storage.masked_files import FileMask
from undeterred.system.masking import Masker, secrets_in
from undeterred.tracking.values import checked_step

_LOAD_DATA_FILE = "load_data.json"
_NO_CHECKPOINT = "it holds no checkpoint"
_WEIGHTS_FILE = "state_dict.pth"
_POSITION_FILES = ("trial_state.pkl", "workload_sequencer.pkl")
_TELLTALES = (METADATA_FILE, _LOAD_DATA_FILE, _WEIGHTS_FILE, *_POSITION_FILES)
# What successive versions of Determined called the same thing.
_STEP_KEYS = (
    *("steps_completed", "batches_trained", "latest_batch"),
    *("total_batches_processed", "total_batches", "batch_number"),
)
_VALIDATION_KEYS = (
    *("validation", "metrics", "validation_metrics", "validationMetrics"),
    *("avg_metrics", "avgMetrics"),
)


@dataclasses.dataclass(frozen=True)
class ForeignCheckpoint:
    """A checkpoint that Determined wrote, with credentials masked throughout.

    `rewritten` has the masked contents of the files that held any.
    """

    folder: Path
    names: list[str]
    rewritten: dict[str, bytes]
    metadata: dict[str, Any]
    config: dict[str, Any]
    hparams: dict[str, Any]
    experiment_id: int | None
    trial_id: int | None
    step: int
    time: float
    validation: dict[str, Any]

    @property
    def uuid(self) -> str:
        return self.folder.name

    @property
    def identity(self) -> tuple[str, str]:
        """Its experiment's and trial's external ids. Plain ids would clash between clusters."""
        trial = [self.trial_id, self.hparams] if self.trial_id or self.config else self.uuid
        return _external_id([self.experiment_id, self.config]), _external_id(trial)

    def require_sound(self) -> None:
        """Validate a checkpoint that was read on another machine."""
        msgspec.convert(self.config, ListedKeys)
        checked_step(self.step)
        if not (_is_uuid(self.uuid) and all(map(is_inside, self.names)) and 0 <= self.time < 2**37):
            raise ValueError(f"{self.uuid!r} is not a checkpoint as Determined writes them")


class _Origin(msgspec.Struct):
    experiment_config: dict[str, Any] | None = None
    hparams: dict[str, Any] | None = None
    experiment_id: int | None = None
    trial_id: int | None = None


def find(root: Path) -> tuple[list[ForeignCheckpoint], dict[Path, str]]:
    """The checkpoints in or under a folder, and the reason for each folder that is skipped."""
    found: list[ForeignCheckpoint] = []
    seen: set[Path] = set()

    def visit(folder: Path) -> dict[Path, str]:
        if folder.resolve() in seen:
            return {}
        seen.add(folder.resolve())
        try:
            entries = sorted(folder.iterdir())
            has_telltale = any(entry.name in _TELLTALES for entry in entries)
            if has_telltale and _is_uuid(folder.name):
                found.append(_read(folder))
                return {}
            subfolders = [entry for entry in entries if entry.is_dir()]
        except (OSError, ValueError, TypeError, msgspec.ValidationError) as error:
            return {folder: str(error).rstrip(".")}
        before = len(found)
        skipped = {path: why for inner in subfolders for path, why in visit(inner).items()}
        if len(found) == before and set(skipped.values()) <= {_NO_CHECKPOINT}:
            return {
                folder: "its name is not a checkpoint's UUID" if has_telltale else _NO_CHECKPOINT
            }
        return skipped

    return found, visit(root)


def _external_id(facts: Any) -> str:
    return "determined:" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _is_uuid(name: str) -> bool:
    try:
        return str(uuid.UUID(name)) == name
    except ValueError:
        return False


def _read(folder: Path) -> ForeignCheckpoint:
    names = _names(folder, "")
    written = [_read_json(folder / name) for name in (METADATA_FILE, _LOAD_DATA_FILE)]
    configs = [c for one in written if isinstance(c := one.get("experiment_config"), dict)]
    known = frozenset(secrets_in(written).union(*map(secrets_of, configs)))
    metadata, load_data = (_without_secrets(content, known) for content in written)
    _require_whole(folder, names, load_data)
    facts = {
        key: value
        for source in (_read_position(folder), load_data, metadata)
        for key, value in source.items()
        if value is not None
    }
    origin = msgspec.convert(facts, _Origin)
    msgspec.convert(origin.experiment_config or {}, ListedKeys)
    step = checked_step(next((facts[key] for key in _STEP_KEYS if key in facts), 0))
    rewritten = {}
    mask = FileMask(known)
    for name in [*names]:
        if (shown := mask.shown(name, file := LocalFile(folder / name))) is None:
            names.remove(name)
        elif shown is not file:
            rewritten[name] = b"".join(blocks_of(shown))
    if load_data != written[1]:
        rewritten[_LOAD_DATA_FILE] = json.dumps(load_data).encode()
    return ForeignCheckpoint(
        folder=folder,
        names=names,
        rewritten=rewritten,
        metadata={"steps_completed": step, **metadata},
        config=origin.experiment_config or {},
        hparams=origin.hparams or {},
        # Training outside a cluster wrote ids of 0.
        experiment_id=origin.experiment_id or None,
        trial_id=origin.trial_id or None,
        step=step,
        time=max((folder / name).stat().st_mtime for name in names),
        validation=_validation(facts),
    )


def _names(folder: Path, prefix: str) -> list[str]:
    """Unlike `os.walk`, this fails on what it cannot read, so that no copy lacks a part."""
    names = []
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if path.is_dir() and path.is_symlink():
            raise ValueError(f"{name} is a link to a folder")
        if path.is_dir():
            names += [f"{name}/", *_names(path, f"{name}/")]
        elif path.is_file() and os.access(path, os.R_OK):
            names.append(name)
        else:
            raise ValueError(f"{name} is not a readable file")
    return names


def _require_whole(folder: Path, names: list[str], load_data: Mapping[str, Any]) -> None:
    if names == [METADATA_FILE]:
        raise ValueError(f"it holds nothing but {METADATA_FILE}")
    if _WEIGHTS_FILE in names:
        with (folder / _WEIGHTS_FILE).open("rb") as file:
            start = file.read(2)
            if not start or (start == b"PK" and not zipfile.is_zipfile(file)):
                raise ValueError(f"{_WEIGHTS_FILE} is cut short")
    elif load_data.get("trial_type") == "PyTorchTrial":
        raise ValueError(f"it has no {_WEIGHTS_FILE}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return content


def _without_secrets(content: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    if isinstance(config := content.get("experiment_config"), dict):
        content = {**content, "experiment_config": masked(config)}
    return dict(Masker({}, known).value(content))


def _validation(facts: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics lie under one or more wrappers, which differ between versions."""
    metrics: Mapping[str, Any] = facts
    while key := next((k for k in _VALIDATION_KEYS if isinstance(metrics.get(k), dict)), None):
        if metrics is facts and not key.startswith("validation"):
            break  # A user's own `metrics` need not be a validation's.
        metrics = metrics[key]
    return {} if metrics is facts else dict(metrics)


class _Inert:
    """Stands in for every class and function that a pickle names."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return _Inert


def _read_position(folder: Path) -> dict[str, int]:
    for path in (folder / name for name in _POSITION_FILES):
        if path.exists():
            try:
                saved = _InertUnpickler(io.BytesIO(path.read_bytes())).load()
                return {key: value for key, value in saved.items() if type(value) is int}
            except Exception:  # Damaged pickles raise errors of almost any type.
                raise ValueError(f"{path.name} is damaged") from None
    return {}
