"""Parse every block of the manual, also those that cannot be run, and check the names in it."""

import configparser
import json
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import tomllib
from docs.command_line import check_mention, is_ours, parse, shell_commands, shell_lines
from docs.pages import PAGES, ROOT

from undeterred.config import load_config, load_site

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
MAKE_TARGETS = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)


def check_python(block):
    compile(block.text, "block", "exec")


def check_yaml(block):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "block.yaml")
        if block.file_name == "site.yaml":
            path.write_text(block.text)
            with mock.patch.dict(os.environ, UNDETERRED_SITE=str(path)):
                load_site()
        else:
            is_whole = re.search(r"^searcher:", block.text, re.MULTILINE)
            rest = "" if is_whole else "searcher: {name: single, metric: m}"
            path.write_text(block.text + rest)
            assert load_config(path).warnings == ()


def check_shell(block):
    script = "\n".join(shell_lines(block))
    parsed = subprocess.run(["bash", "-n"], input=script, capture_output=True, text=True)
    assert parsed.returncode == 0, parsed.stderr
    for words in shell_commands(block):
        if is_ours(words):
            parse(words[1:])
        elif words[0] == "make":
            assert words[1] in MAKE_TARGETS, f"make has no target {words[1]}"
        for word in words:
            assert not word.startswith("examples/") or (ROOT / word).exists(), f"no {word}"


def check_systemd_unit(block):
    unit = configparser.ConfigParser(strict=False)
    unit.read_string(block.text)
    parse(shlex.split(unit["Service"]["ExecStart"])[1:])


def check_nginx(block):
    lines = [line.partition("#")[0].strip() for line in block.text.splitlines()]
    assert [line for line in lines if not line.endswith((";", "{", "}"))] == []
    _, default = parse(["serve"])
    assert f"proxy_pass http://{default['host']}:{default['port']};" in lines


def check_json_lines(block):
    for line in block.text.splitlines():
        json.loads(line)


CHECKS = {
    "python": check_python,
    "yaml": check_yaml,
    "sh": check_shell,
    "console": check_shell,
    "ini": check_systemd_unit,
    "nginx": check_nginx,
    "json": check_json_lines,
}


def check(page):
    for block in page.blocks():
        if block.language != "text":
            CHECKS[block.language](block)
    for span in page.code_spans():
        if span.startswith(("undeterred ", "det ")):
            check_mention(span)
    for names in re.findall(r"[`\"]\.\[([\w,]+)\]", page.path.read_text("utf-8")):
        assert set(names.split(",")) - set(EXTRAS) == set()


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_configs_load_and_commands_parse(page):
    check(page)


def test_few_blocks_are_excused_from_running():
    excuses = [block.excuse for page in PAGES for block in page.blocks() if block.excuse]
    assert len(excuses) <= 5, excuses


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("python", "def f(:", "SyntaxError"),
        ("yaml", "max_restart: 1", "did you mean max_restarts"),
        ("yaml", "searcher: {name: random, metric: m}", "max_trials"),
        ("yaml", "resources: {shm_size: 1}", "shm_size"),
        ("yaml", "# site.yaml\nslots_per_user: 0", "slots_per_user must be at least 1"),
        ("sh", "undeterred trial lgos 1", "no command 'lgos'"),
        ("sh", "cd x && A=b det e ls --every | less", "--every"),
        ("sh", "if true; then ls", "syntax error"),
        ("sh", "make dmeo", "no target dmeo"),
        ("sh", "python examples/gone.py", "no examples/gone.py"),
        ("sh", 'pip install ".[torch,jax]"', "jax"),
        ("console", "$ undeterred trial logs \\\n  one\noutput", "integer"),
        ("ini", "[Service]\nExecStart=/bin/undeterred serve --prot 1", "--prot"),
        ("nginx", "proxy_pass http://127.0.0.1:8000;", "8080"),
        ("json", "{'a': 1}", "JSONDecodeError"),
        ("pyhton", "1", "KeyError"),
    ],
)
def test_a_wrong_block_is_caught(written, language, text, complaint):
    page = written(f"```{language}\n{text}\n```")
    with pytest.raises(Exception) as caught:
        check(page)
    assert complaint in caught.exconly()


def test_a_wrong_command_in_a_sentence_is_caught(written):
    with pytest.raises(AssertionError, match="--detached"):
        check(written("Run `undeterred run --detached`."))
