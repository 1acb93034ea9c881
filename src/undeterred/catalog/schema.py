"""The catalog's tables as they are today. Every change here needs a migration."""

import hashlib
import json
from typing import Any

import msgspec
import sqlalchemy as sa
import zstandard

from undeterred.journal.records import LONGEST_NAME_BYTES
from undeterred.system.home import IN_THE_STORE

REVISION = "0006"


class Json(sa.TypeDecorator[Any]):
    """JSON as text, because native JSON columns reject NaN and the infinities."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(value, default=msgspec.to_builtins)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        try:
            return None if value is None else msgspec.json.decode(value)
        except msgspec.DecodeError:  # It is much faster, but takes no NaN and no lone surrogate.
            return json.loads(str(value))


class Packed(sa.TypeDecorator[Any]):
    """Compressed MessagePack, for values that may hold millions of entries."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> bytes:
        return zstandard.compress(msgspec.msgpack.encode(value))

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> Any:
        return None if value is None else msgspec.msgpack.decode(zstandard.decompress(value))


def name_as_kept(name: str, dialect: sa.Dialect) -> str:
    """An entry of an index in PostgreSQL holds 2,704 bytes, and some of ours have two names.

    To refuse a longer one would hold up the rest of its journal for ever.
    """
    if dialect.name == "sqlite" or len(data := name.encode()) <= LONGEST_NAME_BYTES:
        return name
    start = data[: LONGEST_NAME_BYTES - 20].decode(errors="ignore")
    return f"{start}...{hashlib.sha256(data).hexdigest()[:16]}"


class _Shortened(sa.TypeDecorator[str]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return name_as_kept(value, dialect) if isinstance(value, str) else value


tables = sa.MetaData()

# SQLite numbers rows by itself only for a primary key declared as plain INTEGER.
_RowId = sa.BigInteger().with_variant(sa.Integer, "sqlite")
# For a number of the user's choosing. SQLite's INTEGER has 64 bits already.
_Count = sa.Integer().with_variant(sa.BigInteger, "postgresql")
# For an indexed name of the user's choosing.
_Name = sa.Text().with_variant(_Shortened, "postgresql")


def _required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _owner(name: str, target: str, *, index: bool = True) -> sa.Column[int]:
    reference = sa.ForeignKey(target, ondelete="CASCADE")
    return sa.Column(name, sa.Integer, reference, nullable=False, index=index)


def _reference(name: str, kind: Any, target: str) -> sa.Column[Any]:
    """Unlike an owner, its target cannot be deleted while it is referred to."""
    return sa.Column(name, kind, sa.ForeignKey(target), nullable=False, index=True)


workspaces = sa.Table(
    "workspaces",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _required("name", sa.Text, unique=True),
    sqlite_autoincrement=True,
)

projects = sa.Table(
    "projects",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _owner("workspace_id", "workspaces.id", index=False),
    _required("name", sa.Text),
    sa.Column("key", sa.Text, unique=True),
    _required("description", sa.Text),
    _required("notes", Json, default=[]),
    _required("archived", sa.Boolean, default=False),
    _required("username", sa.Text),
    sa.UniqueConstraint("workspace_id", "name"),
    sqlite_autoincrement=True,
)

experiments = sa.Table(
    "experiments",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _required("uuid", sa.Text, unique=True),
    _required("name", sa.Text),
    _required("description", sa.Text),
    _required("notes", sa.Text, default=""),
    _required("labels", Json),
    _reference("project_id", sa.Integer, "projects.id"),
    _required("username", sa.Text),
    _required("state", sa.Text, index=True),
    _required("managed", sa.Boolean),
    _required("config", Json),
    _required("written_config", Json),
    sa.Column("snapshot", sa.Text),
    # The folder that the snapshot was taken of, from which a config's relative paths are read.
    _required("origin", sa.Text, default=""),
    _required("storage", sa.Text, default=IN_THE_STORE),
    sa.Column("metric", sa.Text),
    _required("smaller_is_better", sa.Boolean),
    sa.Column("slots", _Count),
    _required("test_mode", sa.Boolean, default=False),
    _required("planned_trials", _Count, default=1),
    # The checkpoint that its trials start from.
    sa.Column("source_checkpoint", sa.Text, index=True),
    sa.Column("supervisor", Json),
    # What the user has asked of the supervisor, and a count that tells it to look again.
    sa.Column("request", sa.Text),
    _required("revision", sa.Integer, default=0),
    sa.Column("error", sa.Text),
    _required("archived", sa.Boolean, default=False),
    sa.Column("external_id", _Name, unique=True),
    # What was known of its code when it was submitted, such as the git commit.
    sa.Column("provenance", Json),
    # Copied from the config, where SQL cannot reach it.
    sa.Column("task_type", sa.Text),
    # Where its trials run. Null for the supervisor's own machine.
    sa.Column("executor", sa.Text),
    _required("created", sa.Double),
    sa.Column("ended", sa.Double),
    # True if its rows and code were stored without secrets. Otherwise they are masked as read.
    sa.Column("masked", sa.Boolean),
    sqlite_autoincrement=True,
)

trials = sa.Table(
    "trials",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _required("uuid", sa.Text, unique=True),
    _owner("experiment_id", "experiments.id", index=False),
    _required("number", sa.Integer),
    _required("state", sa.Text),
    _required("hparams", Json),
    _required("seed", sa.BigInteger),
    sa.Column("threads", _Count),
    _required("restarts", sa.Integer, default=0),
    _required("progress", sa.Double, default=0.0),
    # The step at which the searcher stopped it.
    sa.Column("stop_step", sa.BigInteger),
    _required("kill_requested", sa.Boolean, default=False),
    sa.Column("continued_from", sa.Text),
    sa.Column("status", sa.Text),
    _required("metadata", Json, default={}),
    sa.Column("external_id", sa.Text),
    _required("created", sa.Double),
    sa.Column("ended", sa.Double),
    sa.UniqueConstraint("experiment_id", "number"),
    sa.Index("ix_trials_by_state", "experiment_id", "state"),
    sqlite_autoincrement=True,
)

# The leaves of `trials.hparams` under dotted names, so that queries can filter and sort by them.
hparams = sa.Table(
    "hparams",
    tables,
    _owner("trial_id", "trials.id", index=False),
    _required("name", _Name),
    # A number or a boolean has the first, and anything else but null the second.
    sa.Column("number", sa.Double),
    sa.Column("text", sa.Text),
    sa.PrimaryKeyConstraint("trial_id", "name"),
)

attempts = sa.Table(
    "attempts",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _required("uuid", sa.Text, unique=True),
    _owner("trial_id", "trials.id", index=False),
    _required("number", sa.Integer),
    _required("processes", Json, default=[]),
    _required("revoked", sa.Boolean, default=False),
    sa.Column("checkpoint_uuid", sa.Text),
    sa.Column("resumed_step", sa.BigInteger),
    sa.Column("packages", Json),
    sa.Column("provenance", Json),
    sa.Column("outcome", sa.Text),
    sa.Column("outcome_time", sa.Double),
    sa.Column("error", sa.Text),
    _required("started", sa.Double),
    sa.Column("ended", sa.Double, index=True),
    # The machine that recorded the outcome. Only between machines does `outcome_time` order them.
    sa.Column("outcome_machine", sa.Text),
    # How the processes on each node exited: an outcome, or null until they have.
    sa.Column("exits", Json),
    # What ingestion remembers of the records so far: an `intake.sections.Bookmark`.
    sa.Column("bookmark", Json),
    sa.UniqueConstraint("trial_id", "number"),
    sqlite_autoincrement=True,
)

# What a searcher has been told, in order. Telling a new one the same gives back its state.
search_events = sa.Table(
    "search_events",
    tables,
    sa.Column("id", _RowId, primary_key=True),
    _owner("experiment_id", "experiments.id"),
    _required("trial_number", sa.Integer),
    # A validation has the next three, and a trial's exit the last.
    sa.Column("report_id", sa.BigInteger),
    sa.Column("step", sa.BigInteger),
    sa.Column("metrics", Json),
    sa.Column("exit", sa.Text),
)

# How far each writer's stream has been ingested.
writers = sa.Table(
    "writers",
    tables,
    sa.Column("uuid", sa.Text, primary_key=True),
    _owner("attempt_id", "attempts.id"),
    _required("position", sa.BigInteger),
)

series = sa.Table(
    "series",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _owner("trial_id", "trials.id", index=False),
    _required("group", _Name),
    _required("name", _Name),
    # Written by `run.log`, so its steps need not count batches.
    _required("free_steps", sa.Boolean),
    sa.UniqueConstraint("trial_id", "group", "name"),
)

chunks = sa.Table(
    "chunks",
    tables,
    sa.Column("id", _RowId, primary_key=True),
    _owner("series_id", "series.id"),
    _owner("attempt_id", "attempts.id"),
    _required("hidden", sa.Boolean),
    _required("points", sa.Integer),
    _required("min_step", sa.BigInteger),
    _required("max_step", sa.BigInteger),
    _required("max_time", sa.Double),
    _required("finite_points", sa.Integer),
    sa.Column("min_value", sa.Double),
    sa.Column("max_value", sa.Double),
    sa.Column("sum_value", sa.Double),
    _required("data", sa.LargeBinary),
    # Null for NaN.
    sa.Column("last_value", sa.Double),
    # Pairs of a section of its attempt's journal and a count of points. See `intake.sections`.
    sa.Column("sections", Json),
    # Answers "what is this series' latest value" without reading past a chunk's data.
    sa.Index("ix_chunks_latest", "series_id", "hidden", "id", "last_value"),
    # Answers "how far has this trial got" without visiting each of its series.
    sa.Index("ix_chunks_furthest", "attempt_id", "hidden", "max_step", "series_id"),
)

reports = sa.Table(
    "reports",
    tables,
    sa.Column("id", _RowId, primary_key=True),
    _owner("experiment_id", "experiments.id", index=False),
    _owner("trial_id", "trials.id", index=False),
    _owner("attempt_id", "attempts.id"),
    _required("hidden", sa.Boolean),
    _required("group", _Name),
    _required("step", sa.BigInteger),
    _required("time", sa.Double),
    _required("metrics", Json),
    sa.Column("batch_metrics", Json),
    _required("batch_series", Json),
    # A validation's search metric, negated where larger is better; null unless it is finite.
    sa.Column("score", sa.Double),
    sa.Column("section", sa.Integer),
    sa.Index("ix_reports_by_step", "trial_id", "group", "step"),
    sa.Index("ix_reports_by_score", "experiment_id", "score"),
    sqlite_autoincrement=True,
)

logs = sa.Table(
    "logs",
    tables,
    sa.Column("id", _RowId, primary_key=True),
    _owner("trial_id", "trials.id"),
    _required("attempt", sa.Integer),
    _required("time", sa.Double),
    sa.Column("rank", _Count),
    _required("stream", sa.Text),
    _required("text", sa.Text),
    sqlite_autoincrement=True,
)

splits = sa.Table(
    "splits",
    tables,
    _owner("trial_id", "trials.id", index=False),
    _required("name", _Name),
    _required("automatic", sa.Boolean),
    _required("split", Packed),
    sa.PrimaryKeyConstraint("trial_id", "name", "automatic"),
)

media = sa.Table(
    "media",
    tables,
    sa.Column("id", _RowId, primary_key=True),
    _owner("trial_id", "trials.id", index=False),
    _owner("attempt_id", "attempts.id"),
    _required("hidden", sa.Boolean),
    _required("kind", sa.Text),
    _required("title", _Name),
    _required("series", _Name),
    _required("step", sa.BigInteger),
    _required("time", sa.Double),
    _required("data", sa.LargeBinary),
    sa.Column("section", sa.Integer),
    sa.Index("ix_media_by_step", "trial_id", "title", "series", "step"),
    sqlite_autoincrement=True,
)

artifacts = sa.Table(
    "artifacts",
    tables,
    _owner("trial_id", "trials.id", index=False),
    _required("name", _Name),
    _required("kind", sa.Text),
    _required("time", sa.Double),
    _required("location", sa.Text),
    _required("files", Json),
    _required("metadata", Json),
    sa.PrimaryKeyConstraint("trial_id", "name"),
)

checkpoints = sa.Table(
    "checkpoints",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _required("uuid", sa.Text, unique=True),
    _owner("trial_id", "trials.id"),
    _owner("attempt_id", "attempts.id"),
    _required("hidden", sa.Boolean),
    _required("state", sa.Text),
    _required("location", sa.Text),
    sa.Column("step", sa.BigInteger),
    sa.Column("time", sa.Double),
    sa.Column("replays_after", sa.Double),
    sa.Column("metadata", Json),
    sa.Column("files", Json),
    # True if a script saved it with its own call, and so may read it back.
    sa.Column("by_script", sa.Boolean),
    # The last section of its attempt's journal that it covers, and the default steps by then.
    sa.Column("section", sa.Integer),
    sa.Column("step_counts", Json),
    sqlite_autoincrement=True,
)

# Trials that evaluated or otherwise used a checkpoint which they did not write.
checkpoint_uses = sa.Table(
    "checkpoint_uses",
    tables,
    _required("checkpoint_uuid", _Name),
    _owner("trial_id", "trials.id"),
    sa.PrimaryKeyConstraint("checkpoint_uuid", "trial_id"),
)

models = sa.Table(
    "models",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _required("name", sa.Text, unique=True),
    _required("description", sa.Text),
    _required("metadata", Json),
    _required("labels", Json, default=[]),
    _required("archived", sa.Boolean, default=False),
    _required("username", sa.Text),
    _reference("workspace_id", sa.Integer, "workspaces.id"),
    # Counted here so that a deleted version's number never comes to mean other weights.
    _required("last_version", sa.Integer, default=0),
    _required("created", sa.Double),
    _required("updated", sa.Double),
    sqlite_autoincrement=True,
)

model_versions = sa.Table(
    "model_versions",
    tables,
    _owner("model_id", "models.id", index=False),
    _required("number", sa.Integer),
    _reference("checkpoint_uuid", sa.Text, "checkpoints.uuid"),
    _required("name", sa.Text, default=""),
    _required("comment", sa.Text),
    _required("notes", sa.Text, default=""),
    _required("created", sa.Double),
    sa.PrimaryKeyConstraint("model_id", "number"),
)

# Files that nothing refers to any more, and the process that is removing them.
removals = sa.Table(
    "removals",
    tables,
    sa.Column("id", _RowId, primary_key=True),
    _required("location", sa.Text),
    _required("process", Json),
    sqlite_autoincrement=True,
)

users = sa.Table(
    "users",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _required("name", sa.Text, unique=True),
    _required("role", sa.Text),
    _required("created", sa.Double),
    sqlite_autoincrement=True,
)

tokens = sa.Table(
    "tokens",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    _owner("user_id", "users.id"),
    sa.Column("parent_id", sa.Integer, sa.ForeignKey("tokens.id", ondelete="CASCADE"), index=True),
    _required("sha256", sa.Text, unique=True),
    _required("origin", sa.Text),
    _required("note", sa.Text),
    _required("created", sa.Double),
    sa.Column("used", sa.Double),
    sqlite_autoincrement=True,
)

# Until when an attempt on another host counts as alive, unless it is heard from again.
leases = sa.Table(
    "leases",
    tables,
    _owner("attempt_id", "attempts.id", index=False),
    # Null once the attempt has ended for good.
    sa.Column("expires", sa.Double),
    # Of an attempt that was begun through a server: whose it is, and the process that listens.
    sa.Column("username", sa.Text),
    sa.Column("server", Json),
    sa.PrimaryKeyConstraint("attempt_id"),
)

# The hash of the token with which a managed attempt on another host reports.
attempt_tokens = sa.Table(
    "attempt_tokens",
    tables,
    _owner("attempt_id", "attempts.id", index=False),
    _required("sha256", sa.Text, unique=True),
    sa.PrimaryKeyConstraint("attempt_id"),
)

# Experiments that a server started and nobody has stopped, which it resumes when it starts.
served_experiments = sa.Table(
    "served_experiments",
    tables,
    _owner("experiment_id", "experiments.id", index=False),
    sa.PrimaryKeyConstraint("experiment_id"),
)
