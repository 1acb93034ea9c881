"""Undeterred on the oldest Pythons that it supports, and on Windows, which it does not."""

import io
import subprocess
import sys
import tarfile

import pytest

from undeterred.storage import files


def on_windows(code):
    pretence = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None\n"
    return subprocess.run([sys.executable, "-c", pretence + code], capture_output=True, text=True)


@pytest.mark.parametrize("code", ["import undeterred", "from undeterred.cli import main"])
def test_windows_gets_one_line_that_points_to_wsl(code):
    done = on_windows(code)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "WSL" in line) == (1, True)


def test_a_script_on_windows_can_do_without_tracking():
    done = on_windows("try: import undeterred\nexcept ImportError: 1 / 0")
    assert done.stderr.splitlines()[-1].startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("../out", tarfile.REGTYPE), ("link/out", tarfile.REGTYPE)),
        *(("a", tarfile.SYMTYPE), ("a", tarfile.LNKTYPE), ("a", tarfile.FIFOTYPE)),
    ],
)
def test_unpacking_is_safe_without_the_filters_of_newer_pythons(tmp_path, name, kind):
    (target := tmp_path / "target").mkdir()
    (target / "link").symlink_to(tmp_path)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo(name)
        member.type = kind
        tar.addfile(member)
    packed.seek(0)
    with tarfile.open(fileobj=packed) as tar, pytest.raises(tarfile.ReadError):
        files.unpack(tar, target)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["link", "target"]
