"""Arguments and options that several commands take."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Truth(str, enum.Enum):
    TRUE = "true"
    FALSE = "false"


def to_bool(truth: Truth | None) -> bool | None:
    return None if truth is None else truth is Truth.TRUE


ExperimentId = Annotated[int, typer.Argument(metavar="EXPERIMENT_ID")]
TrialId = Annotated[int, typer.Argument(metavar="TRIAL_ID")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Metrics = Annotated[bool, typer.Option("--metrics", help="Include every report's metrics.")]
OutputDir = Annotated[Path | None, typer.Option("--output-dir", "-o", help="Where to save it.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only the path.")]
SortBy = Annotated[
    str | None,
    typer.Option(metavar="METRIC", help="The validation metric. Default: the searcher's."),
]
SmallerIsBetter = Annotated[
    Truth | None,
    typer.Option(case_sensitive=False, help="The metric's direction. Default: the searcher's."),
]
