"""Save and restore checkpoints, from one rank or from all."""

import contextlib
import enum
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from undeterred.errors import CheckpointNotFound
from undeterred.journal import records
from undeterred.runtime import shards
from undeterred.runtime.attempt import Attempt
from undeterred.runtime.distributed import DistributedContext
from undeterred.storage import code_copies, files, private_files
from undeterred.system.disk import writing_to
from undeterred.system.masking import Masker
from undeterred.tracking.values import checked_step, plain

Selector = Callable[[str], bool]


class DownloadMode(enum.Enum):
    """Whether a machine's ranks all call `download` and share one copy, or each goes alone."""

    LocalWorkersShareDownload = "LOCAL_WORKERS_SHARE_DOWNLOAD"
    NoSharedDownload = "NO_SHARED_DOWNLOAD"


class CheckpointContext:
    """Saves and restores checkpoints. One is listed only once all its files are on disk."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._link = attempt.link
        self._distributed = attempt.ranks

    @contextlib.contextmanager
    def store_path(
        self,
        metadata: Mapping[str, Any] | None = None,
        *,
        shard: bool = False,
        _by_script: bool = True,
    ) -> Iterator[tuple[Path, str]]:
        """Yield a folder to write a checkpoint into, and its UUID.

        Args:
            metadata: Values to keep with it. A managed script's must hold `steps_completed`, which
                in a plain script defaults to the last step reported.
            shard: Whether every rank calls this, and not the chief alone. All then write into the
                one folder, and their metadata is merged. Nodes that share no disk each have a
                folder, and their files are put together at the end.
        """
        is_chief = self._distributed.rank == 0
        if not shard and not is_chief:
            raise RuntimeError(
                f"Rank {self._distributed.rank} cannot save a checkpoint: only the chief can, "
                "unless every rank passes shard=True."
            )
        ranks = self._distributed if shard else DistributedContext.alone()

        def agreed_metadata() -> dict[str, Any]:
            own = Masker().value(plain(dict(metadata or {})))
            return _merged(ranks.allgather(own), "metadata")

        self._step_of(agreed_metadata())
        folder = ranks.broadcast(self._link.begin_checkpoint() if is_chief else None)
        if is_chief and threading.current_thread() is not threading.main_thread():
            # Training may go on beside such a save, and the checkpoint holds none of that.
            self._link.append(records.StateCaptured(folder.name))
        are_apart = ranks.cross_size > 1 and self._link.spec.server is not None
        with contextlib.ExitStack() as stack:
            if is_chief:
                stack.callback(self._link.abandon_checkpoint, folder)
            elif are_apart and ranks.cross_rank > 0:
                own = self._link.spec.folder / f"shards-{ranks.cross_rank}" / folder.name
                folder = stack.enter_context(shards.node_folder(own, ranks))
            yield folder, folder.name
            # Read again, since callers add to their dict while they write. It is the barrier too.
            final = agreed_metadata()
            if are_apart:
                shards.collect(folder, ranks)
            if is_chief:
                self._attempt.recorder.flush()  # A checkpoint must not outrun its curve.
                step = self._step_of(final)
                self._link.commit_checkpoint(folder, step, time.time(), final, by_script=_by_script)
        ranks.broadcast(None)

    def upload(
        self,
        ckpt_dir: str | os.PathLike[str] | None,
        metadata: Mapping[str, Any] | None = None,
        *,
        shard: bool = False,
        selector: Selector | None = None,
        _by_script: bool = True,
    ) -> str:
        """Store a copy of a folder, but for any credential file, and return its UUID.

        Args:
            ckpt_dir: The folder. A rank with no shard passes None.
            metadata: As for `store_path`.
            shard: Whether every rank calls this. Copies of one file must then agree.
            selector: Takes a relative path, which for a folder ends with `/`, and says whether to
                keep it.
        """
        ranks = self._distributed if shard else DistributedContext.alone()
        if all(ranks.allgather(ckpt_dir is None)):
            raise RuntimeError("ckpt_dir can be None only with shard=True, and not on every rank.")
        source = Path(ckpt_dir or "")
        names = _selected(source, selector) if ckpt_dir is not None else []
        names = [name for name in names if not private_files.stays_behind(source / name)]
        if shard:
            names = self._own_share(source, names)
        with self.store_path(metadata, shard=shard, _by_script=_by_script) as (folder, storage_id):
            _copy(source, names, folder)
        return storage_id

    @contextlib.contextmanager
    def restore_path(
        self,
        storage_id: str,
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector | None = None,
    ) -> Iterator[Path]:
        """Yield a folder to read a checkpoint from.

        Args:
            storage_id: The checkpoint's UUID.
            download_mode: Makes no difference, as a rank may call this alone in either mode.
            selector: As for `upload`. Without one the folder is the stored one, so do not change
                it.
        """
        DownloadMode(download_mode)
        folder = self._link.checkpoint_folder(storage_id)
        if selector is None:
            with code_copies.unshared(folder):
                yield folder
            return
        with tempfile.TemporaryDirectory() as partial:
            _copy(folder, _selected(folder, selector), Path(partial))
            yield Path(partial)

    def download(
        self,
        storage_id: str,
        ckpt_dir: str | os.PathLike[str],
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector | None = None,
    ) -> None:
        """Copy a checkpoint into a folder.

        Args:
            storage_id: The checkpoint's UUID.
            ckpt_dir: The folder.
            download_mode: By default all ranks of a machine call this, and share one copy of what
                any of them selects.
            selector: As for `upload`.
        """
        shared = DownloadMode(download_mode) is DownloadMode.LocalWorkersShareDownload
        ranks = self._distributed if shared else DistributedContext.alone()
        folder = self._link.checkpoint_folder(storage_id)
        wanted = ranks.gather_local(_selected(folder, selector))
        if wanted is not None:
            _copy(folder, sorted(set().union(*wanted)), Path(ckpt_dir))
        ranks.broadcast_local()

    def get_metadata(self, storage_id: str) -> dict[str, Any]:
        """The metadata of the checkpoint whose UUID is `storage_id`, with any later changes."""
        try:
            return self._link.checkpoint(storage_id).metadata
        except CheckpointNotFound:
            path = self._link.checkpoint_folder(storage_id) / files.METADATA_FILE
            return dict(json.loads(path.read_bytes()))

    def delete(self, storage_id: str) -> None:
        """Delete the checkpoint whose UUID is `storage_id`."""
        self._link.delete_checkpoint(storage_id)

    def _step_of(self, metadata: Mapping[str, Any]) -> int:
        if "steps_completed" in metadata:
            return checked_step(metadata["steps_completed"])
        if self._link.spec.managed:
            raise ValueError("A checkpoint's metadata must hold steps_completed.")
        return self._attempt.reporter.last_step

    def _own_share(self, source: Path, names: list[str]) -> list[str]:
        """The files that this rank stores. Of equal copies, the lowest rank's is stored."""
        listings = self._distributed.allgather(names)
        everything = set().union(*listings)
        if both := sorted(name for name in everything if f"{name}/" in everything):
            raise RuntimeError(f"Ranks disagree on whether {both[0]!r} is a file or a folder.")
        rank = self._distributed.rank
        elsewhere = set().union(*listings[:rank], *listings[rank + 1 :])
        shared = [name for name in names if name in elsewhere and not name.endswith("/")]
        digests = self._distributed.allgather({n: files.digest(source / n) for n in shared})
        _merged(digests, "the file")
        taken = set().union(*listings[:rank])
        return [name for name in names if name not in taken]


def _selected(folder: Path, selector: Selector | None) -> list[str]:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}.")
    return [name for name in files.listing(folder) if selector is None or selector(name)]


def _copy(source: Path, names: Sequence[str], target: Path) -> None:
    with writing_to(target):
        target.mkdir(parents=True, exist_ok=True)
        for name in names:
            if name.endswith("/"):
                (target / name).mkdir(parents=True, exist_ok=True)
            else:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, target / name)


def _merged(parts: Sequence[Mapping[str, Any]], what: str) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            held = merged.setdefault(key, value)
            if isinstance(held, dict) and isinstance(value, dict):
                merged[key] = _merged([held, value], f"{what} {key!r}")
            elif held != value and repr(held) != repr(value):
                raise RuntimeError(f"Ranks disagree on {what} {key!r}: {held!r} and {value!r}.")
    return merged
