"""Break one search after another, until enough faults have landed."""

import contextlib
import dataclasses
import itertools
import random
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from chaos import checks, faults, processes
from chaos.disk import Disk
from chaos.scenarios import SCENARIOS
from chaos.stage import OutOfTime, Stage
from chaos.trials import witness

# Setbacks could otherwise keep a search from ever ending.
_MOST_FAULTS_IN_A_SEARCH = 24
_MOST_POINTS_BETWEEN_FAULTS = 40
_TRIES = 5


class Campaign:
    """The seed decides the searches and the faults. The instants they strike at are the clock's."""

    def __init__(self, folder: Path, seed: int, seconds: float, *, has_disk: bool) -> None:
        self._folder = folder
        self._seed = seed
        self._deadline = time.monotonic() + seconds
        self._has_disk = has_disk
        self._twins: dict[str, dict[int, checks.Result]] = {}
        self.landed: Counter[str] = Counter()
        self.checked: Counter[str] = Counter()
        self.violations: list[str] = []

    def run(self, scenarios: Sequence[str], wanted: int) -> None:
        for number, name in enumerate(itertools.cycle(scenarios), 1):
            if (left := wanted - self.landed.total()) <= 0:
                return
            stage = Stage(self._folder / str(number), SCENARIOS[name], self._deadline)
            dice = random.Random(f"{self._seed} {number}")
            try:
                found = self._break(stage, name, dice, min(left, _MOST_FAULTS_IN_A_SEARCH))
            except OutOfTime:
                self.violations.append(f"Time ran out in search {number} ({name}).")
                return
            self.violations += [f"Search {number} ({name}): {text}" for text in found]
            verdict, so_far = " ".join(found) or "Sound.", self.landed.total()
            print(f"Search {number} ({name}), {so_far} faults so far: {verdict}", flush=True)

    def _break(self, stage: Stage, name: str, dice: random.Random, most: int) -> list[str]:
        twin = self._twin(name)
        stage.scenario.write(stage.folder / "code", self._seed, keeps_all=False)
        (stage.folder / witness.DAWDLE_FILE).touch()
        with contextlib.ExitStack() as stack:
            if self._has_disk:
                stage.disk = stack.enter_context(Disk.mounted(stage.folder / "disk"))
                # The disk goes with this process, and the evidence must not.
                stack.callback(_copy, stage.home.root, stage.folder / "store")
            stack.callback(processes.kill_all)
            found = self._strike(stage, dice, most)
            stage.finish()
            return [*dict.fromkeys(found + self._judge(stage, twin))]

    def _twin(self, name: str) -> dict[int, checks.Result]:
        if name not in self._twins:
            unserved = dataclasses.replace(SCENARIOS[name], is_served=False)
            stage = Stage(self._folder / name, unserved, self._deadline)
            stage.scenario.write(stage.folder / "code", self._seed, keeps_all=True)
            try:
                stage.finish()
            finally:
                processes.kill_all()
            with stage.store() as store:
                self.violations += [
                    f"Twin {name}: {v}" for v in checks.endings(store, stage.ledger)
                ]
                self._twins[name] = checks.results(store, stage.ledger)
        return self._twins[name]

    def _strike(self, stage: Stage, dice: random.Random, most: int) -> list[str]:
        """Every kind is dealt once before any comes again."""
        found: list[str] = []
        kinds, goal = faults.possible_on(stage), self.landed.total() + most
        deck: list[str] = []
        _let_train(stage, 1)
        while not stage.is_over and self.landed.total() < goal:
            deck = deck or dice.sample(kinds, len(kinds))
            self._land(stage, deck.pop(), random.Random(dice.random()))
            with stage.store() as store:
                found += checks.checkpoints(store, stage.ledger)
        return found

    def _land(self, stage: Stage, kind: str, dice: random.Random) -> None:
        for tries in range(_TRIES):
            if not tries and dice.random() < 0.3:  # In the middle of the last one's recovery.
                stage.idle(dice.uniform(0, 2))
            else:
                _let_train(stage, dice.randint(1, _MOST_POINTS_BETWEEN_FAULTS))
                stage.idle(dice.uniform(0, 0.05))
            if stage.is_over:
                return
            stage.note(f"FAULT: {kind}")
            if faults.FAULTS[kind](stage, dice):
                self.landed[kind] += 1
                return
            stage.note("It did not land.")

    def _judge(self, stage: Stage, twin: dict[int, checks.Result]) -> list[str]:
        ledger, acknowledged = stage.ledger, witness.acknowledged(stage.folder)
        with stage.store() as store:
            store.refresh()
            cut = acknowledged & checks.cut_points(store, ledger)
            self.checked.update(
                {
                    "searches": 1,
                    "trials compared with their twins": len(twin),
                    "tracked scripts that finished": len(ledger.finished_scripts),
                    "points acknowledged": len(acknowledged),
                    "of them cut from a journal": len(cut),
                }
            )
            return checks.violations(store, ledger, acknowledged, twin)


def _let_train(stage: Stage, points: int) -> None:
    goal = stage.progress() + points
    stage.wait(lambda: stage.progress() >= goal)


def _copy(source: Path, target: Path) -> None:
    if source.exists():
        shutil.copytree(source, target, symlinks=True)
