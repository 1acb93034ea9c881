"""Cut a stream of output into the lines that a terminal would be left showing."""

_MAX_LINE_BYTES = 2**16


def split(output: bytes) -> tuple[list[str], bytes]:
    """The finished lines, and the rest, which belongs in front of the next output."""
    *lines, rest = output.split(b"\n")
    rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]
    if len(rest) > _MAX_LINE_BYTES:
        lines, rest = [*lines, rest], b""
    return [as_shown(line) for line in lines], rest


def as_shown(line: bytes) -> str:
    """A progress bar redraws its line after each carriage return; only the last drawing counts."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
