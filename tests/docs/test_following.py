"""Run the manual's code. Each page starts from the folder and store that the quick start leaves."""

import shutil

import pytest
from docs.command_line import SHELLS, is_ours, shell_commands
from docs.pages import PAGES, ROOT, Page
from docs.reader import follow
from filelock import FileLock

from undeterred import client

pytestmark = pytest.mark.timeout(400)

QUICK_START = Page(ROOT / "docs/guide/quickstart.md")


def has_something_to_run(page):
    commands = (words for block in page.blocks(*SHELLS) for words in shell_commands(block))
    return bool(page.blocks("python")) or any(map(is_ours, commands))


@pytest.fixture(scope="session")
def quick_start(tmp_path_factory, worker_id):
    """Followed once, however many workers share the tests."""
    own = tmp_path_factory.getbasetemp()
    root = (own if worker_id == "master" else own.parent) / "quick start"
    with FileLock(root.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
        if not (root / "followed").exists():
            (root / "circle").mkdir(parents=True)
            patch.setenv("UNDETERRED_SLOTS", str(root / "slots"))
            for name in ("UNDETERRED_URL", "UNDETERRED_DATABASE", "UNDETERRED_ATTEMPT"):
                patch.delenv(name, raising=False)
            follow(QUICK_START, root / "circle", root / "store", run_configs=True)
            (root / "followed").touch()
    return root


@pytest.fixture
def folder(quick_start, home, tmp_path):
    shutil.copytree(quick_start / "store", home, symlinks=True)
    return shutil.copytree(quick_start / "circle", tmp_path / "circle")


def test_the_quick_start_leaves_what_it_says(folder):
    single, search, script = client.list_experiments()
    assert [trial.id for trial in single.list_trials()] == [1]
    assert client.get_trial(1).series("accuracy").value[-1] > 0.85
    assert [len(ids) for ids in client.get_trial(1).splits().values()] == [800, 200]
    lengths = [len(trial.series("loss", "training")) for trial in search.list_trials()]
    assert (len(lengths), max(lengths)) == (8, 100)
    assert len(script.list_trials()[0].series("loss")) == 100


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != QUICK_START and has_something_to_run(page)], ids=str
)
def test_a_page_can_be_followed(page, folder, home):
    if any("examples/" in block.text for block in page.blocks(*SHELLS)):
        (folder / "examples").symlink_to(ROOT / "examples")
    follow(page, folder, home)


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("python", "client.get_trial(1).series('los')", "los"),
        ("python", "raise SystemExit(0)", "SystemExit"),
        ("sh", "undeterred trial logs 99", "99"),
        ("sh", "undeterred trial fork 98", "98"),
        ("sh", "undeterred run missing.yaml", "missing.yaml"),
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
