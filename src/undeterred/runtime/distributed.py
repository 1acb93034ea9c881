"""A rank's place among its trial's processes, and collectives that need no framework."""

import hashlib
import importlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.runtime.collectives import Address, ObjectCollectives
from undeterred.system import permissions
from undeterred.system.home import Home

PORT_VARIABLE = "UNDETERRED_RANK_PORT"
SECRET_VARIABLE = "UNDETERRED_RANK_SECRET"
_DEFAULT_PORT = 12360
_MAX_SOCKET_PATH_BYTES = 100


class NotLaunched(InvalidExperimentException, KeyError):
    """No launcher started the script. It is a `KeyError`, which scripts catch to tell that."""

    __str__ = Exception.__str__  # KeyError's puts the message in quotes.


class DistributedContext:
    """A process's rank, and collectives for any picklable object. It is made once all ranks meet.

    Ranks on one machine meet at a private Unix socket, and those on several over TCP.

    Args:
        rank: This process's place among all, where 0 is the chief.
        size: The number of processes.
        local_rank: Its place among those of its machine.
        local_size: The number of processes on its machine.
        cross_rank: Its machine's place among the machines.
        cross_size: The number of machines.
        chief_ip: The chief's address, which several machines need.
        pub_port: The chief's TCP port, before `port_offset` is added.
        pull_port: Never needed.
        port_offset: Keeps apart jobs that are started by hand on one machine.
        force_tcp: Whether to use TCP even on one machine.
    """

    def __init__(
        self,
        *,
        rank: int,
        size: int,
        local_rank: int,
        local_size: int,
        cross_rank: int,
        cross_size: int,
        chief_ip: str | None = None,
        pub_port: int = _DEFAULT_PORT,
        pull_port: int | None = None,
        port_offset: int = 0,
        force_tcp: bool = False,
    ) -> None:
        places = ((rank, size), (local_rank, local_size), (cross_rank, cross_size))
        if not all(0 <= place < count for place, count in places):
            raise ValueError(f"Each rank must be at least 0 and below its size, unlike {places}.")
        if cross_size > 1 and chief_ip is None:
            raise ValueError("chief_ip is needed when a trial spans several machines.")
        self.rank, self.size = rank, size
        self.local_rank, self.local_size = local_rank, local_size
        self.cross_rank, self.cross_size = cross_rank, cross_size

        if pub_port == _DEFAULT_PORT:  # Several trials' chiefs may share a node.
            pub_port = int(os.environ.get(PORT_VARIABLE, pub_port))
        port = pub_port + port_offset
        address: Address | None = None
        if size > 1 and (cross_size > 1 or force_tcp):
            address = (chief_ip or "127.0.0.1", port, _rank_secret())
        elif size > 1:
            address = _socket_path(f"{port}")
        self._everyone = self._local = ObjectCollectives(rank, size, address)
        if cross_size > 1:
            self._local = ObjectCollectives(
                local_rank, local_size, _socket_path(f"{port}-{cross_rank}")
            )

    @staticmethod
    def alone() -> "DistributedContext":
        """A context of one rank, even in a trial with several slots."""
        return DistributedContext(
            rank=0, size=1, local_rank=0, local_size=1, cross_rank=0, cross_size=1
        )

    @classmethod
    def from_torch_distributed(cls, chief_ip: str | None = None) -> "DistributedContext":
        """Read the variables that torchrun and Undeterred's launchers set.

        It raises a `KeyError` without them. `chief_ip` defaults to the launcher's.
        """
        try:
            size = int(os.environ["WORLD_SIZE"])
            return cls(
                rank=int(os.environ["RANK"]),
                size=size,
                local_rank=int(os.environ["LOCAL_RANK"]),
                local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
                cross_rank=int(os.environ.get("GROUP_RANK", 0)),
                cross_size=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
                chief_ip=_chief_ip(chief_ip),
            )
        except KeyError as missing:
            raise NotLaunched(
                f"The variable {missing} is not set. Start the script through torchrun or "
                "`python3 -m determined.launch.torch_distributed`."
            ) from None

    @classmethod
    def from_deepspeed(cls, chief_ip: str | None = None) -> "DistributedContext":
        """Call `from_torch_distributed` with `chief_ip`, as both launchers set its variables."""
        return cls.from_torch_distributed(chief_ip)

    @classmethod
    def from_horovod(cls, hvd: Any, chief_ip: str | None = None) -> "DistributedContext":
        """Ask Horovod's module `hvd` for the ranks. `chief_ip` defaults to the launcher's."""
        names = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
        return cls(**{name: getattr(hvd, name)() for name in names}, chief_ip=_chief_ip(chief_ip))

    @classmethod
    def from_tf_config(cls) -> tuple["DistributedContext", Any]:
        """A context with one rank for each machine, and the TensorFlow strategy to match."""
        strategies = importlib.import_module("tensorflow").distribute
        if "TF_CONFIG" not in os.environ:
            return cls.alone(), strategies.MirroredStrategy()
        config = json.loads(os.environ["TF_CONFIG"])
        workers, index = config["cluster"]["worker"], config["task"]["index"]
        context = cls(
            rank=index,
            size=len(workers),
            local_rank=0,
            local_size=1,
            cross_rank=index,
            cross_size=len(workers),
            chief_ip=workers[0].rpartition(":")[0],
        )
        return context, strategies.MultiWorkerMirroredStrategy()

    def get_rank(self) -> int:
        """This process's place among all."""
        return self.rank

    def get_local_rank(self) -> int:
        """This process's place among those of its machine."""
        return self.local_rank

    def get_size(self) -> int:
        """The number of processes."""
        return self.size

    def get_num_agents(self) -> int:
        """The number of machines."""
        return self.cross_size

    def gather(self, stuff: Any) -> list[Any] | None:
        """Every rank's `stuff`, in rank order, on the chief; None on the others."""
        return self._everyone.gather(stuff)

    def allgather(self, stuff: Any) -> list[Any]:
        """Every rank's `stuff`, in rank order, on every rank."""
        return list(self.broadcast(self.gather(stuff)))

    def broadcast(self, stuff: Any) -> Any:
        """The chief's `stuff`, on every rank."""
        return self._everyone.broadcast(stuff)

    def gather_local(self, stuff: Any) -> list[Any] | None:
        """Like `gather`, for the `stuff` of this machine's ranks."""
        return self._local.gather(stuff)

    def allgather_local(self, stuff: Any) -> list[Any]:
        """Like `allgather`, for the `stuff` of this machine's ranks."""
        return list(self.broadcast_local(self.gather_local(stuff)))

    def broadcast_local(self, stuff: Any = None) -> Any:
        """The `stuff` of this machine's first rank, on each of its ranks."""
        return self._local.broadcast(stuff)

    def close(self) -> None:
        """Close the connections to the other ranks."""
        self._everyone.close()
        self._local.close()


# Determined's name for a context of one rank.
DummyDistributedContext = DistributedContext.alone


def _chief_ip(given: str | None) -> str | None:
    return given or os.environ.get("DET_CHIEF_IP") or os.environ.get("MASTER_ADDR")


def _socket_path(name: str) -> Path:
    """Where a machine's ranks meet. Trials differ by their TMPDIR, and torchrun jobs by port."""
    private = f"ranks-{os.getuid()}"
    path = Path(tempfile.gettempdir(), private, f"{os.environ.get('MASTER_PORT', '')}-{name}")
    if len(bytes(path)) > _MAX_SOCKET_PATH_BYTES:
        path = Path("/tmp", private, hashlib.sha256(bytes(path)).hexdigest()[:32])
    folder = path.parent
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise InvalidExperimentException(f"{folder} must be a folder that only you can open.")
    return path


def _rank_secret() -> bytes:
    if given := os.environ.get(SECRET_VARIABLE):
        return given.encode()
    permissions.create(home := Home.from_environment())
    own = f"-{os.getuid()}" if permissions.is_shared(home.root) else ""
    path = home.root / f"rank-secret{own}"
    with permissions.lock(path.with_suffix(".lock")):
        if not path.exists():
            path.touch(mode=0o600)
            path.write_text(os.urandom(32).hex())
        return path.read_bytes()
