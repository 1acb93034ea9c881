import pytest

from undeterred.config import load_config
from undeterred.search import Create, Exited, Search, Stop, TrialExit, Validated

UNIT_INTERVAL = {"x": {"type": "double", "minval": 0, "maxval": 1}}


class Driver:
    """Stands in for the supervisor: tells a search what happened, and records its answers."""

    def __init__(self, config, seed=0, custom_class=None, known=None):
        self.config, self.seed, self.custom_class = config, seed, custom_class
        self.search = Search(config, seed, custom_class, known or {})
        self.hparams, self.unfinished, self.stopped = {}, [], set()
        self.events, self.actions, self.peak = [], [], 0
        self._obey(self.search.start())

    def tell(self, event):
        self.events.append(event)
        if isinstance(event, Exited):
            self.unfinished.remove(event.trial)
        return self._obey(self.search.tell(event))

    def validate(self, trial, step, loss):
        return self.tell(Validated(trial, step, {"loss": loss}))

    def exit(self, trial, how=TrialExit.COMPLETED):
        return self.tell(Exited(trial, how))

    def run(self, loss, steps=(1,), trials=None):
        """Run the oldest trial to its end, again and again. Return the step that each reached."""
        ends = []
        while self.unfinished and len(ends) != trials:
            trial = self.unfinished[0]
            for step in steps:
                if self.validate(trial, step, loss(trial)):
                    break
            ends.append(step)
            self.exit(trial)
        return ends

    def replayed(self, known):
        twin = Driver(self.config, self.seed, self.custom_class, known)
        for event in self.events:
            twin.tell(event)
        return twin

    def _obey(self, actions):
        self.actions.append(actions)
        for action in actions:
            if isinstance(action, Create):
                self.hparams[action.trial] = action.hparams
                self.unfinished.append(action.trial)
            else:
                assert isinstance(action, Stop) and action.trial not in self.stopped
                self.stopped.add(action.trial)
        self.peak = max(self.peak, len(self.unfinished))
        return actions


@pytest.fixture(scope="session")
def configure():
    def configure(name, space=UNIT_INTERVAL, **settings):
        if name in ("async_halving", "adaptive_asha"):
            settings.setdefault("time_metric", "batches")
        searcher = {"name": name, "metric": "loss", **settings}
        return load_config({"searcher": searcher, "hyperparameters": space}).config

    return configure


@pytest.fixture(scope="session")
def start(configure):
    def start(name, space=UNIT_INTERVAL, seed=0, custom_class=None, **settings):
        return Driver(configure(name, space, **settings), seed, custom_class)

    return start
