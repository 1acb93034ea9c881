import pickle

import undeterred

SAVED = b"cundeterred.config._accessors\nExperimentConfig\n(tRVscheduling_unit\nI7\ns."


def test_a_config_that_an_earlier_release_pickled_loads():
    config = pickle.loads(SAVED)
    assert (type(config), config.scheduling_unit()) == (undeterred.ExperimentConfig, 7)
