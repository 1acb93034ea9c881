"""Follow a page as a reader does: save its files, run its Python and type its commands."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from docs.command_line import SHELLS, is_ours, parse, shell_commands
from support import COMMAND
from typer.testing import CliRunner

from undeterred.cli.app import app

TRAINING = {"run", "resume", "experiment continue", "trial reproduce", "trial fork"}
# These run until they are stopped, or need a server. They are only parsed.
ENDLESS = {"serve", "exec", "cmd run", "sync"}
SLOW_IMPORTS = ["markdown_it", "torch._dynamo", "undeterred.cli.app", "undeterred.client"]


def follow(page, folder, store, *, run_configs=False):
    """Without `run_configs`, `undeterred run CONFIG` only checks the config and its code."""
    # An example may leave a run open, or patch a library, so each page gets a process of its own.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(SLOW_IMPORTS)
    environment = {
        **os.environ,
        "UNDETERRED_HOME": str(store),
        "KERAS_BACKEND": "torch",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    with ProcessPoolExecutor(1, processes) as pool:
        pool.submit(_follow, page, folder, environment, run_configs).result()


def _follow(page, folder, environment, run_configs):
    gc.disable()  # The process is brief, and collections would slow its large imports.
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    namespace = {"__name__": "__main__"}
    for block in page.blocks():
        if block.excuse:
            continue
        try:
            if block.file_name:
                Path(block.file_name).write_text(block.text)
            if block.language == "python":
                # The blank lines make a traceback's line numbers those of the page.
                exec(compile("\n" * block.line + block.text, page.path, "exec"), namespace)
            elif block.language in SHELLS:
                _type(block, run_configs)
        except (Exception, SystemExit) as error:
            raise AssertionError(f"{page}:{block.line}: {error!r}") from error


def _type(block, run_configs):
    for words in shell_commands(block):
        if words[0] == "export":
            return  # What follows is for another store, or for a server.
        if not is_ours(words) or any(map(_is_on_the_readers_machine, words[1:])):
            continue
        arguments = words[1:]
        name, values = parse(arguments)
        if name == "run" and not run_configs:
            _invoke(["check", *(str(values[key]) for key in ("config", "code") if values[key])])
        elif name in TRAINING:
            result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
        elif name not in ENDLESS:
            _invoke(arguments)


def _invoke(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def _is_on_the_readers_machine(word):
    return word.startswith(("/", "~"))
