"""A wrong timestamp must not move the stream's clock."""

import math

import pytest

from deepgbm.online.timestamps import Timekeeper
from support import event

NOW = 100_000


def checked(*fetches, stream_time=-math.inf):
    """Only the last fetch reaches the end of the partition."""
    keeper, times = Timekeeper(), []
    for fetch in fetches:
        records = keeper.checked([event("e", time) for time in fetch], fetch is fetches[-1], NOW, stream_time)
        times += [record.timestamp // 1000 for record in records]
    return times


@pytest.mark.parametrize("wrong", [NOW - 10, 10**12])
@pytest.mark.parametrize("cut", range(1, 12))
def test_a_record_far_ahead_of_its_neighbours_gets_their_time_wherever_the_fetch_ends(wrong, cut):
    times = [*(before := range(100, 600, 100)), wrong, *(after := range(600, 1200, 100))]
    assert checked(times[:cut], times[cut:]) == [*before, pytest.approx(700, abs=100), *after]


def test_a_last_record_in_the_future_gets_the_time_that_the_stream_has_reached():
    assert checked([100, 10**12], stream_time=103) == [100, 103]
    assert checked([100, 10**12]) == [100, 100]
    assert checked([10**12]) == [NOW]


@pytest.mark.parametrize("times", [[1, 2, 9000, 9001, 9002], [9000, 9001, 9002, 9003, 5, 9004, 9005], [1, 900, 9000]])
def test_pauses_and_late_records_are_left_as_they_are(times):
    assert checked(times) == checked(times[:2], times[2:]) == times
