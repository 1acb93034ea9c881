"""Check what lies around a store: its disk, and what is waiting there for a server."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from undeterred.doctor.findings import Finding
from undeterred.link.http import syncing
from undeterred.system.home import Home

_NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "davfs", "sshfs"}
    | {"lustre", "gpfs", "beegfs", "ceph", "ceph-fuse", "glusterfs", "panfs", "wekafs"}
    | {"s3fs", "gcsfuse", "blobfuse2", "juicefs", "rclone"}
)
# A disk is nearly full with less free than both.
_LOW_BYTES = 10 * 2**30
_LOW_SHARE = 0.05


def networked_catalog(home: Home) -> Iterator[Finding]:
    path = home.catalog.resolve()
    above = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of several mounts on one point the last shows.
    mount = max(reversed(above), key=lambda one: len(one.mountpoint), default=None)
    if mount and mount.fstype.removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS:
        yield Finding(
            "disk",
            f"The SQLite catalog is on a network file system ({mount.fstype}), where opening it "
            "from two hosts corrupts it. Keep to one host, or use PostgreSQL.",
        )


def full_disks(folders: list[Path]) -> Iterator[Finding]:
    on_each_disk = {folder.stat().st_dev: folder for folder in reversed(folders) if folder.is_dir()}
    for folder in on_each_disk.values():
        total, _, free = shutil.disk_usage(folder)
        if free < min(_LOW_BYTES, total * _LOW_SHARE):
            yield Finding(
                "disk",
                f"The disk that holds {folder} is nearly full: {free / 2**20:,.0f} MiB free.",
            )


def undelivered() -> Iterator[Finding]:
    for spool in Home.of_all_servers():
        if count := len(syncing.waiting(spool)):
            yield Finding(
                "spool",
                f"{spool.url} is still to be sent {count} run{'s' * (count != 1)}. Set "
                "UNDETERRED_URL and UNDETERRED_TOKEN, and run: undeterred sync",
            )
