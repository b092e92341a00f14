"""Several learners' contributions, without Kafka."""

import numpy as np
import pytest

from deepgbm.learner.monitoring.status import LearnerNote
from deepgbm.model.arrays import section
from deepgbm.model.evidence import evidence_between, with_evidence
from deepgbm.online.distributed.contribution import Contribution
from deepgbm.online.distributed.mapper import MapperSession
from deepgbm.online.distributed.reducer import Reducer
from deepgbm.online.follower import Follower
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.store.directory import VersionStore
from deepgbm.store.writer import VersionWriter
from support import Record, checksum, encoded, table


def observed(weights, value, precision):
    """The textbook update of a Gaussian whose prior variance is 1."""
    variance = 1 - weights[1]
    gain = variance / (variance + 1 / precision)
    return np.array([weights[0] + gain * (value - weights[0]), 1 - variance * (1 - gain)])


def test_the_evidence_of_two_learners_adds_up_to_what_one_learns_from_both():
    start, first, second = np.array([0.3, 0.5]), (2.0, 0.7), (-1.0, 1.9)
    merged = start
    for observation in (first, second):
        merged = with_evidence(merged, evidence_between(start, observed(start, *observation)))
    assert merged == pytest.approx(observed(observed(start, *first), *second), abs=1e-6)


@pytest.fixture
def handed_in(model):
    """The reducer's session, and a function that makes one learner's contribution for some offsets."""
    version, values = (store := VersionStore(model)).latest(), encoded(table(12_000, seed=1))
    session = LearningSession(version)
    (writer := VersionWriter(store, session.save_changes(version.header, 2, "start"), 1)).write_first()
    follower = Follower(store)
    for _ in range(2):  # only a second beat shows that the learner lives
        writer.write_delta(*Reducer().described(session))
        follower.follow(0)
    mapper = MapperSession(follower.current.model, 2, follower.current.operators, LearningOptions().inputs)
    mapper.begin("run", follower.current, False)

    def contribute(number, start, end):
        mapper.take([Record(values[offset], offset) for offset in range(start, end)], 2e9)
        place = {"starts": {"events": {0: start}}, "ends": {"events": {0: end}}, "watermark": 0}
        contribution, arrays = mapper.end_round(
            number, note=LearnerNote(name="", partitions={}, lag={}, staleness=0), **place
        )
        mapper.begin_round(follower.current, False)
        return contribution.to_bytes(arrays)

    return session, contribute


def test_rows_and_evidence_together_count_each_event_once(handed_in):
    (session, contribute), reducer = handed_in, Reducer()
    first, second = (Contribution.from_bytes(contribute(*span)) for span in [(1, 0, 6000), (2, 6000, 12_000)])
    assert section(second.arrays, "evidence")["events"][0] > 4000
    assert [reducer.merge(session, contribution) for contribution in (first, second, second)] == [6000, 6000, 0]
    session.flush()
    assert session.outcomes["learned"] == 12_000
    assert session.progress.learned_checksum == checksum((0, offset) for offset in range(12_000))


def test_after_a_missing_contribution_the_learner_is_told_to_start_again(handed_in):
    (session, contribute), reducer = handed_in, Reducer()
    first, _, third = (Contribution.from_bytes(contribute(n + 1, 100 * n, 100 * n + 100)) for n in range(3))
    assert (reducer.merge(session, first), reducer.merge(session, third)) == (100, 0)
    receipt = reducer.receipt(session)
    assert (receipt.offsets, receipt.refused) == ({"events": {0: 100}}, ["run"])


def test_a_damaged_contribution_is_not_read(handed_in):
    data = bytearray(handed_in[1](1, 0, 100))
    data[len(data) // 2] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        Contribution.from_bytes(bytes(data))
