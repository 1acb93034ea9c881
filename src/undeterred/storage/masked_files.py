"""Mask the files of a trial as they leave the store. Weights are neither searched nor changed."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from undeterred.journal.records import FileDigest
from undeterred.storage import files, private_files
from undeterred.storage.backend import Content, Digests, FileFacts, StoredFile, blocks_of
from undeterred.system.event_framing import framed
from undeterred.system.masking import Masker
from undeterred.system.secret_detection import is_credential_file

BINARY_PATCH = "\nGIT binary patch\n"

# In data, a column named `key` or `token` holds results, so only known secrets are masked there.
_DATA = re.compile(r"\.([ct]sv|jsonl?|ndjson)$", re.IGNORECASE)
_SETTINGS = re.compile(
    r"(conf|cfg|arg[sv]|param|setting|opts|options|(load_|meta)data)[^/]*\.json$"
)
_SPEC = re.compile(r"attempts/\d+/[^/]+\.msgpack$")
_SEARCHED_BYTES = 2**22  # Looking for new secrets is slow.
_HEAD_BYTES = 1024
_MOST_REMEMBERED = 50_000

# The same code lies in every checkpoint and working folder, and hashing it is far faster.
_found_clean: set[tuple[bytes, frozenset[str]]] = set()


class FileMask:
    """Masks files: the `known` secrets in any, and whatever looks like one in code and logs."""

    def __init__(self, known: frozenset[str]) -> None:
        self._known = known

    def shown(self, name: str, file: StoredFile) -> StoredFile | None:
        """Return the file itself, its masked form, or None if it must not leave the store."""
        if ("__pycache__/" in name and name.endswith(".pyc")) or is_credential_file(name, b""):
            return None
        if name.endswith("/") or private_files.NEVER_SEARCHED.search(name):
            return file
        with file.opened() as (size, _, blocks):
            is_small = size <= _SEARCHED_BYTES
            if not (is_small or self._spellings):
                return file
            head = next(blocks, b"")
            if is_credential_file(name, head[:_HEAD_BYTES]):
                return None
            is_text = b"\0" not in head and not head.startswith(pickle.PROTO)
            if not (is_small or is_text or "tfevents" in name):
                return file
            pieces = _pieces(name, itertools.chain([head], blocks), is_whole=is_small)
            for piece in pieces:
                if (masked := self.content(name, piece, is_searched=is_small)) != piece:
                    return None if masked is None else _MaskedFile(self, name, file, is_small)
        return file

    def digests(self, stored: Mapping[str, StoredFile], recorded: Digests) -> dict[str, FileDigest]:
        """Describe a sealed folder as it is shown. A damaged file keeps its hash, and fails it."""
        found = {}
        for name, file in stored.items():
            if (shown := self.shown(name, file)) is not None:
                is_sound_and_masked = shown is not file and _digest(file) == recorded[name]
                found[name] = _digest(shown) if is_sound_and_masked else recorded[name]
        return found

    def content(self, name: str, content: bytes, *, is_searched: bool = True) -> bytes | None:
        """Return a file's content masked, or None for a binary one that masking would damage."""
        if _SPEC.search(name):
            with contextlib.suppress(msgspec.DecodeError):
                spec = msgspec.msgpack.decode(content)
                shown = Masker({}, self._known).value(spec)
                return content if shown == spec else msgspec.msgpack.encode(shown)
        holds_known = any(spelling in content for spelling in self._spellings)
        if "tfevents" in name:
            return b"".join(map(self._event, _records([content]))) if holds_known else content
        if content.startswith(pickle.PROTO):
            return self._starred(content)
        if b"\0" in content[:_HEAD_BYTES]:
            return None if holds_known else content
        is_data = BINARY_PATCH.encode() in content or (
            _DATA.search(name) and not _SETTINGS.search(name)
        )
        if not holds_known and (is_data or not is_searched):
            return content
        if (key := (hashlib.sha256(content).digest(), self._known)) in _found_clean:
            return content
        text = content.decode(errors="surrogateescape")
        if (masked := private_files.masked(name, text, Masker({}, self._known))) == text:
            if len(_found_clean) > _MOST_REMEMBERED:
                _found_clean.clear()
            _found_clean.add(key)
        return masked.encode(errors="surrogateescape")

    def _event(self, record: bytes) -> bytes:
        shown = self._starred(message := record[12:-4])
        return record if shown == message else framed(shown)

    def _starred(self, content: bytes) -> bytes:
        """Pickles and protocol buffers hold each text's length, so a secret gets as many stars."""
        for spelling in self._spellings:
            content = content.replace(spelling, b"*" * len(spelling))
        return content

    @functools.cached_property
    def _spellings(self) -> list[bytes]:
        """Longest first. A password that is an ordinary word is masked only where it is named."""
        masker = Masker({}, self._known)
        texts = {form for text in self._known for form in (text, json.dumps(text)[1:-1])}
        kept = (
            text.encode(errors="surrogateescape") for text in texts if masker.text(text) != text
        )
        return sorted(kept, key=len, reverse=True)


@dataclasses.dataclass(frozen=True)
class _MaskedFile:
    mask: FileMask
    name: str
    file: StoredFile
    is_small: bool
    path = None

    def facts(self) -> FileFacts:
        return self.file.facts()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Content]:
        """Its size is sent before its content, so all of it is masked first."""
        with tempfile.SpooledTemporaryFile(_SEARCHED_BYTES) as spool:
            for piece in _pieces(self.name, blocks_of(self.file), is_whole=self.is_small):
                spool.write(self.mask.content(self.name, piece, is_searched=self.is_small) or b"")
            size = spool.tell()
            spool.seek(0)
            yield Content(size, self.facts(), files.blocks_of(spool))


def _pieces(name: str, blocks: Iterable[bytes], *, is_whole: bool) -> Iterator[bytes]:
    """Cut a file's content where no secret is cut in two."""
    if is_whole:
        yield b"".join(blocks)
    elif "tfevents" in name:
        yield from _records(blocks)
    else:
        rest = b""
        for block in blocks:
            end = block.rfind(b"\n") + 1 or block.rfind(b" ") + 1 or len(block)
            yield rest + block[:end]
            rest = block[end:]
        yield rest


def _records(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The records of an event file, of which the last may be torn."""
    held = bytearray()
    for block in blocks:
        held += block
        while len(held) >= (size := 16 + int.from_bytes(held[:8], "little")):
            yield bytes(held[:size])
            del held[:size]
    yield bytes(held)


def _digest(file: StoredFile) -> FileDigest:
    with file.opened() as content:
        return FileDigest(content.size, files.hash_of(content.blocks))
