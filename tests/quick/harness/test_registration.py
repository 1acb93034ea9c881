import functools
import re
import sys

import pytest

import undeterred
from undeterred import client
from undeterred.config.loading import Draft
from undeterred.errors import InvalidExperimentException
from undeterred.harness import Batch
from undeterred.harness.hooks import Hooks
from undeterred.harness.overrides import overridden_hooks
from undeterred.harness.registration import gather, stock_in
from undeterred.service.submitting import check
from undeterred.system.home import Home

MODULE = """
import undeterred

class Counter(undeterred.Callback):
    def __init__(self, metric, by=1):
        if by < 1:
            raise ValueError("by must be at least 1.")
        self.metric, self.by, self.count = metric, by, 0

    def on_validate_metrics(self, trainer, metrics):
        self.count = metrics[self.metric] = self.count + self.by

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]

class Stranger: ...

def function(): ...
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    folder = tmp_path / "code"
    folder.mkdir()
    (folder / "counting.py").write_text(MODULE)
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("counting", None)


def register(**methods):
    mine = type("Mine", (undeterred.Callback,), methods)()
    return Hooks(None, {"mine": mine}, {"mine": list(overridden_hooks(mine))})


def test_callbacks_come_from_three_places_and_each_gets_its_own_state_back(fit, code):
    from counting import Counter

    entry = {"class": "counting:Counter", "args": {"metric": "c", "by": 100}}
    named = {"class": "counting:Counter", "args": {"metric": "d", "by": 1000}, "name": "Counter_2"}
    config = {"callbacks": [entry, "NonFiniteGuard", named]}

    def run(length, start=None):
        callbacks = {"callbacks": {"own": Counter("a")}, "given": [Counter("b", 10)]}
        return client.get_trial(fit(**callbacks, config=config, max_length=length, start=start))

    resumed = run(Batch(2), run(Batch(1)).top_checkpoint().uuid)
    assert [resumed.series(name).value.tolist() for name in "abcd"] == [[2], [20], [200], [2000]]
    names = list(
        gather(
            {"own": Counter("a")}, [Counter("b")], config, lambda: stock_in(undeterred.callbacks)
        )
    )
    assert names == ["own", "Counter", "Counter_3", "NonFiniteGuard", "Counter_2"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("EarlyStoping", "Did you mean 'EarlyStopping'?"),
        ({"class": "EarlyStopping", "args": {"patiense": 1}}, "Did you mean 'patience'?"),
        ({"class": "EarlyStopping", "arguments": {}}, "callbacks[0].arguments is not a known key"),
        ("nowhere:Counter", "there is no module nowhere"),
        ("counting:Countr", "counting has no Countr"),
        ("counting:Counter", "missing a required argument: 'metric'"),
        ({"class": "counting:Counter", "args": {"metric": "m", "by": 0}}, "must be at least 1"),
        ("counting:function", "is not a class"),
        ("counting:Stranger", "must be an instance of undeterred.Callback"),
        ({"class": "NonFiniteGuard", "name": "own"}, "Two callbacks are named 'own'"),
    ],
)
def test_a_bad_entry_is_refused_before_training(fit, code, entry, message):
    own = {"own": undeterred.Callback()}
    with pytest.raises(InvalidExperimentException, match=re.escape(message)):
        fit(callbacks=own, config={"callbacks": [entry]}, max_length=Batch(1))
    assert client.get_trial(1).series_names() == []


def test_a_lone_callback_is_refused():
    with pytest.raises(TypeError, match="callbacks must be a list or a dict, not Callback"):
        gather({}, undeterred.Callback(), {}, dict)


def test_check_finds_bad_entries_without_importing_the_users_code(code):
    (code / "config.yaml").write_text(
        "entrypoint: python train.py\n"
        "searcher: {name: single, metric: m}\n"
        "callbacks:\n"
        "  - counting:Counter\n"
        "  - counting:Countr\n"
        "  - installed.elsewhere:Callback\n"
        "  - {class: EarlyStopping, args: {patience: 1}}\n"
        "  - {class: EarlyStopping, args: {patiense: 1}}\n"
    )
    _, findings = check(Home.from_environment(), Draft.read(code / "config.yaml"), code, None)
    misspelt, missing = findings.refusals
    assert missing.endswith("config.yaml:5: the callback counting:Countr is not in counting.py")
    assert "config.yaml:8: The callback EarlyStopping takes no argument 'patiense'" in misspelt
    assert any("run only if the script trains with a Trainer" in w for w in findings.warnings)
    assert "counting" not in sys.modules


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("Norm", "Did you mean 'Norms'?"),
        ("{class: EarlyStopping, args: {patience: 0}}", "patience"),
    ],
)
def test_a_bad_stock_entry_is_refused_before_there_is_an_experiment(code, entry, cause):
    (code / "config.yaml").write_text(
        f"entrypoint: python train.py\nsearcher: {{name: single, metric: m}}\ncallbacks: [{entry}]"
    )
    with pytest.raises(InvalidExperimentException, match=f"config.yaml:3: .*{cause}"):
        client.create_experiment(code / "config.yaml", code)
    assert not client.list_experiments()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("on_validation_start", "on_validate_start"),
        ("pre_setpu", "pre_setup"),
        ("setpu", "setup"),
        ("setUp", "setup"),
        ("post_process_checkpoint", "postprocess_checkpoint"),
        ("finalise", "finalize"),
        ("load_statedict", "load_state_dict"),
        ("run_valdation", "run_validation"),
        ("after_backward", "on_after_backward"),
    ],
)
def test_a_misspelt_hook_is_refused(name, meant):
    with pytest.raises(InvalidExperimentException, match=rf"Mine.{name} .* mean {meant}\?"):
        register(**{name: lambda self, trainer, model, outputs: None})


def test_a_hook_that_cannot_be_called_is_refused():
    async def waiting(self, trainer): ...

    def yielding(self, trainer):
        yield

    with pytest.raises(InvalidExperimentException, match=r"must take \(self, trainer, loop\)"):
        register(on_fit_end=lambda self, trainer: None)
    with pytest.raises(InvalidExperimentException, match=r"finalize must take \(self\)"):
        register(finalize=lambda self, trainer: None)
    for method in (waiting, yielding):
        with pytest.raises(InvalidExperimentException, match="must be a plain method"):
            register(setup=method)


def test_helper_methods_and_loose_signatures_are_accepted():
    def needs_more(self, trainer, extra): ...

    helpers = "step set_lr upset save_checkpoint get_state_dict setup_model flush _pre_setpu"
    used = "on_gpu set_up run_validation"
    hooks = register(
        **dict.fromkeys(f"{helpers} {used}".split(), lambda self: None),
        on_fit_end=lambda self, t, _, more=None: (self.on_gpu(), self.set_up()),
        on_train_end=lambda self, *args: [self.run_validation() for _ in args],
        setup=functools.wraps(needs_more)(lambda self, trainer: needs_more(self, trainer, 1)),
        pre_setup=staticmethod(lambda trainer: None),
        on_cpu=True,
    )
    assert set(hooks.active) == {"on_fit_end", "on_train_end", "setup", "pre_setup"}
