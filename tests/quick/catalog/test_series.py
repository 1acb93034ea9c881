import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from undeterred.catalog.series import CHUNK_POINTS, decode_chunk, encode_chunk, make_series

points = st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats()), min_size=1, max_size=40)


@settings(derandomize=True, deadline=None, database=None)
@given(points)
def test_any_steps_and_values_come_back_bit_for_bit(pairs):
    steps, values = zip(*pairs, strict=True)
    series = make_series(steps, values, 1.8e9 + np.arange(len(steps)) / 7)
    decoded = decode_chunk(encode_chunk(series)["data"])
    assert decoded.step.tolist() == list(steps)
    assert decoded.value.tobytes() == series.value.tobytes()
    np.testing.assert_allclose(decoded.time, series.time, rtol=0, atol=1e-6)


def test_values_narrow_only_when_nothing_is_lost():
    noise = np.random.default_rng(0).random(1000)
    steps, times = np.arange(1000), np.zeros(1000)
    assert encode_chunk(make_series(steps, noise.astype(np.float32), times))["data"][0] == 4
    assert encode_chunk(make_series(steps, noise, times))["data"][0] == 8


def test_a_summary_leaves_out_what_is_not_finite():
    chunk = encode_chunk(make_series([5, 1, 3, 4], [2.0, np.nan, -1.0, np.inf], np.zeros(4)))
    summary = [chunk[key] for key in ("min_step", "max_step", "min_value", "max_value")]
    assert summary == [1, 5, -1.0, 2.0]
    assert (chunk["points"], chunk["finite_points"], chunk["sum_value"]) == (4, 2, 1.0)


def test_points_ingested_a_few_at_a_time_fill_whole_chunks(trial):
    writer, total = trial.attempt(), 2 * CHUNK_POINTS + 5
    for step in range(total):
        writer.log(step, step / 3)
        if step % 1500 == 0:
            trial.store.refresh()
    assert trial.series().value.tolist() == [step / 3 for step in range(total)]
    with trial.store.database.reading() as connection:
        sizes = connection.exec_driver_sql("SELECT points FROM chunks ORDER BY id").scalars().all()
    assert sizes == [CHUNK_POINTS, CHUNK_POINTS, 5]


def test_steps_may_repeat_and_go_back(trial):
    writer = trial.attempt()
    for step in (10, 10, 0, -3):
        writer.log(step, 1.0)
    assert trial.series().step.tolist() == [10, 10, 0, -3]
