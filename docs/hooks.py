"""MkDocs hooks that let one Markdown file read well both on GitHub and in the site."""

import posixpath
import re


def on_page_markdown(markdown, page, **_):
    def name_outside_file(link):
        """The site holds only docs/, so a link to the rest of the repository becomes its path."""
        path = posixpath.normpath(posixpath.join("docs", page.file.src_uri, "..", link["target"]))
        if path.startswith("docs/"):
            return link[0]
        return link["text"] if link["text"] == f"`{path}`" else f"{link['text']} (`{path}`)"

    def unescape_bars(row):
        """GitHub needs a backslash before a bar in a table's code, and MkDocs would show it."""
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    markdown = re.sub(r"\[(?P<text>[^]]*)]\((?P<target>\.\./[^)]*)\)", name_outside_file, markdown)
    return re.sub(r"(?m)^\|.*", unescape_bars, markdown)
