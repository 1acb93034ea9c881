"""Run the manual's code. Each page starts from the folder and store that the quick start leaves."""

import re
import shutil

import pytest
from docs.pages import PAGES, ROOT, Page
from docs.reader import follow

from docs import command_line
from undeterred import client
from undeterred.config import load_config, load_site
from undeterred.errors import InvalidConfigurationException

QUICK_START = Page(ROOT / "docs/quickstart.md")
FOR_SHOW = {"text", "json", "ini", "nginx"}


def has_something_to_run(page):
    shell = page.blocks(*command_line.SHELLS)
    commands = (words for block in shell for words in command_line.shell_commands(block))
    return bool(page.blocks("python")) or any(map(command_line.is_ours, commands))


@pytest.fixture(scope="session")
def quick_start(tmp_path_factory):
    root = tmp_path_factory.mktemp("quick start")
    (root / "circle").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNDETERRED_SLOTS", str(root / "slots"))
        for name in ("UNDETERRED_URL", "UNDETERRED_DATABASE", "UNDETERRED_ATTEMPT"):
            patch.delenv(name, raising=False)
        follow(QUICK_START, root / "circle", root / "store", train=True)
    return root


@pytest.fixture
def folder(quick_start, home, tmp_path):
    shutil.copytree(quick_start / "store", home, symlinks=True)
    copy = shutil.copytree(quick_start / "circle", tmp_path / "circle")
    (copy / "examples").symlink_to(ROOT / "examples")
    return copy


@pytest.mark.heavy
def test_the_quick_start_leaves_what_it_says(folder):
    single, search, script = client.list_experiments()
    assert [trial.id for trial in single.list_trials()] == [1]
    assert client.get_trial(1).series("accuracy").value[-1] > 0.85
    assert [len(ids) for ids in client.get_trial(1).splits().values()] == [800, 200]
    lengths = [len(trial.series("loss", "training")) for trial in search.list_trials()]
    assert (len(lengths), max(lengths)) == (8, 100)
    assert len(script.list_trials()[0].series("loss")) == 100


@pytest.mark.heavy
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != QUICK_START and has_something_to_run(page)], ids=str
)
def test_a_page_can_be_followed(page, folder, home):
    follow(page, folder, home)


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(block):
        path = tmp_path / "block.yaml"
        if block.file_name == "site.yaml":
            path.write_text(block.text)
            with monkeypatch.context() as patch:
                patch.setenv("UNDETERRED_SITE", str(path))
                load_site()
            return
        is_whole = re.search(r"^searcher:", block.text, re.MULTILINE)
        path.write_text(block.text + ("" if is_whole else "searcher: {name: single, metric: m}"))
        assert load_config(path).warnings == ()

    return load


def parse_commands(page):
    for block in page.blocks(*command_line.SHELLS):
        for words in filter(command_line.is_ours, command_line.shell_commands(block)):
            command_line.parse(words[1:])
    for span in page.code_spans():
        if span.startswith(("undeterred ", "det ")):
            command_line.check_mention(span)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_configs_load_and_commands_parse(page, load):
    for block in page.blocks("yaml"):
        load(block)
    for block in page.blocks("python"):
        compile(block.text, page.path, "exec")
    parse_commands(page)
    languages = {block.language for block in page.blocks()}
    assert languages <= {"python", "yaml", *command_line.SHELLS, *FOR_SHOW}


def test_few_blocks_are_excused():
    excuses = [block.excuse for page in PAGES for block in page.blocks() if block.excuse]
    assert len(excuses) <= 3, excuses


@pytest.fixture
def written(tmp_path):
    def written(text):
        (tmp_path / "page.md").write_text(text)
        return Page(tmp_path / "page.md")

    return written


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("max_restart: 1", "did you mean max_restarts"),
        ("searcher: {name: random, metric: m}", "max_trials"),
        ("# site.yaml\nslots_per_user: 0", "site file"),
    ],
)
def test_a_wrong_config_is_caught(written, load, text, complaint):
    (block,) = written(f"- In a list:\n\n```yaml\n{text}\n```").blocks("yaml")
    with pytest.raises(InvalidConfigurationException, match=complaint):
        load(block)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nundeterred trial lgos 1\n```", "no command 'lgos'"),
        ("```sh\ncd x && A=b det e ls --every | less\n```", "--every"),
        ("```console\n$ undeterred trial logs \\\n  one\noutput\n```", "one"),
        ("Run `undeterred run --detached`.", "--detached"),
    ],
)
def test_a_wrong_command_is_caught(written, text, complaint):
    with pytest.raises(Exception, match=complaint):
        parse_commands(written(text))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("python", "client.get_trial(1).series('los')", "los"),
        ("python", "raise SystemExit(0)", "SystemExit"),
        ("sh", "undeterred trial logs 99", "99"),
        ("sh", "undeterred run missing.yaml", "no missing.yaml"),
    ],
)
def test_an_example_that_fails_is_caught(written, folder, home, language, text, complaint):
    page = written(
        "```python\nfrom undeterred import client\n```\n"
        "<!-- not run: it divides by zero -->\n```python\n1 / 0\n```\n"
        f"```{language}\n{text}\n```"
    )
    with pytest.raises(AssertionError, match=f"page.md:8: .*{complaint}"):
        follow(page, folder, home)
