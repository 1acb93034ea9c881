"""Carry letters over the shared disk, in order and each once. A letter is a numbered file."""

import collections
from pathlib import Path

import msgspec

from undeterred.link.watching import Watch, publish

# The sender of one empty letter, which a job's script leaves as it exits.
SCRIPT = "script"


class Letter(msgspec.Struct, frozen=True):
    messages: list[bytes] = []
    # The traceback with which an agent has ended.
    failure: str | None = None


def orders_folder(allocation: Path, node: int) -> Path:
    return allocation / f"orders-{node}"


def reports_folder(allocation: Path) -> Path:
    return allocation / "reports"


def letter_path(folder: Path, sender: str, number: int) -> Path:
    return folder / f"{sender}.{number}"


class Sender:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._sent = 0

    def post(self, letter: Letter) -> None:
        publish(letter_path(self._folder, self._name, self._sent), msgspec.msgpack.encode(letter))
        self._sent += 1


class Mailbox(Watch):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._taken: collections.Counter[str] = collections.Counter()

    def collect(self) -> list[tuple[str, Letter]]:
        """With the sender of each. A listing may miss a letter, and then the later ones wait."""
        names, letters = set(self.look()), []
        for sender in sorted({name.partition(".")[0] for name in names}):
            while (path := letter_path(self._folder, sender, self._taken[sender])).name in names:
                content = path.read_bytes()
                letter = msgspec.msgpack.decode(content, type=Letter) if content else Letter()
                letters.append((sender, letter))
                path.unlink()
                self._taken[sender] += 1
        return letters
