"""The time branches of formats 2 and 3 are folded into one row for each key."""

import numpy as np
import pytest

from deepgbm.model.arrays import nest
from deepgbm.model.features.entities.clock import NO_TIME, Clock
from deepgbm.store.migrations.time_branches import folded

SALT, DAY = 0xD6E8FEB86659FD93, 86_400_000
START = 1_700_000_000_000
PAUSED, RESUMED, NOW, YEAR_2099 = START + DAY, START + 50 * DAY, START + 51 * DAY, 4_080_000_000_000
BRANCHES = [  # start, end, forked at, weight, is current
    (NO_TIME, PAUSED, NO_TIME, 5000, 0),
    (YEAR_2099, YEAR_2099 + 99, PAUSED, 100, 0),
    (RESUMED, NOW, PAUSED, 300, 1),
    (0, 99, PAUSED, 100, 0),
]
LAST_BEFORE_THE_PAUSE = [(100 + number, 0, PAUSED - number) for number in range(9)]


def saved(rows, clock=NOW):
    """A state with these rows, each a key, a branch and a time. A row's values are its place in the list."""
    places = np.arange(len(rows), dtype=np.float32)
    activity = {
        "keys": np.array([(key + SALT * branch) % 2**64 for key, branch, _ in rows], np.uint64),
        "stamps": np.array([(time, 0) for _, _, time in rows]),
        "values": places[:, None],
        "fill": np.array([len(rows), 0]),
    }
    table = nest(activity=activity, outcomes={"values": places[:, None, None]})
    return nest(key0=table) | {"clock": np.full(9, clock), "eras": np.array(BRANCHES)}


def row_of_each_key(state):
    events, labels = state["key0.activity.values"].ravel(), state["key0.outcomes.values"].ravel()
    assert events.tolist() == labels.tolist() and state["key0.activity.fill"][0] == len(events)
    return dict(zip(state["key0.activity.keys"].tolist(), events.tolist(), strict=True))


def test_each_key_keeps_the_row_that_the_stream_read():
    in_all_branches = [(1, 0, START), (1, 1, YEAR_2099), (1, 2, RESUMED), (1, 3, 50)]
    only_before, only_after, only_misdated = (2, 0, START), (3, 2, NOW), (4, 1, YEAR_2099)
    state = folded(saved([*in_all_branches, only_before, only_after, only_misdated, *LAST_BEFORE_THE_PAUSE]))
    found = row_of_each_key(state)
    assert {key: found.get(key) for key in (1, 2, 3, 4)} == {1: 2, 2: 4, 3: 5, 4: None}
    assert len(found) == 3 + 4 * len(LAST_BEFORE_THE_PAUSE)  # only the times of those do not tell their branch
    assert "eras" not in state and Clock(state, DAY).latest == NOW


@pytest.mark.parametrize("branch", range(4))
def test_a_row_from_a_branch_that_was_replaced_is_still_found(branch):
    assert row_of_each_key(folded(saved([(7, branch, START + 20 * DAY), *LAST_BEFORE_THE_PAUSE])))[7] == 0


@pytest.mark.parametrize("burst", [YEAR_2099, 50])
def test_a_version_that_was_saved_in_a_burst_of_wrong_dates_goes_on_from_before_it(burst):
    state = folded(saved([(1, 0, START), (1, 1, YEAR_2099), (1, 3, 50), *LAST_BEFORE_THE_PAUSE], clock=burst))
    assert row_of_each_key(state)[1] == 0 and Clock(state, DAY).latest == PAUSED
