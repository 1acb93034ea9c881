"""An entrypoint's macros reach a real program as whole arguments, whatever the values hold."""

import json
import subprocess
import sys

import pytest

from undeterred.errors import InvalidExperimentException
from undeterred.launch.entrypoint import Entrypoint
from undeterred.tracking import macros

ODD = "a b; $(touch ran) `touch ran` 'q' \"q\" * ${args} \\"
HPARAMS = {"lr": 1e-05, "net": {"sizes": [1, 2], "bias": True}, "off": False, "note": ODD}
ARGS = ["--lr=1e-05", "--net.sizes=[1, 2]", "--net.bias=True", "--off=False", f"--note={ODD}"]


def received(entrypoint, folder, hparams=HPARAMS):
    command = Entrypoint.parse(entrypoint).for_trial(hparams).command
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert not (folder / "ran").exists()
    return output.stdout.split("\0")[1:-1]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("${args}", ARGS),
        ('"${args}" end', [*ARGS, "end"]),
        ("'${args}'", ARGS),
        ("${args_no_hyphens}", [argument[2:] for argument in ARGS]),
        ("${args_no_boolean_flags}", [*ARGS[:2], "--net.bias", ARGS[4]]),
        ("${args_json}", [json.dumps(HPARAMS)]),
        ("--rate=${hparams.lr} ${hparams.net.sizes}", ["--rate=1e-05", "[1, 2]"]),
        ("\"<${hparams.note}>\" '<${hparams.note}>'", [f"<{ODD}>"] * 2),
    ],
)
def test_the_shell_and_a_forked_python_get_the_same_arguments(tmp_path, written, expected):
    assert received(f"printf '%s\\0' first {written}", tmp_path) == expected
    entrypoint = Entrypoint.parse(f"python3 train.py {written.replace('<', '').replace('>', '')}")
    unmarked = [word[1:-1] if word[0] == "<" else word for word in expected]
    assert entrypoint.for_trial(HPARAMS).python_arguments == ["train.py", *unmarked]


def test_macros_among_other_shell_syntax(tmp_path):
    script = (
        "# it's a comment\n"
        "go() { printf '%s\\0' first $# \\${args} \\\n${args}; }; cd . && go | cat"
    )
    assert received(script, tmp_path) == ["0", "${args}", *ARGS]
    assert received("printf '%s\\0' first \"${args}\" ${args} last", tmp_path, {}) == ["last"]


def test_a_list_takes_macros_too(tmp_path):
    program = [sys.executable, "-Sc", "import sys; print(*sys.argv, '', sep='\\0', end='')"]
    assert received([*program, "${args}", "x${hparams.note}"], tmp_path) == [*ARGS, f"x{ODD}"]


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        ("python3 train.py --all=${args}", "a word of its own"),
        ("python3 train.py '${args} x'", "a word of its own"),
        ('bash -lc "python3 train.py ${hparams.lr}"', "another shell"),
        (["/bin/sh", "-c", "python3 train.py ${hparams.lr}"], "another shell"),
    ],
)
def test_a_misplaced_macro_is_refused(written, reason):
    with pytest.raises(InvalidExperimentException, match=reason):
        Entrypoint.parse(written)


def test_a_name_must_be_a_hyperparameter():
    space = {"rate": {"type": "log"}, "net": {"kind": {"type": "categorical"}}}
    macros.require_hyperparameters("x ${hparams.net} ${hparams.net.kind.size} ${args}", space)
    with pytest.raises(InvalidExperimentException, match="Did you mean 'rate'"):
        macros.require_hyperparameters("x ${hparams.rat}", space)
    with pytest.raises(InvalidExperimentException, match="no such hyperparameter"):
        Entrypoint.parse("x ${hparams.rate}").for_trial(HPARAMS)
