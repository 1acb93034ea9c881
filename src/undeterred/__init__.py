"""Train, tune and track deep-learning models on your own hardware."""

import sys
from typing import TYPE_CHECKING

from undeterred._version import __version__ as __version__
from undeterred.system.exports import lazily

if sys.platform == "win32":
    # A script that can do without tracking may catch it. Otherwise it shows with no traceback.
    _no = ImportError("Undeterred needs Linux or macOS. On Windows, use WSL: https://aka.ms/wsl")
    _hook = sys.excepthook
    sys.excepthook = lambda *info: print(_no, file=sys.stderr) if info[1] is _no else _hook(*info)
    raise _no

LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"

if TYPE_CHECKING:
    from undeterred.clearml import Task as Task
    from undeterred.config._accessors import ExperimentConfig as ExperimentConfig
    from undeterred.core import ClusterInfo as ClusterInfo
    from undeterred.core import TrialInfo as TrialInfo
    from undeterred.core import get_cluster_info as get_cluster_info
    from undeterred.errors import InvalidHP as InvalidHP
    from undeterred.harness import Callback as Callback
    from undeterred.harness import CallbackTrialController as CallbackTrialController
    from undeterred.harness import EnvContext as EnvContext
    from undeterred.harness import Range as Range
    from undeterred.harness import Schedule as Schedule
    from undeterred.harness import Trial as Trial
    from undeterred.harness import TrialContext as TrialContext
    from undeterred.harness import TrialController as TrialController
    from undeterred.harness import setup_artifact_dir as setup_artifact_dir
    from undeterred.system.importing import import_from_path as import_from_path
    from undeterred.tracking import Run as Run
    from undeterred.tracking import init as init
else:
    _MODULES = "callbacks check clearml client core errors experimental launch util workload"
    _FRAMEWORKS = "estimator keras lightning pytorch transformers"
    _HARNESS = (
        "Callback CallbackTrialController EnvContext Range Schedule Trial TrialContext "
        "TrialController setup_artifact_dir"
    )
    _HOMES = {
        **{name: f"undeterred.{name}" for name in f"{_MODULES} {_FRAMEWORKS}".split()},
        **dict.fromkeys(_HARNESS.split(), "undeterred.harness:"),
        **dict.fromkeys(("ClusterInfo", "TrialInfo", "get_cluster_info"), "undeterred.core:"),
        **dict.fromkeys(("Run", "init"), "undeterred.tracking:"),
        "Task": "undeterred.clearml:",
        "ExperimentConfig": "undeterred.config._accessors:",
        "InvalidHP": "undeterred.errors:",
        "import_from_path": "undeterred.system.importing:",
    }
    __getattr__ = lazily(__name__, _HOMES)

    def __dir__() -> list[str]:
        return [*_HOMES, "LOG_FORMAT", "__version__"]
