"""Every link leads somewhere, and every page and command can be found."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from docs.pages import PAGES, ROOT, Page

from docs import command_line


def broken_links(page):
    for link in page.links():
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.path.parent / unquote(url.path) if url.path else page.path
        if not target.exists() or (url.fragment and url.fragment not in Page(target).anchors()):
            yield link


@pytest.mark.parametrize("page", [*PAGES, Page(ROOT / "CONTRIBUTING.md")], ids=str)
def test_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_caught(tmp_path):
    (tmp_path / "other.md").write_text("# A `b_c`, d\n## Twice\n## Twice\n```sh\n# Comment\n```")
    (tmp_path / "page.md").write_text(
        "# Here\n[a](#here) [b](other.md#a-b_c-d) [c](other.md#twice-1) [d](https://a.example)\n\n"
        "| Table |\n|---|\n| [e](#there) [f](other.md#comment) [g](gone.md) ![h](gone.png) |"
    )
    broken = ["#there", "other.md#comment", "gone.md", "gone.png"]
    assert list(broken_links(Page(tmp_path / "page.md"))) == broken


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {ROOT / urlsplit(link).path for link in readme.links()}
    assert [str(page) for page in others if page.path not in linked] == []


def test_pages_that_the_source_cites_exist():
    sources = (path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    cited = {name for source in sources for name in re.findall(r"docs/[\w/-]+\.md", source)}
    assert cited
    assert [name for name in cited if not (ROOT / name).exists()] == []


def undescribed_commands(reference):
    """A row may stand for several, as in `experiment archive ID`, `unarchive ID`."""
    cells = re.findall(r"^\| (`.*?) \| ", reference, re.MULTILINE)
    rows = [set(re.findall(r"[\w-]+", cell)) for cell in cells]
    names = command_line.commands()
    return [name for name in names if not any(row >= set(name.split()) for row in rows)]


def test_the_reference_names_every_command_and_no_option_that_none_takes():
    reference = (ROOT / "docs/commands.md").read_text("utf-8")
    assert undescribed_commands(reference) == []
    assert undescribed_commands(reference.replace("`trial logs ID`", "`trial`")) == ["trial logs"]
    commands = [command_line.PROGRAM, *command_line.commands().values()]
    taken = {name for command in commands for option in command.params for name in option.opts}
    assert set(command_line.options_in(reference)) - taken == {"--help"}
