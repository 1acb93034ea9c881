"""The recorded patch, applied to a fresh clone, gives the working tree's bytes and modes."""

import os
import subprocess
import sys

import pytest
from support import wait_until
from typer.testing import CliRunner

import undeterred
from undeterred import client
from undeterred.cli.provenance import app
from undeterred.system.masking import MASK, Masker
from undeterred.tracking.capture import git as repositories

SCRIPT = b"import helper, undeterred\nundeterred.init(capture={'resources': False}).close()\n"
SETTINGS = """
[diff]
noprefix = true
external = false
relative = true
context = 0
ignoreSubmodules = all
[diff "shout"]
textconv = tr a-z A-Z <
[color]
ui = always
[status]
showUntrackedFiles = all
[apply]
whitespace = fix
"""


def git(folder, *arguments, **options):
    who = ["-c", "user.name=A", "-c", "user.email=a@b.invalid", "-c", "protocol.file.allow=always"]
    command = ["git", "-C", folder, *who, *arguments]
    return subprocess.check_output(command, **options)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def repository(folder, files, *submodules):
    write(folder, files)
    git(folder, "init", "-q")
    for submodule in submodules:
        git(folder, "submodule", "-q", "add", submodule)
    git(folder, "submodule", "-q", "update", "--init", "--recursive") if submodules else None
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "First")
    return folder


def files_of(folder, *, of_git=False):
    paths = (path for path in folder.rglob("*") if (".git" in path.parts) == of_git)
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else (path.read_bytes(), os.access(path, os.X_OK))
        )
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def restored(source, clone, patch):
    git(source.parent, "clone", "-q", "--recurse-submodules", source, clone)
    git(clone, "apply", "--whitespace=nowarn", input=patch)
    return files_of(clone)


def test_every_kind_of_change_is_restored_whatever_the_users_settings(tmp_path, monkeypatch):
    odd = os.fsdecode(b'odd "\xe9\n\\ *.txt')
    inner = repository(tmp_path / "inner", {"deep.py": b"DEPTH = 1\n"})
    library = repository(tmp_path / "library", {"net.py": b"W = 16\n", "old.py": b"x\n"}, inner)
    committed = {
        ".gitattributes": b"*.txt diff=shout\n*.cfg text=auto\n",
        **dict.fromkeys(
            ("staged.txt", "both.txt", "gone", "run.sh", "local", "a.cfg", odd), b"1\n"
        ),
        **dict.fromkeys(("now-a-folder", "now-a-link", "was/a-folder", "touched"), b"one\n"),
        "moved.txt": b"line\n" * 20,
        "crlf.txt": b"a\r\nb\r\n",
        "latin.py": b"# caf\xe9\n",
        "weights.bin": bytes(range(256)),
        "late-nul": b"x\n" * 5000 + b"\0",
    }
    folder = repository(tmp_path / "project", committed, library)
    write(folder, {"staged.txt": b"2\n", "both.txt": b"2\n", "empty": b"", "new.bin": b"\0\1"})
    git(folder, "add", "-A")
    git(folder, "mv", "moved.txt", "déplacé.txt")
    git(folder, "update-index", "--assume-unchanged", "local")
    git(folder, "submodule", "-q", "add", inner, "added")
    for name in ("gone", "now-a-folder", "now-a-link", "was/a-folder"):
        (folder / name).unlink()
    (folder / "was").rmdir()
    (folder / "now-a-link").symlink_to("touched")
    (folder / "run.sh").chmod(0o755)
    write(folder, {"was": b"file\n", "now-a-folder/in": b"in\n", "library/net.py": b"W = 32\n"})
    git(folder, "add", "was", "now-a-folder")
    git(folder / "library", "rm", "-q", "old.py")
    git(folder / "library", "commit", "-qam", "Never pushed")
    edits = {"both.txt": b"no end  ", "crlf.txt": b"a\r\nc\r\n", "a.cfg": b"2\r\n", "local": b"2\n"}
    edits |= {
        "latin.py": b"# th\xe9\n",
        "weights.bin": b"\0\xff",
        "late-nul": b"x\n" * 5000 + b"\0y",
    }
    edits |= {odd: b"2\n", "library/inner/deep.py": b"DEPTH = 2\n", "touched": b"one\n"}
    write(folder, edits | {"src/go.py": SCRIPT, "src/helper.py": b"", "unused.py": b""})
    (tmp_path / "settings").write_text(SETTINGS)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "settings"))
    before = files_of(folder, of_git=True)

    subprocess.run([sys.executable, "-B", "go.py"], cwd=folder / "src", check=True)

    assert files_of(folder, of_git=True) == before
    printed = CliRunner().invoke(app, ["1", "--diff"])
    record = client.get_trial(1).provenance["git"]
    assert (printed.stdout_bytes, printed.stderr) == (record["diff"].encode(), "")
    assert "+W = 32\n" in record["diff"] and "touched b/" not in record["diff"]
    (folder / "unused.py").unlink()
    assert restored(folder, tmp_path / "clone", printed.stdout_bytes) == files_of(folder)


@pytest.mark.parametrize("autocrlf", ["true", "input"])
def test_a_worktree_is_restored_under_autocrlf(tmp_path, monkeypatch, autocrlf):
    (tmp_path / "settings").write_text(f"[core]\nautocrlf = {autocrlf}\nsafecrlf = false\n")
    main = repository(tmp_path / "main", {"a.py": b"1\n2\n", "b.py": b"1\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "settings"))
    git(main, "worktree", "add", "-q", folder := tmp_path / "tree")
    write(folder, {"a.py": b"1\r\n3\r\n"})
    patch = repositories.describe(folder, Masker())["diff"].encode()
    assert restored(main, tmp_path / "clone", patch) == files_of(folder)


def test_before_the_first_commit_the_patch_has_what_is_staged_and_the_script(tmp_path):
    write(
        folder := tmp_path / "new", {"staged.py": b"1\n", "go.py": b"2\n", ".gitignore": b"go.py"}
    )
    git(folder, "init", "-q")
    git(folder, "add", "staged.py", ".gitignore")
    patch = repositories.read(folder, folder / "go.py").describe(Masker())["diff"].encode()
    git(tmp_path, "init", "-q", "empty")
    git(tmp_path / "empty", "apply", input=patch)
    assert files_of(tmp_path / "empty") == files_of(folder)


def test_secrets_and_large_files_stay_out_and_the_record_says_so(tmp_path, monkeypatch):
    settings = b'password = "hush-context1"\napi_key = "hush-removed2"\n'
    files = {
        "settings.py": settings,
        ".env": b"A=1\n",
        "latin.py": b"#\xe9\n",
        "data.csv": b"1\n" * 999,
    }
    folder = repository(tmp_path / "project", files | {"far.py": settings + b"\n" * 9})
    monkeypatch.setattr(repositories, "_LARGEST_FILE_BYTES", 1000)
    write(folder, {"far.py": settings + b"\n" * 9 + b"x = 1\n"})
    assert "diff_masked" not in repositories.describe(folder, Masker())

    edited = settings.replace(b"removed2", b"added333")
    write(folder, {"settings.py": edited, ".env": b"A=hush\n", "latin.py": b"#\xe9\n" + edited})
    (folder / "data.csv").unlink()
    write(folder, {"go.py": SCRIPT.replace(b"helper, ", b"")})
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(folder / "go.py"), raising=False)
    exec((folder / "go.py").read_text())

    record = client.get_trial(1).provenance["git"]
    assert "hush" not in record["diff"] and record["diff"].count(MASK) == 3
    assert "GIT binary patch" not in record["diff"] and record["diff_masked"]
    assert record["diff_left_out"] == {
        ".env": "a credential file",
        "data.csv": "too large",
        "latin.py": "holds a secret, and is not UTF-8 text",
    }
    warnings = CliRunner().invoke(app, ["1", "--diff"]).stderr
    assert "masked" in warnings and "data.csv (too large)" in warnings
    assert "with secrets masked" in CliRunner().invoke(app, ["1"]).stdout


def test_a_secret_that_only_a_later_setting_names_is_masked_in_the_patch(tmp_path, monkeypatch):
    folder = repository(tmp_path / "project", {"notes": b""})
    write(folder, {"go.py": b"VALUES = ['hush-late-12345']\n"})
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(folder / "go.py"), raising=False)
    with undeterred.init(capture={"resources": False, "packages": False}) as run:
        early = wait_until(lambda: client.get_trial(1).provenance.get("git"))
        assert early["commit"] and early["diff_left_out"] == {".": "not recorded yet"}
        run.log_hparams({"db_password": "hush-late-12345"})
    assert f"+VALUES = ['{MASK}']" in client.get_trial(1).provenance["git"]["diff"]


def test_the_patch_is_recorded_although_gevent_patches_after_init(tmp_path):
    pytest.importorskip("gevent")
    folder = repository(tmp_path / "project", {"notes": b""})
    source = b"""from gevent import monkey, subprocess
import undeterred
undeterred.init(capture={"resources": False, "packages": False})
monkey.patch_all()
"""
    write(folder, {"go.py": source})
    done = subprocess.run([sys.executable, "go.py"], cwd=folder, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert "+monkey.patch_all()" in client.get_trial(1).provenance["git"]["diff"]
