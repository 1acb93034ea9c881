"""Mask a record on its way into a journal, so that no caller has to remember to."""

from typing import Any

import msgspec

from undeterred.journal import notes, records
from undeterred.system.masking import Masker, remembered

# The field of each kind of record that holds the user's own values.
_FIELDS = {
    records.ArtifactSaved: "metadata",
    records.CheckpointSaved: "metadata",
    records.Ended: "error",
    records.Hparams: "values",
    records.Labels: "labels",
    records.Metadata: "values",
    records.Status: "text",
}

_masker = Masker()
_told_to_node: frozenset[str] = frozenset()


def masked(record: records.Record) -> records.Record:
    """Return a record without secrets. A managed trial's node is told of any that are new."""
    global _told_to_node
    changes = _masked_fields(record)
    if (secrets := remembered()) is not _told_to_node:
        notes.leave_secrets(secrets - _told_to_node)
        _told_to_node = secrets
    return msgspec.structs.replace(record, **changes) if changes else record


def _masked_fields(record: records.Record) -> dict[str, Any]:
    match record:
        case records.LogLines():
            lines = _masker.lines(record.lines)
            return {} if lines is record.lines else {"lines": lines}
        case records.Report() if not {float, int}.issuperset(map(type, record.metrics.values())):
            return {"metrics": _masker.value(record.metrics)}
        case records.Media(kind=records.MediaKind.TABLE | records.MediaKind.FIGURE):
            return {"data": _masker.data(record.data)}
        case records.Provenance() if "git" not in record.values:  # It says if it was masked.
            return {"values": _masker.value(record.values)}
    field = _FIELDS.get(type(record))
    return {field: _masker.value(getattr(record, field))} if field else {}
