import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from deepgbm.model import DeepGBMError
from deepgbm.model.arrays import section
from deepgbm.online.requests import submit
from deepgbm.store.directory import VersionStore
from deepgbm.store.requests import new_request, waiting
from support import Record, assert_same_arrays, encoded, joining, process, records, table, trained


@pytest.fixture
def used(model, snapshot):
    """A model whose version 2 has learned 512 events, has 88 in its mini-batch, and 10 that wait."""
    store, learner = VersionStore(model), joining(snapshot)
    learner.take(records(*encoded(table(600, seed=1, first=10))), 0)
    learner.take(records(*encoded(table(10).drop("label"))), 0)
    learner.progress.offsets = {"events": {0: 610}}
    store.write(learner.save(snapshot.header, 2, "time"))
    return store


def test_a_rollback_is_a_new_version_with_the_old_model_and_todays_progress(used):
    header = submit(used, new_request("rollback", 1))
    assert (header.version, header.serving, header.progress.undone) == (3, 3, 512)
    assert (header.progress.offsets, header.progress.outcomes) == (
        {"events": {0: 610}},
        used.header(2).progress.outcomes,
    )
    assert_same_arrays(section(used.read(3).arrays, "model"), section(used.read(1).arrays, "model"))
    assert not waiting(used)


def test_a_pause_skips_events_and_counts_them(used):
    submit(used, new_request("pause"))
    learner = Learner(used.latest())
    process(learner, table(168))
    assert learner.progress.outcomes["paused"] == 256
    assert_same_arrays(learner.model.state(), section(used.read(2).arrays, "model"))
    assert not submit(used, new_request("resume")).progress.paused


def test_a_pin_chooses_the_version_that_is_served(used):
    assert submit(used, new_request("pin", 1)).serving == 1
    assert submit(used, new_request("unpin")).serving == 2


def test_a_request_for_a_missing_version_leaves_nothing_behind(used):
    with pytest.raises(DeepGBMError, match="no version 7"):
        submit(used, new_request("rollback", 7))
    assert (used.numbers(), waiting(used)) == ([1, 2], [])


def test_a_new_bootstrap_keeps_the_position_and_the_events_that_wait(used):
    wider = trained(table(500).drop("y").with_columns(z=pl.col("x") * 2, shop=pl.col("city"))).first_version()
    header = submit(used, new_request("bootstrap"), wider)
    assert (header.snapshot, header.model_id, header.progress.offsets) == (
        3,
        used.header(1).model_id,
        {"events": {0: 610}},
    )
    learner = joining(used.latest())
    learner.take([Record(b'{"id": "e3", "label": 1}', topic="labels")], 0)
    learner.flush()
    assert learner.progress.outcomes["learned"] == 601
    np.testing.assert_allclose(learner.vitals().recent.numbers[-1], [table(10)["x"][3], np.nan], 1e-6)
    with pytest.raises(DeepGBMError, match="another bootstrap"):
        submit(used, new_request("pin", 2))
    submit(used, new_request("rollback", 2))
    assert Learner(used.latest()).model.schema.numeric == ("x", "y")


def test_a_bootstrap_for_another_task_is_refused_while_events_wait(used, snapshots):
    with pytest.raises(DeepGBMError, match="lacks their task"):
        submit(used, new_request("bootstrap"), snapshots("regression"))
