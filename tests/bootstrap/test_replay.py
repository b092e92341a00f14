import numpy as np
import pytest

from deepgbm.bootstrap.arrivals import Arrivals, Delays
from deepgbm.bootstrap.encoding import blocks
from deepgbm.bootstrap.rehearsal import Rehearsal
from deepgbm.bootstrap.replay import replay
from deepgbm.bootstrap.young_rows import delay_model
from deepgbm.model.data.schema import Rows, Schema
from deepgbm.model.logged import LoggedPredictions

ARRIVALS = Arrivals(events=np.arange(6.0), labels=np.array([3.5, 1.5, 4, np.inf, 9, 5.5]))


def listed(steps):
    return [(step.labels.tolist(), list(range(step.events.start, step.events.stop))) for step in steps]


def numbered_rows(count):
    numbers = np.arange(count, dtype=np.float32)[:, None]
    return Rows(numbers=numbers, categories=np.empty((count, 0), np.uint64), labels=np.ones(count))


def test_a_label_comes_before_the_first_block_that_begins_after_it():
    assert listed(replay(ARRIVALS, blocks(6, 2))) == [([], [0, 1]), ([1], [2, 3]), ([0], [4, 5]), ([2, 5, 4], [])]
    assert listed(replay(ARRIVALS, blocks(6, 2, 2), since=2, until=9)) == [([], [2, 3]), ([0], [4, 5]), ([2, 5], [])]


def test_a_rehearsal_learns_each_label_at_its_time_across_stretches():
    calls = []

    def predict(rows):
        calls.append(("predict", rows.numbers[:, 0].tolist()))
        return LoggedPredictions(**rows.state(), predictions=rows.numbers.astype(float))

    rehearsal = Rehearsal(predict, lambda batch: calls.append(("learn", batch.predictions[:, 0].tolist())), block=2)
    for stretch in (slice(0, 4), slice(4, 6)):
        rehearsal.take(numbered_rows(6)[stretch], ARRIVALS[stretch])
    assert rehearsal.finish() == {}
    assert calls == [
        *(("predict", [0, 1]), ("learn", [1]), ("predict", [2, 3])),
        *(("learn", [0]), ("predict", [4, 5]), ("learn", [2]), ("learn", [5, 4])),
    ]


def test_the_bootstrap_waits_as_long_for_a_default_label_as_the_learner_will():
    random = np.random.default_rng(0)
    times = np.arange(5000.0)
    labels = 1.0 * (random.random(5000) < 0.3)
    label_times = np.where(labels == 1, times + random.exponential(50, 5000), np.nan)
    delays = Delays.of(labels, times, label_times)
    arrivals, _ = delays.arrivals(labels, times, label_times, None)
    schema = Schema(task="binary", label="label", classes=("0", "1"), numeric=("x",))
    assert delays.default_wait == delay_model(schema, numbered_rows(5000), arrivals).waits[1]
    assert delays.default_wait == pytest.approx(50 * np.log(100), rel=0.15)
