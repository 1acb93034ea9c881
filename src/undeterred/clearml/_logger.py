"""ClearML's `Logger`: scalars, text, media and plots."""

import csv as csv_format
import functools
import io
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from undeterred.clearml import _figures
from undeterred.clearml._figures import Labels, Layout, SeriesInfo, axes, heading
from undeterred.errors import UndeterredError
from undeterred.journal.records import VALIDATION
from undeterred.tracking import media
from undeterred.tracking.run import Run, recorder_of
from undeterred.tracking.tasks.messages import NoEffect, warn_unused
from undeterred.tracking.tasks.parameters import series_name
from undeterred.tracking.tasks.state import TaskState
from undeterred.tracking.values import one_number

# The group of the values that `report_single_value` records.
SUMMARY = "summary"
_ALL_KEPT = "every step is kept"
_File = str | os.PathLike[str]


class Logger:
    """Reports scalars, text, media and plots to a `task`. Get one from `Task.get_logger`."""

    SeriesInfo = SeriesInfo

    def __init__(self, task: TaskState) -> None:
        self._task = task

    def __setstate__(self, saved: dict[str, Any]) -> None:
        # Checkpoints exist whose loggers hold a `Task`, and not its state.
        self._task = getattr(saved["_task"], "_state", saved["_task"])

    @classmethod
    def current_logger(cls) -> "Logger | None":
        """The logger of the task that is open in this process, if there is one."""
        task = TaskState.current()
        return Logger(task) if task else None

    @property
    def _run(self) -> Run:
        return self._task.run

    def flush(self, wait: bool = False) -> bool:
        """Wait until all is written, whatever `wait` says."""
        self._run.flush()
        return True

    def report_scalar(self, title: str, series: str, value: Any, iteration: int | None) -> None:
        """Add `value` to a curve under `title` and `series`, at `iteration`.

        The series is named `title/series`, or `title` if both are the same. A searcher's metric may
        name it without a group, as ClearML has none.
        """
        recorder, name = recorder_of(self._run), series_name(title, series)
        self._run.log({name: value}, iteration)
        name = str(series) if title == VALIDATION else name
        metric = recorder.search_metric
        is_searched = metric and metric.name in (name, f"{title}/{series}")
        if metric and is_searched and (number := one_number(name, value)) is not None:
            recorder.show_searcher(VALIDATION, recorder.latest_step, {metric.name: number})

    def report_single_value(self, name: str, value: Any) -> None:
        """Record `value` under `name`, in the group `summary`."""
        self._run.log({name: value}, 0, SUMMARY)

    def report_text(
        self, msg: Any, level: int = logging.INFO, print_console: bool = True, *args: Any
    ) -> None:
        """Add `msg % args` to the log: `msg` is the format, and `args` its values.

        A `level` other than INFO is named before it. `print_console` also prints it.
        """
        text = str(msg) % args if args else str(msg)
        if level != logging.INFO:
            text = f"{logging.getLevelName(level)}: {text}"
        if print_console:
            print(text)
        if not (print_console and self._task.records_console):
            self._run.log_text(text)

    def report_image(
        self,
        title: str,
        series: str,
        iteration: int | None = None,
        local_path: _File | None = None,
        image: Any = None,
        matrix: Any = None,
        max_image_history: int | None = None,
        delete_after_upload: bool = False,
        url: str | None = None,
    ) -> None:
        """Store an image as PNG under `title` and `series`, at `iteration`.

        Give one of `local_path`, `image`, `matrix` and `url`. `delete_after_upload` deletes the
        local file. `max_image_history` has no effect, as every image is kept.
        """
        source = _only_one(local_path=local_path, image=image, matrix=matrix, url=url)
        warn_unused(_ALL_KEPT, {"max_image_history": max_image_history})
        if url is not None:
            self.report_media(title, series, iteration, url=url)
            return
        self._run.log_image(title, series, source, iteration)
        recorder = recorder_of(self._run)
        is_stored = recorder.link is not None and not recorder.has_warned
        if local_path is not None and delete_after_upload and is_stored:
            Path(local_path).unlink(missing_ok=True)

    def report_media(
        self,
        title: str,
        series: str,
        iteration: int | None = None,
        local_path: _File | None = None,
        stream: io.BytesIO | io.StringIO | None = None,
        file_extension: str | None = None,
        max_history: int | None = None,
        delete_after_upload: bool = False,
        url: str | None = None,
    ) -> None:
        """Store a file as an artifact that is named after `title`, `series` and `iteration`.

        Give one of `local_path`, `url` and `stream`, which `file_extension` is for.
        `delete_after_upload` deletes the local file. `max_history` has no effect.
        """
        source = _only_one(local_path=local_path, stream=stream, url=url)
        warn_unused(_ALL_KEPT, {"max_history": max_history})
        name = f"{series_name(title, series)}/{iteration or 0}"
        if stream is None:
            warn_unused("it names only a stream's file", {"file_extension": file_extension})
            self._run.log_artifact(name, source, delete_after_upload=delete_after_upload)
            return
        content = stream.getvalue()
        suffix = f".{(file_extension or 'bin').lstrip('.')}"
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "media").with_suffix(suffix)
            file.write_bytes(content.encode() if isinstance(content, str) else content)
            self._run.log_artifact(name, file)

    def report_table(
        self,
        title: str,
        series: str,
        iteration: int | None = None,
        table_plot: Any = None,
        csv: _File | None = None,
        url: str | None = None,
        extra_layout: Layout = None,
        extra_data: Layout = None,
    ) -> None:
        """Store a table under `title` and `series`, at `iteration`.

        Give `table_plot`, which is whatever `Run.log_table` takes, or a `csv` file whose first row
        names the columns. A `url` is refused. `extra_layout` and `extra_data` have no effect.
        """
        table = _only_one(table_plot=table_plot, csv=csv, url=url)
        if url is not None:
            raise UndeterredError("report_table does not fetch a url. Give csv or table_plot.")
        styles = {"extra_layout": extra_layout, "extra_data": extra_data}
        warn_unused("a table is stored as data, with no styling", styles)
        if csv is not None:
            with Path(csv).open(newline="", encoding="utf-8-sig") as file:
                table = [row for row in csv_format.reader(file) if row]
        self._run.log_table(title, series, table, iteration)

    def report_histogram(
        self,
        title: str,
        series: str,
        values: Any,
        iteration: int | None = None,
        labels: Labels = None,
        xlabels: Labels = None,
        xaxis: str | None = None,
        yaxis: str | None = None,
        mode: str | None = None,
        data_args: Layout = None,
        extra_layout: Layout = None,
    ) -> None:
        """Store bars under `title` and `series`, at `iteration`.

        `xaxis` and `yaxis` are the axes' titles, and `extra_layout` is added to Plotly's layout.
        One row of bars without styling is stored as a histogram, and all else as a figure.

        Args:
            values: The heights of the bars, in one row or several.
            labels: A name for each row.
            xlabels: A name for each bar.
            mode: Plotly's `barmode`.
            data_args: Added to each of Plotly's traces.
        """
        bars = _figures.bars(series, values, labels, xlabels)
        if len(bars) == 1 and _none_given(labels, xaxis, yaxis, mode, data_args, extra_layout):
            encode = functools.partial(media.histogram_of_counts, bars[0]["y"], labels=xlabels)
            recorder_of(self._run).log_media(encode, title, series, iteration)
            return
        layout = {"barmode": mode, **heading(title, series), **axes(xaxis=xaxis, yaxis=yaxis)}
        traces = [{**bar, **(data_args or {})} for bar in bars]
        self.report_plotly(title, series, _figures.figure(traces, layout, extra_layout), iteration)

    report_vector = report_histogram

    def report_line_plot(
        self,
        title: str,
        series: Sequence[_figures.SeriesInfo | Mapping[str, Any]],
        xaxis: str | None,
        yaxis: str | None,
        mode: str = "lines",
        iteration: int | None = None,
        reverse_xaxis: bool = False,
        comment: str | None = None,
        extra_layout: Layout = None,
    ) -> None:
        """Store a figure of lines under `title`, at `iteration`.

        `xaxis` and `yaxis` are the axes' titles, `comment` goes with the title, and `extra_layout`
        is added to Plotly's layout.

        Args:
            series: The lines, each a `SeriesInfo` or a dict of its fields.
            mode: Plotly's `lines`, `markers` or `lines+markers`.
            reverse_xaxis: Whether x runs from high to low.
        """
        lines = [SeriesInfo(**line) if isinstance(line, Mapping) else line for line in series]
        traces = [_figures.points(line, "xy", mode) for line in lines]
        layout = heading(title, None, comment) | axes(xaxis=xaxis, yaxis=yaxis)
        layout["xaxis"]["autorange"] = "reversed" if reverse_xaxis else None
        figure = _figures.figure(traces, layout, extra_layout)
        self.report_plotly(title, lines[0].name if lines else title, figure, iteration)

    def report_scatter2d(
        self,
        title: str,
        series: str,
        scatter: Any,
        iteration: int | None = None,
        xaxis: str | None = None,
        yaxis: str | None = None,
        labels: Labels = None,
        mode: str = "lines",
        comment: str | None = None,
        extra_layout: Layout = None,
    ) -> None:
        """Store a figure of points under `title` and `series`, at `iteration`.

        `xaxis` and `yaxis` are the axes' titles, `comment` goes with the title, and `extra_layout`
        is added to Plotly's layout.

        Args:
            scatter: Pairs of x and y.
            labels: A name for each point.
            mode: Plotly's `lines`, `markers` or `lines+markers`.
        """
        line = SeriesInfo(series, scatter, labels)
        self.report_line_plot(
            title, [line], xaxis, yaxis, mode, iteration, False, comment, extra_layout
        )

    def report_scatter3d(
        self,
        title: str,
        series: str,
        scatter: Any,
        iteration: int | None = None,
        xaxis: str | None = None,
        yaxis: str | None = None,
        zaxis: str | None = None,
        labels: Labels = None,
        mode: str = "markers",
        fill: bool = False,
        comment: str | None = None,
        extra_layout: Layout = None,
    ) -> None:
        """Store a figure of points in space under `title` and `series`, at `iteration`.

        `xaxis`, `yaxis` and `zaxis` are the axes' titles, `comment` goes with the title, and
        `extra_layout` is added to Plotly's layout.

        Args:
            scatter: Triples of x, y and z, or several sets of them.
            labels: A name for each point.
            mode: Plotly's `lines`, `markers` or `lines+markers`.
            fill: Whether to fill the surface between the points.
        """
        clouds = _figures.clouds(series, scatter, labels, mode)
        traces = [{**cloud, "surfaceaxis": 2 if fill else None} for cloud in clouds]
        scene = axes(xaxis=xaxis, yaxis=yaxis, zaxis=zaxis)
        layout = {**heading(title, series, comment), "scene": scene}
        self.report_plotly(title, series, _figures.figure(traces, layout, extra_layout), iteration)

    def report_confusion_matrix(
        self,
        title: str,
        series: str,
        matrix: Any,
        iteration: int | None = None,
        xaxis: str | None = None,
        yaxis: str | None = None,
        xlabels: Labels = None,
        ylabels: Labels = None,
        yaxis_reversed: bool = False,
        comment: str | None = None,
        extra_layout: Layout = None,
    ) -> None:
        """Store a confusion matrix under `title` and `series`, at `iteration`.

        `xaxis` and `yaxis` are the axes' titles, `comment` goes with the title, and `extra_layout`
        is added to Plotly's layout. With any of those, or with other labels for the rows than for
        the columns, it is stored as a figure.

        Args:
            matrix: The counts.
            xlabels: A name for each column.
            ylabels: A name for each row.
            yaxis_reversed: Whether the first row is drawn at the top.
        """
        is_plain = not yaxis_reversed and _none_given(xaxis, yaxis, comment, extra_layout)
        if is_plain and _figures.listed(xlabels) == _figures.listed(ylabels):
            self._run.log_confusion_matrix(title, series, matrix, step=iteration, labels=xlabels)
            return
        trace = _figures.grid("heatmap", matrix, xlabels, ylabels)
        layout = heading(title, series, comment) | axes(xaxis=xaxis, yaxis=yaxis)
        layout["yaxis"]["autorange"] = "reversed" if yaxis_reversed else None
        self.report_plotly(title, series, _figures.figure([trace], layout, extra_layout), iteration)

    def report_surface(
        self,
        title: str,
        series: str,
        matrix: Any,
        iteration: int | None = None,
        xaxis: str | None = None,
        yaxis: str | None = None,
        zaxis: str | None = None,
        xlabels: Labels = None,
        ylabels: Labels = None,
        camera: Sequence[float] | None = None,
        comment: str | None = None,
        extra_layout: Layout = None,
    ) -> None:
        """Store a figure of a surface under `title` and `series`, at `iteration`.

        `xaxis`, `yaxis` and `zaxis` are the axes' titles, `comment` goes with the title, and
        `extra_layout` is added to Plotly's layout.

        Args:
            matrix: The heights.
            xlabels: A name for each column.
            ylabels: A name for each row.
            camera: The x, y and z that it is seen from.
        """
        trace = _figures.grid("surface", matrix, xlabels, ylabels)
        scene = axes(xaxis=xaxis, yaxis=yaxis, zaxis=zaxis)
        if camera is not None:
            scene["camera"] = {"eye": dict(zip("xyz", camera, strict=True))}
        layout = {**heading(title, series, comment), "scene": scene}
        self.report_plotly(title, series, _figures.figure([trace], layout, extra_layout), iteration)

    def report_plotly(
        self, title: str, series: str, figure: Any, iteration: int | None = None
    ) -> None:
        """Store a Plotly `figure`, or its dict, under `title` and `series`, at `iteration`."""
        self._run.log_figure(title, series, figure, iteration)

    def report_matplotlib_figure(
        self,
        title: str,
        series: str,
        figure: Any,
        iteration: int | None = None,
        report_image: bool = False,
        report_interactive: bool | None = None,
    ) -> None:
        """Store a matplotlib `figure` under `title` and `series`, at `iteration`.

        The `pyplot` module stands for its current figure. It is always stored as an image, whatever
        `report_image` and `report_interactive` say.
        """
        warn_unused("the figure is stored as an image", {"report_interactive": report_interactive})
        self._run.log_figure(title, series, figure, iteration)

    set_default_debug_sample_history = NoEffect(_ALL_KEPT)
    set_default_upload_destination = NoEffect("images are kept in the store")
    set_flush_period = NoEffect("each report is written before its call returns")
    set_reporting_inf_value = NoEffect("infinities are stored as they are")
    set_reporting_nan_value = NoEffect("NaN is stored as it is")


def _none_given(*arguments: Any) -> bool:
    return all(argument is None for argument in arguments)


def _only_one(**sources: Any) -> Any:
    given = [source for source in sources.values() if source is not None]
    if len(given) != 1:
        raise ValueError(f"Give exactly one of {', '.join(sources)}.")
    return given[0]
