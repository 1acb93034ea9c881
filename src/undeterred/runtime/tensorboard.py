"""A trial's TensorBoard folder, and the copy of its reports that is written there."""

import enum
import importlib.util
import logging
import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from undeterred.journal import records
from undeterred.link.base import Link
from undeterred.system.disk import writing_to
from undeterred.system.event_framing import framed

logger = logging.getLogger("undeterred.core")

EVENTS_MODULE = "tensorboard.compat.proto.event_pb2"


class TensorboardMode(enum.Enum):
    """Which of a trial's TensorBoard files are kept.

    Attributes:
        AUTO: All files are kept, and reports are copied to TensorBoard if it is installed.
        MANUAL: Nothing is copied, and only uploaded files are kept.
    """

    AUTO = "AUTO"
    MANUAL = "MANUAL"


class Tensorboard:
    """One rank's TensorBoard folder."""

    def __init__(self, link: Link, rank: int, mode: TensorboardMode) -> None:
        self.mode = mode
        self.copies_reports = mode is TensorboardMode.AUTO
        self._kept = link.trial_folder() / "tensorboard"
        scratch = link.spec.folder / f"tensorboard-{rank}"
        self._folder = self._kept if mode is TensorboardMode.AUTO else scratch
        self._events: IO[bytes] | None = None

    def path(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder

    def write(self, group: str, step: int, metrics: Mapping[str, Any]) -> None:
        if not self.copies_reports:
            return
        try:
            # TensorBoard's own writers start a thread, and import TensorFlow where there is one.
            protos = importlib.import_module(EVENTS_MODULE)
        except Exception as error:  # Such as a clash with protobuf, which must not stop training.
            self.copies_reports = False
            if importlib.util.find_spec("tensorboard") is not None:
                logger.warning("Reports are not copied to TensorBoard, which is broken: %s", error)
            return
        event = protos.Event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            if isinstance(value, int | float):
                event.summary.value.add(tag=_tag(group, name), simple_value=value)
        with writing_to(self._folder):
            if self._events is None:
                name = f"events.out.tfevents.{int(time.time())}.reports.{os.getpid()}"
                self._events = (self.path() / name).open("wb", buffering=0)
            self._events.write(framed(event.SerializeToString()))

    def upload(
        self, selector: Callable[[Path], bool], mangler: Callable[[Path, int], Path], rank: int
    ) -> None:
        for path in self.path().rglob("*"):
            if path.is_file() and selector(path):
                target = self._kept / mangler(path.relative_to(self._folder), rank)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
            self._events = None


def _tag(group: str, name: str) -> str:
    if group == records.VALIDATION and not name.startswith("val"):
        return f"Determined/val_{name}"
    if group in (records.TRAINING, records.VALIDATION):
        return f"Determined/{name}"
    return f"Determined/{group}/{name}"
