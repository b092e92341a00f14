"""A wrong timestamp must not move the stream's clock."""

import math

import pytest

from deepgbm.online.records.timestamps import Timekeeper
from support import event

NOW = 100_000


def checked(*fetches, stream_time=-math.inf):
    """Only the last fetch reaches the end of the partition, and then two seconds pass."""
    keeper, times = Timekeeper(5), []
    for fetch, now in [*((fetch, NOW) for fetch in fetches), ([], NOW + 2)]:
        ended = fetch is fetches[-1] or now > NOW
        records, _ = keeper.checked([event("e", time) for time in fetch], ended, now, stream_time)
        times += [record.timestamp // 1000 for record in records]
    return times


@pytest.mark.parametrize("wrong", [NOW - 1000, 10**12, 0])
@pytest.mark.parametrize("count", [1, 4, 300])
@pytest.mark.parametrize("cut", [1, 401, 402, 403, 600, 710])
def test_wrong_records_get_the_time_before_them_wherever_the_fetch_ends(wrong, count, cut):
    times = [*(before := range(100, 501)), *[wrong] * count, *(after := range(600, 9000, 10))]
    assert checked(times[:cut], times[cut:]) == [*before, *[500] * count, *after]


def test_a_partition_that_begins_with_wrong_records_takes_the_first_true_time():
    assert checked([10**12] * 3, [9000, 100, 101, 102]) == [100] * 5 + [101, 102]
    assert checked([10**12]) == [NOW + 2]


def test_live_a_record_from_the_future_goes_on_at_once_with_the_streams_time():
    keeper = Timekeeper(5)
    assert len(keeper.checked([event("e", NOW - 1)], True, NOW, -math.inf)[0]) == 1
    [record], _ = keeper.checked([event("e", 10**12)], True, NOW + 3600, NOW + 3599)
    assert record.timestamp == 1000 * (NOW + 3599)


def test_a_replay_that_is_read_as_it_is_written_waits_a_moment_after_a_leap():
    keeper, times = Timekeeper(5), []
    for fetch in ([100, 101], [9000], [102, 103]):
        times += [r.timestamp // 1000 for r in keeper.checked([event("e", t) for t in fetch], True, NOW, 100)[0]]
    assert times == [100, 101, 101, 102, 103]


@pytest.mark.parametrize("times", [[1, 2, 9000, 9001, 9002], [9000, 9004, 9001, 9003, 9005], [1, 900, 9000]])
def test_pauses_and_slightly_late_records_are_left_as_they_are(times):
    assert checked(times) == checked(times[:2], times[2:]) == times
