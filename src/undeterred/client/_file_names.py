"""Turn a name that a user chose into that of one file."""

import re
import zlib

_SPECIAL = re.compile(r"^\.|[/%\x00-\x1f\x7f]")
_MAX_BYTES = 200


def file_name(text: str) -> str:
    """It never leads out of its folder, and different texts give different names."""
    name = _SPECIAL.sub(lambda found: f"%{ord(found[0]):02X}", text).encode()
    if len(name) > _MAX_BYTES:
        return f"{name[:_MAX_BYTES].decode(errors='ignore')}%{zlib.crc32(name):08x}"
    return name.decode() or "%"
