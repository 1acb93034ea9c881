"""What the fuzzers share. `FUZZ=100 pytest tests/fuzz` tries 100 times as many inputs, afresh."""

import math
import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

_EFFORT = int(os.environ.get("FUZZ", 1))

# No path here leads out of a test's own folder, even if a check should fail.
ODD_VALUES = st.sampled_from(
    [
        *(None, True, 0, -1, 7, 2**31, 2**63 - 1, -(2**63), 2**64 - 1),
        *(0.5, 1e308, math.nan, math.inf),
        *("", "x", "a/../b", "\0", "é" * 700, "null", "1", '"x"', "{}", "[1]", '{"a": [1]}'),
        *(b"", b"\xff", bytes(8), b"\x91\x01", b"\x91\xa1x"),
        *([], [1], ["x"], [[]], {}, {"a": 1}, {"a": {"b": b"\xff"}}, {"a": {1: 2}}),
    ]
)


def examples(count, *, shrinks=True):
    """To shrink a failure takes thousands of tries, which is too many for a slow test."""
    return settings(
        max_examples=count * _EFFORT,
        derandomize=_EFFORT == 1,
        phases=[Phase.generate, Phase.shrink] if shrinks else [Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def spliced(draw, sequence, pieces):
    """With a few stretches replaced by pieces of the same type, which may be empty."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(sequence) + 1)))
        piece = draw(pieces)
        end = start + draw(st.sampled_from([len(piece), 0, 1, 9]))
        sequence = sequence[:start] + piece + sequence[end:]
    return sequence


def altered(draw, value):
    """With one part of a nested value, at any depth, swapped for an odd one."""
    if not (isinstance(value, list | dict) and value and draw(st.integers(0, 7)) < 7):
        return draw(ODD_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = altered(draw, value[key])
    return copy
