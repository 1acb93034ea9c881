"""Where things lie in a store's folder."""

import os
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import platformdirs

from undeterred.errors import UndeterredError

# The location of checkpoints that are kept inside the store.
IN_THE_STORE = "checkpoints"


@dataclass(frozen=True)
class Home:
    """The paths inside a store's folder, or inside a spool for a server."""

    FOLDERS: ClassVar = (
        *("journals", "snapshots", "checkpoints", "experiments", "trials", "environments"),
        *("secrets", "buckets", "signals"),
    )
    _SPOOLS: ClassVar = ("servers", "nodes")
    # Everything that a store puts in its folder, as glob patterns.
    CONTENTS: ClassVar = (*FOLDERS, *_SPOOLS, "catalog.db*", "rank-secret*", "lost+found")

    root: Path
    # Set where a server holds the store. `root` then has only what is on its way there.
    url: str | None = None

    @classmethod
    def from_environment(cls) -> "Home":
        if setting := os.environ.get("UNDETERRED_URL", "").strip():
            return cls.for_server(_server_url(setting))
        return cls(_local_root())

    @classmethod
    def for_server(cls, url: str) -> "Home":
        return cls(_local_root() / "servers" / urllib.parse.quote(url, safe=""), url)

    @classmethod
    def for_node(cls, node: int) -> "Home":
        """The spool of managed attempts. Several of one attempt's nodes may be the same machine."""
        return cls(_local_root() / "nodes" / str(node))

    @classmethod
    def of_all_servers(cls) -> list["Home"]:
        spools = sorted((_local_root() / "servers").glob("http*"))
        return [cls(spool, urllib.parse.unquote(spool.name)) for spool in spools]

    @property
    def is_spool(self) -> bool:
        return self.root.parent in (_local_root() / name for name in self._SPOOLS)

    @property
    def catalog(self) -> Path:
        return self.root / "catalog.db"

    @property
    def journals(self) -> Path:
        return self.root / "journals"

    @property
    def snapshots(self) -> Path:
        return self.root / "snapshots"

    @property
    def buckets(self) -> Path:
        return self.root / "buckets"

    @property
    def lost_and_found(self) -> Path:
        return self.root / "lost+found"

    def experiment(self, experiment_id: int) -> Path:
        return self.root / "experiments" / str(experiment_id)

    def trial(self, trial_id: int) -> Path:
        return self.root / "trials" / str(trial_id)

    def attempt(self, trial_id: int, number: int) -> Path:
        return self.trial(trial_id) / "attempts" / str(number)

    def attempt_spec(self, trial_id: int, number: int) -> Path:
        return self.attempt(trial_id, number) / "attempt.msgpack"

    def attempt_spool(self, attempt_uuid: str) -> Path:
        """Return a spool's folder for an attempt, whose trial may have no id yet."""
        return self.root / "trials" / attempt_uuid

    def locate(self, location: str) -> Path:
        """Resolve a folder's location from the catalog: relative ones lie inside the store."""
        return self.root / location


def web_address(url: str) -> urllib.parse.SplitResult | None:
    """Parse an HTTP or HTTPS URL. Return None if it has no host, or an impossible port."""
    try:
        parts = urllib.parse.urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # For a port too: a socket would take one past 65535 for a lower one.
        return None
    return parts if is_sound else None


def default_root() -> Path:
    return Path(platformdirs.user_data_dir("undeterred")).resolve()


def _local_root() -> Path:
    named = os.environ.get("UNDETERRED_HOME")
    return Path(named).expanduser().resolve() if named else default_root()


def _server_url(setting: str) -> str:
    """The message never repeats the setting, which may hold a token."""
    parts = web_address(setting if "://" in setting else f"http://{setting}")
    if parts is None or parts.query or parts.username:
        raise UndeterredError(
            "UNDETERRED_URL must be only the server's address, such as http://127.0.0.1:8080. "
            "The token goes in UNDETERRED_TOKEN."
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"
