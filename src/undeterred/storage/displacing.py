"""Keep a new trial, attempt or experiment out of a folder that an earlier one left.

Folders are named by ids, and a catalog that was restored or replaced gives ids out again.
"""

import itertools
import os
from pathlib import Path

from undeterred.system.disk import sync_path, writing_to


def vacate(folder: Path) -> None:
    """Rename whatever is at this path. It stays beside it, where `doctor` finds it.

    Folders are named by ids, and a catalog that was restored or replaced gives ids out again.
    """
    if not os.path.lexists(folder):
        return
    names = (folder.with_name(f"{folder.name}{DISPLACED_MARK}{n}") for n in itertools.count(1))
    target = next(name for name in names if not os.path.lexists(name))
    with writing_to(folder.parent):
        folder.rename(target)
        sync_path(folder.parent)
    logger.warning(
        "%s held files that the catalog does not know, as happens after it is restored from a "
        "backup. They are now in %s.",
        folder,
        target,
    )
