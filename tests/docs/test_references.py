"""Every link leads somewhere, and every page and command can be found."""

import re
import runpy
from urllib.parse import unquote, urlsplit

import pytest
from docs.command_line import PROGRAM, commands, options_in, options_of
from docs.pages import PAGES, ROOT, Page

from undeterred.system.secrets import Secrets

PACKAGE = ROOT / "src/undeterred"
SOURCE = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
REFERENCE = (ROOT / "docs/reference/command-options.md").read_text("utf-8")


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


def test_every_page_is_in_an_index():
    indexes = [page for page in PAGES if page.path.name == "README.md"]
    linked = {
        (index.path.parent / urlsplit(link).path).resolve()
        for index in indexes
        for link in index.links()
    }
    assert [str(page) for page in PAGES[1:] if page.path.resolve() not in linked] == []


def test_the_generated_pages_are_current():
    files = runpy.run_path(str(ROOT / "docs/generate.py"))["generated_files"]()
    stale = [path.name for path, text in files.items() if path.read_text("utf-8") != text]
    assert stale == [], "run `python docs/generate.py`"


def test_pages_that_the_source_cites_exist():
    cited = set(re.findall(r"docs/[\w/-]+\.md", SOURCE))
    assert cited
    assert [name for name in cited if not (ROOT / name).exists()] == []


def missing_paths(page):
    """The modules and folders that a page names, by their paths in the package, that are gone."""
    paths = [span for span in page.code_spans() if re.fullmatch(r"[\w/]+(\.py|/)", span)]
    return [path for path in paths if not (PACKAGE / path).exists()]


@pytest.mark.parametrize("name", ["architecture.md", "design.md"])
def test_source_paths_that_the_internals_name_exist(name):
    assert missing_paths(Page(ROOT / "docs/internals" / name)) == []


def test_a_missing_source_path_is_caught(written):
    page = written("`errors.py`, `catalog/`, `catalog/gone.py`, `gone/` and `Link`")
    assert missing_paths(page) == ["catalog/gone.py", "gone/"]


def test_the_architecture_names_every_package():
    named = Page(ROOT / "docs/internals/architecture.md").code_spans()
    packages = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert [name for name in packages if name not in named] == []


def test_the_variables_that_pages_name_are_ones_that_the_source_reads():
    variable = re.compile(r"\bUNDETERRED_[A-Z_]+")
    manual = "".join(page.path.read_text("utf-8") for page in PAGES)
    tools = "".join(path.read_text("utf-8") for path in (ROOT / "tests").glob("*.py"))
    # A secret's variable is named after its setting.
    masked = {"hyperparameters": {"hf_token": "********"}, "data": {"api_key": "********"}}
    read = {*variable.findall(SOURCE + tools), *Secrets().missing(masked).values()}
    assert set(variable.findall(manual)) - read == set()


def gaps(reference):
    """The commands that have no section, and the options that their sections leave out."""
    sections = dict(re.findall(r"^#+ `(.*?)`$(.*?)(?=^#|\Z)", reference, re.MULTILINE | re.DOTALL))
    for name, command in commands().items():
        if name not in sections:
            yield name
            continue
        named = set(options_in(sections[name]))
        for option in command.params:
            if option.opts[0].startswith("-") and not named & set(option.opts):
                yield f"{name} {option.opts[0]}"


def test_the_reference_has_every_command_and_every_option():
    assert list(gaps(REFERENCE)) == []


def test_a_gap_in_the_reference_is_caught():
    changed = REFERENCE.replace("`trial splits`", "`trial`").replace("`--repair`", "")
    assert set(gaps(changed)) == {"doctor --repair", "trial splits"}


def test_the_reference_names_no_option_that_no_command_takes():
    taken = set().union(*map(options_of, [PROGRAM, *commands().values()]))
    rules = (ROOT / "docs/reference/commands.md").read_text("utf-8")
    assert set(options_in(REFERENCE + rules)) - taken == set()
