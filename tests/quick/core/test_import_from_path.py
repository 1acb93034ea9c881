import importlib
import sys

import pytest

import undeterred


@pytest.fixture(autouse=True)
def current_code(project, monkeypatch):
    for age in ("new", "old"):
        project.write(f"{age}/sample_model.py", "from sample_parts.layer import AGE")
        project.write(f"{age}/sample_parts/layer.py", f"AGE = {age!r}")
    monkeypatch.syspath_prepend(project.folder / "new")
    yield
    for name in [name for name in sys.modules if name.startswith("sample_")]:
        del sys.modules[name]


def test_the_folder_wins_inside_the_block_and_leaves_no_trace(project):
    new, path = importlib.import_module("sample_model"), list(sys.path)
    with pytest.raises(ZeroDivisionError), undeterred.import_from_path(project.folder / "old"):
        old = importlib.import_module("sample_model")
        raise ZeroDivisionError
    assert (old.AGE, new.AGE) == ("old", "new")
    assert importlib.import_module("sample_model") is new and sys.path == path
    assert not list((project.folder / "old").rglob("__pycache__"))


def test_a_data_folder_does_not_unload_the_library_of_its_name(project):
    project.write("new/sample_library/__init__.py", "")
    for name in ("sample_library", "time", "v1.2"):
        project.write(f"old/{name}/output.txt", "")
    clock = sys.modules["time"]
    with undeterred.import_from_path(project.folder / "old"):
        library = importlib.import_module("sample_library")
        assert sys.modules["time"] is clock
    assert sys.modules["sample_library"] is library
