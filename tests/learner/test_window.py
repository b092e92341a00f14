"""The window of the latest events."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deepgbm.learner.monitoring.window import Recent
from deepgbm.learner.sources import Sources


@given(st.integers(1, 300), st.lists(st.integers(0, 3), max_size=200), st.integers(0, 400), st.integers(1, 400))
def test_it_has_the_latest_rows_however_they_came(size, small_batches, large_batch, count):
    window = Recent(size)
    added = 0
    for rows in [*small_batches, large_batch, *small_batches, *[1] * 70]:
        window.add(Sources(np.zeros(rows, int), added + np.arange(rows)))
        added += rows
    assert window.latest().offsets.tolist() == list(range(added))[-size:]
    assert window.latest(count).offsets.tolist() == list(range(added))[-min(size, count) :]


def test_it_is_empty_until_a_row_comes():
    window = Recent(5)
    window.add(Sources.nowhere(0))
    assert window.latest() is None
