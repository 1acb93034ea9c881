"""The handle through which a script records values for its trial."""

import time
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

from undeterred.journal import records
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link
from undeterred.system.packing import is_long
from undeterred.tracking.recorder import Recorder
from undeterred.tracking.values import plain


class Run:
    """Records values for one trial. Get one from `undeterred.init`, or as `context.run`.

    A value survives `kill -9` once its call has returned. Threads may share a run, and a forked
    or unpickled copy writes to the same trial. Only rank 0 writes, so every rank may make the
    same calls.
    """

    def __init__(self, trial_id: int, link: Link | None, spec: AttemptSpec | None = None) -> None:
        self._recorder = Recorder(trial_id, link, spec)

    @property
    def id(self) -> int:
        """The trial's id. It is 0 where there is no trial, or its server has yet to answer."""
        return self._recorder.id

    @id.setter
    def id(self, trial_id: int) -> None:
        self._recorder.known_id = trial_id

    @property
    def name(self) -> str | None:
        """The name of the trial's experiment."""
        return self._recorder.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._recorder.name = name

    @property
    def project(self) -> str | None:
        """The name of the experiment's project."""
        return self._recorder.project

    @project.setter
    def project(self, project: str | None) -> None:
        self._recorder.project = project

    @property
    def closed(self) -> bool:
        """Whether the run has ended."""
        return self._recorder.closed

    @property
    def hparams(self) -> dict[str, Any]:
        """The hyperparameters: those that the script has given, and over them a managed trial's.

        A script that continues a run by its id or name also finds that run's here, under its own.
        """
        return self._recorder.hparams

    @property
    def last_step(self) -> int | None:
        """The highest step of any series, from this process or another. It asks the store."""
        return self._recorder.last_step

    def log(
        self, values: Mapping[str, Any], step: int | None = None, group: str = records.TRAINING
    ) -> None:
        """Add a point to each named series.

        A value on a GPU is not waited for, and is written within a second of being computed. The
        value that `searcher.metric` names is waited for, and the searcher sees it.

        Args:
            values: Numbers or one-element tensors, by name. A missing value, such as None, adds no
                point. Names of the form `title/series` share a chart if their titles are the same.
            step: By default the number of batches completed in a class-based trial, and otherwise
                one more than the group's last.
            group: The group of the series, such as `validation`.
        """
        self._recorder.log(values, step, group)

    def should_stop(self) -> bool:
        """Whether a managed trial should end now, as it is paused or its searcher has stopped it.

        Cheap enough to ask after every batch. After the searcher's metric has been logged, it
        waits for the verdict. Every rank must ask at the same point, and gets the same answer.
        """
        return self._recorder.should_stop()

    def log_hparams(self, hparams: Any, section: str | None = None) -> None:
        """Add to the hyperparameters.

        Those of a managed trial are its searcher's to choose, so there they go to the metadata.
        Those of a script that continues a run are kept with its attempt.

        Args:
            hparams: A dict, `Namespace`, dataclass or other settings object.
            section: A name to nest them under.
        """
        self._recorder.log_hparams(hparams, section)

    def add_tags(self, tags: str | Iterable[str]) -> None:
        """Add `tags`, one or several, to the labels of the trial's experiment."""
        self._recorder.add_tags(tags)

    def log_split(self, name: str, ids: Iterable[int | str]) -> None:
        """Record which samples a part of the data holds, in place of any earlier record.

        Args:
            name: The part, such as `train`.
            ids: The samples' ids, as whole numbers or strings.
        """
        listed = plain(ids if hasattr(ids, "tolist") else list(ids))
        if isinstance(ids, str) or any(type(i) not in (int, str) or is_long(i) for i in listed):
            raise TypeError(f"The ids of split {name!r} must be whole numbers or strings.")
        self._recorder.store(records.Splits({str(name): records.Split(listed)}, automatic=False))

    def log_text(self, text: str) -> None:
        """Add the lines of `text` to the trial's log."""
        lines = plain(str(text)).splitlines()
        self._recorder.append(records.LogLines(time.time(), 0, "stdout", lines))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Set the keys of `metadata` in the trial's metadata, and keep the others."""
        self._recorder.set_metadata(metadata)

    def log_image(
        self,
        title: str,
        series: str,
        image: Any,
        step: int | None = None,
        layout: str | None = None,
    ) -> None:
        """Store an image under `title` and `series`.

        Args:
            image: A path, a PIL image, an array or a tensor.
            step: By default that of the latest `log`, or one more than this series' last if that is
                higher.
            layout: `"CHW"` or `"HWC"`, where the shape leaves it open.
        """
        self._recorder.log_media(lambda: _media().image(image, layout=layout), title, series, step)

    def log_histogram(
        self, title: str, series: str, values: Any, step: int | None = None, bins: int = 64
    ) -> None:
        """Store a histogram under `title` and `series`.

        Args:
            values: Numbers of any shape. NaN and infinities are counted apart.
            step: As for `log_image`.
            bins: The number of equal bins.
        """
        self._recorder.log_media(lambda: _media().histogram(values, bins), title, series, step)

    def log_table(self, title: str, series: str, table: Any, step: int | None = None) -> None:
        """Store a table under `title` and `series`.

        Args:
            table: A frame of any library, an array, a list of records, a dict of columns, or rows.
            step: As for `log_image`.
        """
        self._recorder.log_media(lambda: _media().table(table), title, series, step)

    def log_confusion_matrix(
        self,
        title: str,
        series: str,
        matrix: Any,
        step: int | None = None,
        labels: Iterable[Any] | None = None,
    ) -> None:
        """Store a confusion matrix under `title` and `series`.

        Args:
            matrix: Rows are the true classes and columns the predicted ones, as in scikit-learn.
            step: As for `log_image`.
            labels: The classes' names.
        """
        self._recorder.log_media(
            lambda: _media().confusion_matrix(matrix, labels), title, series, step
        )

    def log_figure(self, title: str, series: str, figure: Any, step: int | None = None) -> None:
        """Store a figure under `title` and `series`.

        Args:
            figure: A plotly figure, which stays interactive, or a matplotlib one, as an image.
            step: As for `log_image`.
        """
        self._recorder.log_media(lambda: _media().figure(figure), title, series, step)

    def log_artifact(
        self,
        name: str,
        artifact: Any,
        metadata: Mapping[str, Any] | None = None,
        delete_after_upload: bool = False,
    ) -> None:
        """Store an artifact, in place of any earlier one of its name.

        Args:
            name: The name to find it by.
            artifact: A file, folder, glob, dict, DataFrame, array or image.
            metadata: Values to keep with it.
            delete_after_upload: Whether to delete the files once they are stored.
        """
        self._recorder.log_artifact(name, artifact, metadata, delete_after_upload)

    def flush(self) -> None:
        """Wait for the values that are still on a GPU. All others are written already."""
        self._recorder.flush()

    def close(self, error: BaseException | None = None) -> None:
        """End a run that `init` began in this process. What is logged afterwards is still kept.

        Args:
            error: The exception that ended the run, if it did not complete.
        """
        self._recorder.close(error)

    def __enter__(self) -> "Run":
        self._recorder.enter_block()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close(error)

    def __repr__(self) -> str:
        return f"Run(id={self.id}, name={self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy, *self._recorder.copy_state()

    def __setstate__(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            # Checkpoints exist whose runs have these names with an underscore.
            setattr(self._recorder, name.removeprefix("_"), value)

    def __recorder__(self) -> Recorder:
        return self._recorder


def recorder_of(run: Run) -> Recorder:
    """The state behind a run. The special method keeps it out of the names that users see."""
    return run.__recorder__()


def _media() -> Any:
    from undeterred.tracking import media  # It brings NumPy and Pillow.

    return media


def _copy(trial_id: int, spec: AttemptSpec | None, next_steps: Mapping[str, int]) -> Run:
    """Unpickle a run. A checkpoint may hold one, so this name and signature are stored."""
    run = Run(trial_id, None)
    recorder_of(run).become_copy(spec, next_steps)
    return run
