"""What progress displays leave in the log, from a script's streams and from a pipe."""

import itertools
import os
import pty
import random
import re
import signal
import subprocess
import sys
import threading

import pytest
from support import wait_until
from tqdm import tqdm

import undeterred
from undeterred.catalog.store import Store
from undeterred.launch.output import LineReader
from undeterred.tracking import capture
from undeterred.tracking.lines import LONGEST_LINE, Screen

CONSOLE_ONLY = {**dict.fromkeys(capture.Switches._fields, False), "console": True}


def logged(trial_id):
    (store := Store()).refresh()
    return [re.sub(r"\x1b\[[\d;]*m", "", row.text).rstrip() for row in store.results.logs(trial_id)]


def bar(name, total, **options):
    options.setdefault("file", sys.stderr)
    shape = "{desc} {n}/{total}"
    return tqdm(range(total), name, mininterval=0, miniters=1, bar_format=shape, **options)


def nested(file, say):
    for epoch in bar("epochs", 2, file=file):
        for step in bar("steps", 20, leave=False, file=file):
            if step == 7:
                tqdm.write(f"note {epoch}", file=file)
        for _ in bar("kept", 3, file=file):
            pass
    say("between")
    first, second = bar("a", 2, position=0, file=file), bar("b", 2, position=1, file=file)
    for one in (first, second, second, first):
        one.update()
    first.close()
    second.close()
    say("after")


NESTED = [
    *("note 0", "kept 3/3", "note 1", "kept 3/3", "epochs 2/2"),
    *("between", "a 2/2", "b 2/2", "after"),
]


def test_nested_bars_leave_their_last_state_and_nothing_finished_is_held():
    with undeterred.init(capture=CONSOLE_ONLY) as run:
        nested(sys.stderr, print)
        for _ in bar("last", 2):
            pass
        assert logged(run.id) == [*NESTED, "last 2/2"]
    assert logged(run.id) == [*NESTED, "last 2/2"]


def test_a_pipe_gives_the_same_lines_without_waiting_for_its_end():
    read, write = os.pipe()
    lines = []
    reader = LineReader({read: None}, lambda _, new: lines.extend(map(str.rstrip, new)))
    with os.fdopen(write, "w", buffering=1) as file:
        nested(file, lambda text: print(text, file=file))
        for _ in bar("last", 2, file=file):
            pass
        wait_until(lambda: "last 2/2" in lines)
        file.write("\router 1\n\rinner 5\x1b[A")  # Killed here.
    reader.finish()
    assert lines == [*NESTED, "last 2/2", "outer 1", "inner 5"]


def test_another_threads_line_is_not_joined_to_a_bar():
    with undeterred.init(capture=CONSOLE_ONLY) as run:
        for _ in bar("bar", 1, file=sys.stdout):
            thread = threading.Thread(target=print, args=("from", "a thread"))
            thread.start()
            thread.join()
    assert logged(run.id) == ["from a thread", "bar 1/1"]


RICH = """
import os, signal, threading
import undeterred
from rich.console import Console
from rich.progress import Progress

undeterred.init(capture={capture})
with Console().status("Loading"):
    pass
print("loaded")
for name in ("first", "second"):
    with Progress("{{task.description}} {{task.completed}}") as progress:
        tasks = [progress.add_task(f"{{name}} {{part}}", total=9) for part in "abc"]
        for step in range(9):
            for task in tasks:
                progress.advance(task)
            thread = threading.Thread(target=progress.refresh)
            thread.start()
            thread.join()
            if step == 4:
                print("half of", name)
                if name == "second":
                    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_rich_on_a_terminal_leaves_its_last_frame_and_a_kill_loses_no_printed_line():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", RICH.format(capture=CONSOLE_ONLY)]
    script = subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"})
    os.close(theirs)
    assert script.wait() == -signal.SIGKILL
    os.close(ours)
    spinner, *rest = logged(1)
    assert spinner.endswith("Loading")
    frame = [f"first {part} 9" for part in "abc"]
    assert rest == ["loaded", "half of first", *frame, "half of second"]


def shown(*writes):
    """The lines that are given out by the last write, and those that only the end gives."""
    screen = Screen()
    return [
        line for text in writes for line in screen.write(text) + screen.settle()
    ], screen.finish()


@pytest.mark.parametrize(
    ("writes", "lines", "held"),
    [
        (["a\r\n\r\nb\r", "\nc"], ["a", "", "b"], ["c"]),
        (["10%\r", "20%\r"], [], ["20%"]),
        (["\r1/2 x", "\b" * 5 + "\r2/2\n"], ["2/2"], []),  # Keras.
        (["\n\rb 1\x1b[A", "\rb 2", "\n"], ["b 2"], []),  # tqdm closes a bar on the top row.
        (["step 1", "\b2", "\b3\n"], ["step 3"], []),
        (["\x1b[31mred\x1b[0m\n"], ["\x1b[31mred\x1b[0m"], []),
        (
            ["a 1\nb 1\n", *(f"\x1b[2Aa {n}\nb {n}\n" for n in (2, 3))],
            ["a 1", "b 1"],
            ["a 3", "b 3"],
        ),
        (["a 1\n", "\x1b[Fa 2\n", "\x1b[Fa 3\n", "done\n"], ["a 1", "a 3", "done"], []),
        (["\x1b[s", *(f"\x1b[ua {n}\nb {n}\n" for n in (1, 2, 3))], ["a 1", "b 1"], ["a 3", "b 3"]),
        (["wait\n\x1b[F\x1b[Kerror\n"], ["wait", "error"], []),
        (["\x1b[?25l", "\r\x1b[2K\x1b[1Aa\nb", " log\n\r\x1b[2K\x1b[1A"], ["a", "b log"], []),
    ],
)
def test_codes_are_obeyed_and_no_ordinary_line_waits(writes, lines, held):
    assert shown(*writes) == (lines, held)


def test_ordinary_lines_come_out_whole_however_the_output_is_cut():
    generator = random.Random(0)
    lines = [generator.choice(["", " ", "same", "\x1b[1mbold\x1b[0m", "é"]) for _ in range(1500)]
    output = "".join(
        generator.choice(["", "\r50%\r\x1b[2K" * bool(x.strip())]) + x + "\n" for x in lines
    )
    cuts = [0, *sorted(generator.sample(range(len(output)), 2000)), None]
    assert shown(*(output[a:b] for a, b in itertools.pairwise(cuts))) == (lines, [])


def test_an_endless_line_is_cut_between_words():
    lines, held = shown(*["a-long-", "word "] * 20_000)
    assert max(map(len, lines + held)) <= LONGEST_LINE + 12
    assert [word for line in lines + held for word in line.split()] == ["a-long-word"] * 20_000
