"""Store a named file or object with a trial, or record where one lies."""

import logging
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undeterred.journal import records
from undeterred.journal.records import ArtifactKind
from undeterred.link.base import Link
from undeterred.storage import files
from undeterred.system.disk import writing_to
from undeterred.system.masking import without_credentials
from undeterred.tracking import settings
from undeterred.tracking.objects import FORMATS
from undeterred.tracking.sources import Source

logger = logging.getLogger(__name__)

Metadata = Mapping[str, Any] | None

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_BY_HAND = "Nothing is pickled: write it to a file yourself, as with torch.save, and pass the path."


def save(
    link: Link, name: str, value: Any, metadata: Metadata = None, delete_after_upload: bool = False
) -> None:
    """Store an artifact in place of any earlier one of its name. It is durable on return."""
    metadata = _checked(name, metadata)
    if isinstance(value, str) and is_url(value):
        refer(link, name, value, metadata)
    elif isinstance(value, str | os.PathLike):
        _save_files(link, name, Source(os.fsdecode(value), link), metadata, delete_after_upload)
        return
    else:
        _save_object(link, name, value, metadata)
    if delete_after_upload:
        logger.warning("delete_after_upload has no effect: artifact %r is not a local file.", name)


def refer(
    link: Link,
    name: str,
    location: "str | os.PathLike[str]",
    metadata: Metadata = None,
    *,
    automatic: bool = False,
) -> None:
    """Record a path or URL that the store does not own, without looking at what is there."""
    metadata = _checked(name, metadata)
    given = os.fsdecode(location)
    place = without_credentials(given) if is_url(given) else str(Path(given).absolute())
    if is_url(given) and place != given:
        logger.warning("Recorded %s without the parts that could hold a credential.", place)
    if not files.is_utf8(place):
        raise ValueError(f"Cannot refer to {place!r}: it is not UTF-8.")
    kind = ArtifactKind.REFERENCE.value
    link.append(records.ArtifactSaved(name, kind, time.time(), place, {}, metadata, automatic))


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def _save_files(
    link: Link, name: str, source: Source, metadata: dict[str, Any], then_delete: bool
) -> None:
    if then_delete:
        source.require_deletable()
    with link.saving_artifact(name, source.kind.value, metadata) as folder, writing_to(folder):
        source.copy_to(folder)
    if then_delete:
        source.delete()


def _save_object(link: Link, name: str, value: Any, metadata: dict[str, Any]) -> None:
    refusal = f"Cannot store this {type(value).__name__} as artifact {name!r}"
    kind = next((kind for kind, form in FORMATS.items() if form.fits(value)), None)
    if kind is None:
        raise TypeError(f"{refusal}. {_BY_HAND}")
    with link.saving_artifact(name, kind.value, metadata) as folder, writing_to(folder):
        try:
            FORMATS[kind].write(value, folder)
        except TypeError as reason:
            raise TypeError(f"{refusal}: {reason}. {_BY_HAND}") from None


def _checked(name: str, metadata: Metadata) -> dict[str, Any]:
    """Check an artifact's name, which is only a key and so may hold slashes and dots."""
    if not isinstance(name, str) or not name or not files.is_utf8(name):
        raise ValueError(f"An artifact's name must be UTF-8 text, and not empty, unlike {name!r}.")
    try:
        return {} if metadata is None else settings.as_dict(metadata)
    except TypeError:
        raise TypeError(f"metadata must be a dict, not a {type(metadata).__name__}.") from None
