"""The Core API: what any training script uses to report, checkpoint and be preempted."""

from undeterred.core._checkpoint import CheckpointContext, DownloadMode
from undeterred.core._context import Context, ExperimentalCoreContext, init
from undeterred.core._info import ClusterInfo, TrialInfo, get_cluster_info
from undeterred.core._preempt import PreemptContext, PreemptMode
from undeterred.core._profiler import ProfilerContext
from undeterred.core._searcher import SearcherContext, SearcherMode, SearcherOperation, Unit
from undeterred.core._train import EarlyExitReason, TrainContext
from undeterred.runtime.distributed import DistributedContext, DummyDistributedContext
from undeterred.runtime.tensorboard import TensorboardMode

__all__ = [
    "CheckpointContext",
    "ClusterInfo",
    "Context",
    "DistributedContext",
    "DownloadMode",
    "DummyDistributedContext",
    "EarlyExitReason",
    "ExperimentalCoreContext",
    "PreemptContext",
    "PreemptMode",
    "ProfilerContext",
    "SearcherContext",
    "SearcherMode",
    "SearcherOperation",
    "TensorboardMode",
    "TrainContext",
    "TrialInfo",
    "Unit",
    "get_cluster_info",
    "init",
]
