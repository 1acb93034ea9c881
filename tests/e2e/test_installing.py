"""The product as a user gets it: installed by pip into an empty environment, far from this tree."""

import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import server_support
from support import Project

pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parents[2]
PAGES = ["/", "/experiments/1", "/trials", "/trials/1", "/compare", "/models", "/slots"]

TRIAL = """
    import importlib.util, sys
    import determined as det
    import undeterred

    assert undeterred.__file__.startswith(sys.prefix), undeterred.__file__
    assert importlib.util.find_spec("torch") is None
    with det.core.init() as context:
        context.train.report_validation_metrics(3, {"validation_error": 0.25})
"""
SCRIPT = """
    import undeterred

    with undeterred.init(project="p", name="script", hparams={"lr": 0.5}) as run:
        run.log({"loss": 0.125}, step=7)
        run.log_image("samples", "black", [[0, 0], [0, 0]])
    (found,) = undeterred.client.find_trials("hparams.lr = 0.5")
    assert (found.id, found.series("loss").value.tolist()) == (run.id, [0.125])
    assert found.image("samples", "black").size == (2, 2)
    assert undeterred.client.get_trial(1).series("validation_error").value.tolist() == [0.25]
"""


def call(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments):
    call(sys.executable, "-m", "pip", "--quiet", *arguments)


@pytest.fixture
def wheel(tmp_path):
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path / "dist", ROOT)
    (built,) = (tmp_path / "dist").iterdir()
    return built


@pytest.fixture
def git_url(tmp_path):
    """Of a repository that holds this tree as it is now, committed or not."""
    repository = tmp_path / "repository.git"
    call("git", "init", "--bare", repository)
    git = ["git", "--git-dir", repository, "--work-tree", ROOT, "-c", "commit.gpgsign=false"]
    call(*git, "add", "--all", cwd=ROOT)
    call(*git, "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Test")
    return f"git+{repository.as_uri()}"


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    kinds = (".py", ".js", ".css", ".svg", ".html", ".typed")
    source = ROOT / "src"
    assert held == {str(p.relative_to(source)) for p in source.rglob("*") if p.suffix in kinds}
    assert held >= {
        "undeterred/py.typed",
        "undeterred/catalog/migrations/versions/0001_first_catalog.py",
        "undeterred/server/templates/base.html",
        "undeterred/compat/shims/determined/__init__.py",
    }
    assert {name.split("/")[0] for name in held} == {"undeterred"}


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_install_without_pytorch_trains_tracks_and_serves(
    source, request, tmp_path, home, monkeypatch
):
    for name in [name for name in os.environ if name.startswith("PYTHON")]:
        monkeypatch.delenv(name)
    venv.create(tmp_path / "env", symlinks=True)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/undeterred"
    locked = ["--constraint", ROOT / "requirements.lock"]
    pip("--python", python, "install", "--no-compile", *locked, request.getfixturevalue(source))

    project = Project(tmp_path / "my code")
    monkeypatch.chdir(project.folder)
    project.write("train.py", TRIAL)
    call(command, "run", project.config(entrypoint="python train.py"), project.folder)
    call(python, project.write("script.py", SCRIPT))

    monkeypatch.setattr(server_support, "COMMAND", [command])
    with server_support.Server(home) as server:

        def fetched(path):
            return server.http.get(path).raise_for_status()

        linked = {
            link for page in PAGES for link in re.findall(r'"(static/[^"]+)"', fetched(page).text)
        }
        static = ROOT / "src/undeterred/server/static"
        own = {f"static/{p.relative_to(static)}": p for p in static.rglob("*") if p.is_file()}
        assert linked and linked <= {*own, "static/plotly.min.js"}
        for name, path in own.items():
            assert fetched(name).content == path.read_bytes()
        assert "plotly.js v" in fetched("static/plotly.min.js").text[:200]

        remote = {"UNDETERRED_URL": server.url, "UNDETERRED_TOKEN": server.token}
        remote["UNDETERRED_HOME"] = str(tmp_path / "elsewhere")
        assert "script" in call(command, "experiment", "list", env=os.environ | remote)
