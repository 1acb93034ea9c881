"""An attempt's folder for what is on its way to or from a bucket. It goes when the attempt ends."""

import os
from pathlib import Path

from undeterred.system.disk import writing_to


def staging_in(attempt_folder: Path) -> Path:
    """Return the folder for files on their way to or from a bucket. It goes with the attempt."""
    return attempt_folder / "staging"


def stage(staging: Path, name: str, location: str) -> Path:
    """Make a folder, and a note of where it is going, so that half an upload can be found."""
    with writing_to(staging):
        (staging / name).mkdir(parents=True)
        with (staging / _STAGING_NOTES).open("ab") as notes:
            notes.write(os.fsencode(location) + b"\0")
    return staging / name


def staged_for(staging: Path) -> set[str]:
    """The location of everything that was begun, whether or not it was then recorded."""
    try:
        # A note that was cut short would name something else, so only whole ones count.
        *notes, _ = (staging / _STAGING_NOTES).read_bytes().split(b"\0")
    except OSError:
        return set()
    return set(map(os.fsdecode, notes))
