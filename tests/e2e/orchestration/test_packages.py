import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support import Project, printed, undeterred

from undeterred import client
from undeterred.catalog.store import Store
from undeterred.orchestration.host.packages import _INSTALLS_LOCAL_CODE, _hook_inputs
from undeterred.tracking.capture.facts import installed

OUR_PACKAGES = Path(sysconfig.get_path("purelib"))
TWO_TRIALS = {"name": "random", "max_trials": 2}


def wheel(folder, name, version):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"VERSION = '{version}'")
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{info}/RECORD", "")


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """A folder of wheels, which is all that pip may look at."""
    for version in ("1.0", "2.0"):
        wheel(tmp_path, "pinned", version)
    wheel(tmp_path, "iniconfig", "99.0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))


def installs(trial_id):
    return sum("Successfully installed" in line for line in printed(trial_id))


def test_two_experiments_at_once_each_see_their_own_pin_and_install_it_once(tmp_path):
    before = installed([OUR_PACKAGES])
    projects, started = {}, []
    for version, install in (("1.0", "pip install --user"), ("2.0", "python3 -m pip install")):
        projects[version] = project = Project(tmp_path / f"code {version}")
        project.write("requirements.txt", f"pinned=={version}\niniconfig==99.0\n")
        project.write("startup-hook.sh", f"{install} -r requirements.txt\nexport HOOKED=yes\n")
        project.write(
            "show.py",
            """
            import os, iniconfig, pinned, determined.core
            print(pinned.VERSION, iniconfig.VERSION, os.environ["HOOKED"])
            determined.core.init().train.report_validation_metrics(1, {"validation_error": 1})
            """,
        )
        started.append(
            project.start(name=version, entrypoint="python show.py", searcher=TWO_TRIALS)
        )
    assert [process.wait() for process in started] == [0, 0]

    for experiment in client.list_experiments():
        first, second = (trial.id for trial in experiment.list_trials())
        assert printed(first)[-1] == printed(second)[-1] == f"{experiment.name} 99.0 yes"
        assert (installs(first), len(printed(second))) == (1, 1)
        packages = Store().attempts.of_trial(second)[0].packages
        assert (packages["pinned"], packages["numpy"]) == (experiment.name, before["numpy"])
    assert installed([OUR_PACKAGES]) == before

    project.write("show.py", "import pinned; print(pinned.VERSION)")
    project.run(entrypoint="python show.py")
    assert printed(5) == ["2.0"]
    project.write("requirements.txt", "pinned==1.0")
    project.run(entrypoint="python show.py")
    assert (installs(6), printed(6)[-1]) == (1, "1.0")
    for project in projects.values():
        project.close()


def test_an_environment_that_an_earlier_release_cached_is_used_and_installs_nothing(project, home):
    project.write("startup-hook.sh", "pip install pinned==1.0\n")
    project.write("show.py", "import pinned; print(pinned.VERSION)")
    project.run(entrypoint="python show.py")
    (pth,) = home.glob("environments/*/lib/*/site-packages/_layer.pth")
    current = pth.read_text()
    pth.write_text(current.replace("launch.pip_guard", "launch._pip_guard"))
    assert pth.read_text() != current

    project.run(entrypoint="python show.py")
    assert [row.text for row in Store().results.logs(2)] == ["1.0"]
    assert pth.read_text() == current


def test_an_editable_install_stays_with_its_experiment(project):
    project.write("startup-hook.sh", "pip install -q --no-build-isolation -e ./lib\n")
    project.write(
        "lib/pyproject.toml",
        """
        build-system = {requires = ["hatchling"], build-backend = "hatchling.build"}
        project = {name = "mylib", version = "1"}
        """,
    )
    for number in (1, 2):
        project.write("lib/mylib/__init__.py", f"print('edition {number}')")
        project.run(entrypoint="python -c 'import mylib'")
        assert printed(number) == [f"edition {number}"]


def test_a_failing_hook_ends_a_search_after_one_try(project, tmp_path):
    project.write("startup-hook.sh", f"echo tried >> '{tmp_path}/tries'\npip install absent==7\n")
    result = project.run(searcher={"name": "random", "max_trials": 9}, max_restarts=5, check=False)
    assert (tmp_path / "tries").read_text() == "tried\n"
    assert "No matching distribution found for absent==7" in result.stderr
    assert client.get_experiment(1).state is client.ExperimentState.ERROR


def test_each_attempt_runs_the_hook_as_if_in_a_new_container(project, tmp_path):
    project.write(
        "startup-hook.sh",
        f"""
        mkdir made_by_hook
        export PYTHONPATH=$PWD/src
        pip install -q late || cp '{tmp_path}'/held/* '{tmp_path}'
        pip install -q --target deps pinned
        """,
    )
    (tmp_path / "held").mkdir()
    wheel(tmp_path / "held", "late", "1.0")
    project.write(
        "show.py",
        """
        import os, determined, late
        print(os.path.exists("deps/pinned.py"), "/shims/" in determined.__file__)
        open("result.txt", "w").close()
        """,
    )
    project.run(entrypoint="python show.py", max_restarts=1)
    assert (client.get_trial(1).restarts, printed(1)) == (1, ["True True"])
    assert "result.txt" in undeterred("trial", "files", 1).stdout


def test_a_hook_that_exits_has_not_trained_anything(project):
    project.write("startup-hook.sh", "exit 0\n")
    assert "startup hook" in project.run(check=False).stderr
    assert client.get_trial(1).state is client.TrialState.ERROR


def test_environment_python_picks_another_environment_and_its_commands(project, tmp_path):
    other = tmp_path / "other env"
    venv.create(other, symlinks=True)
    (site,) = other.glob("lib/*/site-packages")
    (site / "only_here.py").write_text("print('found')")
    # Our own dependencies, which pip would otherwise have to download.
    (site / "ours.pth").write_text(str(OUR_PACKAGES))
    (other / "bin/tool").write_text(f"#!{sys.executable}\nimport only_here")
    before = sorted(other.rglob("*.py"))
    project.write(
        "mine.py",
        """
        import only_here, subprocess
        from undeterred.harness.noop import NoOpTrial
        subprocess.run(["tool"], check=True)
        """,
    )
    project.run(entrypoint="mine:NoOpTrial", environment={"python": "../other env"})
    assert printed(1) == ["found", "found"]
    assert sorted(other.rglob("*.py")) == before
    result = project.run(environment={"python": "nowhere"}, check=False)
    assert "nowhere is neither a Python interpreter" in result.stderr


@pytest.mark.parametrize(
    "text, is_local",
    [
        ("set -e\npip install a==1 -r reqs/base.txt --index-url https://host/simple/", False),
        ("pip install git+https://host/a/b.git", False),
        ("pip install -e .", True),
        ("pip install -q . --no-deps", True),
        ("(cd lib; pip install .)", True),
        ("pip install -qe lib", True),
        ('pip install "$(pwd)"', True),
        ("pip3 install a \\\n  '.[extra]'", True),
        ("python -m pip install libs/mine", True),
        ("numpy\n-e ./lib", True),
    ],
)
def test_installs_from_a_folder_are_recognised(text, is_local):
    assert bool(_INSTALLS_LOCAL_CODE.search(text.encode())) == is_local


def test_an_environment_is_keyed_on_the_files_that_its_hook_leads_to():
    files = {
        "startup-hook.sh": b"bash ci/install.sh",
        "ci/install.sh": b"pip install -r pins.txt",
        "ci/pins.txt": b"a==1",
        "docs/requirements-dev.txt": b"",
        "train.py": b"",
    }
    assert _hook_inputs(files).keys() == files.keys() - {"train.py"}
