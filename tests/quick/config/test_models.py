import json
import pickle
from pathlib import Path

import pytest

from undeterred.config import (
    Categorical,
    Const,
    Double,
    ExperimentConfig,
    Int,
    Length,
    Log,
    RandomSearcher,
    load_config,
    masked,
)

SAMPLES = Path(__file__).with_name("samples")


def test_defaults_are_determineds(load):
    loaded = load("")
    expected = {
        "name": None,
        "entrypoint": None,
        "hyperparameters": {},
        "checkpoint_policy": "best",
        "checkpoint_storage": {
            "type": None,
            "save_experiment_best": 0,
            "save_trial_best": 1,
            "save_trial_latest": 1,
        },
        "min_validation_period": {"batches": 0},
        "scheduling_unit": 100,
        "max_restarts": 5,
        "reproducibility": {"experiment_seed": None},
        "searcher": {
            "name": "single",
            "metric": "loss",
            "smaller_is_better": True,
            "max_length": None,
            "source_trial_id": None,
            "source_checkpoint_uuid": None,
        },
    }
    resolved = loaded.config.resolved()
    assert {key: resolved[key] for key in expected} == expected
    assert loaded.written == {"searcher": {"name": "single", "metric": "loss"}}
    assert loaded.warnings == ()


def test_null_means_the_default_for_every_key(load):
    defaults = load("").config
    nulls = dict.fromkeys(defaults.resolved())
    nulls["searcher"] = {"name": "single", "metric": "loss", "smaller_is_better": None}
    assert load_config(nulls).config == defaults


def test_a_resolved_config_reads_back_the_same(sample):
    loaded = load_config(sample)
    resolved = json.loads(json.dumps(loaded.config.resolved()))
    assert ExperimentConfig.model_validate(resolved) == loaded.config
    assert len(load_config(resolved).warnings) == len(loaded.warnings)
    assert pickle.loads(pickle.dumps(loaded)) == loaded


def test_models_can_be_built_in_python_and_are_frozen():
    config = ExperimentConfig(
        searcher=RandomSearcher(metric="loss", max_trials=2, max_length=Length("epochs", 3)),
        hyperparameters={"depth": Int(minval=1, maxval=2)},
    )
    assert config.resolved()["searcher"]["max_length"] == {"epochs": 3}
    with pytest.raises(ValueError, match="frozen"):
        config.searcher.metric = "accuracy"


def test_hyperparameters_are_constants_ranges_and_groups():
    config = load_config(SAMPLES / "adaptive.yaml").config
    assert config.hyperparameters == {
        "global_batch_size": Const(val=64),
        "learning_rate": Log(base=10, minval=-5, maxval=-1),
        "weight_decay": Const(val=0.0005),
        "widths": Const(val=[64, 32]),
        "scheduler": Const(val=None),
        "extras": {},
        "network": {
            "depth": Int(minval=1, maxval=4),
            "dropout": Double(minval=0, maxval=0.5),
            "activation": Categorical(vals=["relu", "gelu", None]),
        },
        "optimizer": Const(val={"type": "adam"}),
    }
    assert config.resolved()["hyperparameters"]["widths"] == {"type": "const", "val": [64, 32]}


def test_a_range_without_a_type_gets_a_warning(load):
    assert load("hyperparameters:\n  lr: {minval: 0, maxval: 1}").warnings == (
        "exp.yaml:2: hyperparameters.lr has no type, so it is a group of constants "
        "and is not searched",
    )


@pytest.mark.parametrize(
    ("keys", "max_length", "time_metric", "max_time"),
    [
        ("time_metric: step, max_time: 1e3", None, "step", 1000),
        ("max_length: {epochs: 4}", Length("epochs", 4), "epochs", 4),
        ("max_length: {records: 640}", Length("records", 640), "records", 640),
        ("max_length: 20", 20, "batches", 20),
        ("max_length: 20, time_metric: step, max_time: 5", 20, "step", 5),
    ],
)
def test_asha_takes_both_forms(load, keys, max_length, time_metric, max_time):
    content = f"searcher: {{name: adaptive_asha, metric: m, max_trials: 4, {keys}}}"
    searcher = load(content).config.searcher
    assert searcher.max_length == max_length
    assert (searcher.time_metric, searcher.max_time) == (time_metric, max_time)
    assert (searcher.mode, searcher.divisor, searcher.max_rungs) == ("standard", 4, 5)


@pytest.mark.parametrize(("written", "slots"), [("0.25", 0.25), ("0.0", 0), ("1.0", 1), ("2", 2)])
def test_slots_are_whole_unless_they_are_a_fraction_of_one(load, written, slots):
    read = load(f"resources: {{slots_per_trial: {written}}}").config.resources.slots_per_trial
    assert (read, type(read)) == (slots, type(slots))


def test_a_custom_searcher_keeps_its_class_key():
    config = load_config(SAMPLES / "custom.yaml").config
    assert config.searcher.class_path == "tuning.climb:HillClimb"
    assert config.resolved()["searcher"]["class"] == "tuning.climb:HillClimb"


def test_ignored_keys_are_listed_in_one_warning_for_each_reason(load):
    loaded = load((SAMPLES / "older_cluster.yaml").read_bytes())
    assert loaded.warnings == (
        "exp.yaml: these keys are ignored, as they only apply to containers or a Determined "
        "cluster: resources.shm_size, environment.image, environment.registry_auth, "
        "environment.pod_spec",
        "exp.yaml: these keys are ignored, as they only apply to Horovod, and trials use "
        "torch.distributed: optimizations.gradient_compression",
        "exp.yaml: these keys are ignored, as they are obsolete: searcher.stop_once, "
        "checkpoint_storage.tensorboard_path, batches_per_step, data_layer",
    )
    assert loaded.config.log_policies[0].action == "exclude_node"


def test_a_list_of_variables_serves_every_device(load):
    environment = load("environment: {environment_variables: [A=1, B=x=y, A=]}").config.environment
    assert environment.variables("cpu") == environment.variables("rocm") == {"A": "", "B": "x=y"}


def test_variables_by_device_take_gpu_for_cuda(load):
    content = "environment: {environment_variables: {cpu: [C=1], gpu: [A=1, B=1], cuda: [B=2]}}"
    environment = load(content).config.environment
    assert environment.variables("cuda") == {"A": "1", "B": "2"}
    assert environment.variables("rocm") == {}


def test_masking_hides_credentials_and_nothing_else():
    config = {
        "checkpoint_storage": {"bucket": "b", "secret_key": "s", "access_key": None},
        "environment": {"registry_auth": {"password": "p", "serveraddress": "registry"}},
        "hyperparameters": {"secret_key": [1]},
    }
    assert masked(config) == {
        "checkpoint_storage": {"bucket": "b", "secret_key": "********", "access_key": None},
        "environment": {"registry_auth": {"password": "********", "serveraddress": "registry"}},
        "hyperparameters": {"secret_key": [1]},
    }
    assert config["checkpoint_storage"]["secret_key"] == "s"


def test_credentials_stay_out_of_masked_configs_and_reprs(sample):
    loaded = load_config(sample)
    assert "hunter2" not in repr([loaded, masked(loaded.written), masked(loaded.config.resolved())])
