"""Decide which environment an experiment's trials run in."""

import hashlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from undeterred.catalog.rows import ExperimentRow
from undeterred.config import ExperimentConfig
from undeterred.launch.layer import STARTUP_HOOK, Interpreter, Layer
from undeterred.storage import snapshot
from undeterred.system.home import Home
from undeterred.tracking.capture.facts import installed

_READ_ON = (".sh", ".txt", ".in")  # Files that may name others, or install something.
_REQUIREMENTS = re.compile(r"(requirements|constraints)[^.]*\.(txt|in)$")
# An editable install, or any other from a folder, in a pip command or a requirements file.
_INSTALLS_LOCAL_CODE = re.compile(
    rb"""
    (pip[\d.]*\s.*install(.|\\\n)*?\s | ^\s*)["']?
    ( -q*e\s | --editable | \.\.?([/\["';&|)\s]|$) | \$[{(]?(PWD|pwd) )
    | pip[\d.]*\s.*install.*\s[\w.-]+/[\w./-]*(?<!\.txt)(\s|$)
    | setup\.py
    """,
    re.MULTILINE | re.VERBOSE,
)


def layer_for(
    home: Home,
    experiment: ExperimentRow,
    config: ExperimentConfig,
    has_hook: bool,
    originals: Mapping[str, bytes],
) -> Layer | None:
    """Return an experiment's layer, or None if its trials run in Undeterred's own environment.

    Experiments share a layer when all that could decide its contents is the same. `originals`
    are the code's private files.
    """
    if not has_hook and config.environment.python is None:
        return None
    assert experiment.snapshot is not None
    base = Interpreter.find(config.environment.python or sys.executable, Path(experiment.origin))
    inputs = {}
    if has_hook:
        inputs = _hook_inputs({**dict(snapshot.read(home, experiment.snapshot, bool)), **originals})
    variables = config.environment.environment_variables
    # A cached layer is found by the hash of this repr, so any change to it rebuilds them all.
    identity = (
        home,
        __file__,
        base,
        installed(base.site_folders),
        variables,
        sorted(inputs.items()),
    )
    lists = (text for name, text in inputs.items() if name.endswith(_READ_ON))
    is_private = any(map(_INSTALLS_LOCAL_CODE.search, lists))
    # A node may run experiments from several stores, whose ids are alike.
    digest = hashlib.sha256(repr((identity, is_private and experiment.uuid)).encode())
    parent = home.experiment(experiment.id) if is_private else home.root
    return Layer(parent / "environments" / digest.hexdigest()[:16], base)


def _hook_inputs(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The hook, the requirement files, and the files that those name in turn."""
    inputs = {n: text for n, text in files.items() if n == STARTUP_HOOK or _REQUIREMENTS.search(n)}
    unread = list(inputs.values())
    while unread:
        words = {word.rpartition(b"/")[2] for word in re.findall(rb"[\w./+-]+", unread.pop())}
        for name, text in files.items():
            if name not in inputs and Path(name).name.encode() in words:
                inputs[name] = text
                unread += [text] if name.endswith(_READ_ON) else []
    return inputs
