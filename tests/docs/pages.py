"""The manual as GitHub reads it: pages, with their code blocks, links and anchors."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str
    excuse: str | None  # From `<!-- not run: REASON -->`, just above it.

    @property
    def file_name(self):
        """A block whose first line is such as `# train.py` is a file for the reader to save."""
        named = re.match(r"# (\w+\.(?:py|yaml))\n", self.text)
        return named and named[1]


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        is_index = self.path.name == "README.md" and self.path.parent != ROOT
        return f"{self.path.parent.name}/README.md" if is_index else self.path.name

    @cached_property
    def _tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.path.read_text("utf-8"))

    def _inline(self):
        return [child for token in self._tokens for child in token.children or ()]

    def blocks(self, *languages):
        """Its fenced blocks in these languages, or with none given, all."""
        return [
            Block(token.map[0] + 1, token.info, token.content, _excuse(above))
            for above, token in pairwise([None, *self._tokens])
            if token.type == "fence" and (token.info in languages or not languages)
        ]

    def code_spans(self):
        return [token.content for token in self._inline() if token.type == "code_inline"]

    def links(self):
        targets = (token.attrs.get("href") or token.attrs.get("src") for token in self._inline())
        return [target for target in targets if target]

    def anchors(self):
        titles = Counter(
            re.sub(r"[^\w -]", "", "".join(part.content for part in title.children).lower())
            for opening, title in pairwise(self._tokens)
            if opening.type == "heading_open"
        )
        return {
            title.replace(" ", "-") + (f"-{repeat}" if repeat else "")
            for title, count in titles.items()
            for repeat in range(count)
        }


def _excuse(token):
    found = token and re.fullmatch(r"<!-- not run: (.+?) -->\s*", token.content)
    return found[1] if found else None


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]
