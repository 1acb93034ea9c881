"""Read what an entrypoint's shell commands and Python modules say that they will do."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath

from undeterred.launch.entrypoint import Entrypoint
from undeterred.storage import snapshot
from undeterred.system.home import Home

_COMMENT = re.compile(r"(^|\s)#.*")
_IMPORT = re.compile(r"^[ \t]*(?:from|import)\s.*", re.MULTILINE)
_CONDITION = re.compile(r"\b(if|elif|while|until)\s[^;]*$")
# After a command: `||` on its line, or a next command that reads or overrules its status.
_HANDLING = re.compile(r"[^\n]*(\|\||[;\n]\s*(true\b|exit 0|[^\n]*(\$\?|PIPESTATUS)))")
_PIPE = re.compile(r"[^\n;]*\|")
_SEQUEL = re.compile(r"[^\n]*(\||[;\n]\s*\S|&\s*wait\b)")


class EntryCode:
    """The entrypoint, the shell scripts that it names, and the modules that those run or import."""

    def __init__(self, home: Home, code: str, entrypoint: str | Sequence[str]) -> None:
        self._home = home
        self._code = code
        self._entrypoint = entrypoint if isinstance(entrypoint, str) else " ".join(entrypoint)
        self._has_no_shell = bool(Entrypoint.parse(entrypoint).python_arguments)

    def calls(self, method: str) -> bool:
        return method in self._methods

    def overlooks(self, script: str, status: int | None) -> bool:
        """Whether a shell goes on from this failure of a script without having looked at it.

        A script with no status was killed, or left by `os._exit`. Only in a pipeline is that
        taken for a failure: elsewhere, `timeout` or `kill` may end one on purpose.
        """
        if self._has_no_shell:
            return False
        text = self._shell_text
        uses = list(re.finditer(rf"(?<![\w-]){re.escape(script)}(?![\w-])", text))
        for use in uses:
            before = text[: use.start()].rpartition("\n")[2]
            if _CONDITION.search(before) or _HANDLING.match(text, use.end()):
                return False
        hiding = _PIPE if status is None else _SEQUEL
        return any(hiding.match(text, use.end()) for use in uses)

    @functools.cached_property
    def _shell_text(self) -> str:
        scripts = self._reached(".sh", self._entrypoint, lambda text: [text])
        return _COMMENT.sub("", "\n".join([self._entrypoint, *scripts])).replace("\\\n", " ")

    @functools.cached_property
    def _methods(self) -> set[str]:
        modules = self._reached(".py", self._shell_text, _IMPORT.findall)
        return set(re.findall(r"\.(\w+)\(", _COMMENT.sub("", "\n".join(modules))))

    def _reached(self, suffix: str, start: str, links: Callable[[str], Iterable[str]]) -> list[str]:
        """Return the text of each file that `start` names, or that such a file's `links` do."""
        unread = dict(snapshot.read(self._home, self._code, lambda path: path.endswith(suffix)))
        reached: list[str] = []
        naming = [start]
        while naming:
            words = set(re.findall(r"[\w-]+(?:\.sh\b)?", naming.pop()))
            for path in [path for path in unread if _name_of(path) in words]:
                reached.append(unread.pop(path).decode(errors="replace"))
                naming.append(" ".join(links(reached[-1])))
        return reached


def _name_of(path: str) -> str:
    file = PurePosixPath(path)
    if file.suffix == ".sh":
        return file.name
    return file.parent.name if file.stem in ("__init__", "__main__") else file.stem
