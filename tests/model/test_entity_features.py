import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from deepgbm.model import double_buffer, key_index
from deepgbm.model.arrays import copied
from deepgbm.model.changes import ChangedRows, collect_changes
from deepgbm.model.data.schema import Entity, Rows, Schema
from deepgbm.model.features.decoding import RowDecoder
from deepgbm.model.features.entities import clock
from deepgbm.model.features.entities.entity_features import EntityFeatures
from deepgbm.model.features.entities.names import value_names
from deepgbm.store.segments import applied
from support import assert_same_arrays

GAP, SHORT, LONG, UNUSUAL, LAST_LABEL, SAME_FOR, RATE = 0, 1, 3, 5, 8, 10, 13


def schema(cap=1000, columns=("card",)):
    key = Entity(columns=columns, half_lives=(10, 100, 1000), cap=cap, numbers={"amount": 1e4})
    return Schema(task="binary", label="y", numeric=("amount",), categorical=("card", "shop"), time="at", keys=(key,))


def events(at, card="a", amount=1.0, shop="s"):
    given = {"at": at, "card": card, "amount": amount, "shop": shop, "y": None}
    columns = {name: list(v) if isinstance(v, list | np.ndarray) else [v] * len(at) for name, v in given.items()}
    return RowDecoder(schema()).decode(len(at), columns.__getitem__)[0]


def busy(count=300, cards=12, seed=0):
    random = np.random.default_rng(seed)
    at = 5000 + random.integers(0, 4, count).cumsum()
    return events(at.tolist(), random.integers(cards, size=count).tolist(), random.uniform(1, 9, count).tolist())


def having(*batches, cap=1000):
    entities = EntityFeatures(schema(cap))
    for rows in batches:
        entities.observe(rows)
    return entities


def teach(entities, rows, *labels):
    entities.learn(rows, np.array(labels, np.float32)[:, None])


def next_at(entities, at, **fields):
    return entities.look_up_table(events([at], **fields)).remembered[0]


def test_the_values_are_the_decayed_sums_that_their_names_say():
    entities, at, amounts, labels = having(), np.array([100, 130, 400]), np.array([2.0, 8.0, 5.0]), np.array([0, 1, 1])
    teach(entities, entities.observe(events(at.tolist(), amount=amounts.tolist())), *labels)
    names = map(str, value_names(schema(), schema().keys[0]))
    values = dict(zip(names, next_at(entities, 420, amount=20.0), strict=True))
    weights = 0.5 ** ((420 - at) / 1000)
    usual = np.average(amounts, weights=weights)
    expected = {
        "card: time since its last event (seconds)": 20,
        "card: number of recent events (100s)": (0.5 ** ((420 - at) / 100)).sum(),
        "card: amount against its usual (1000s)": 20 / usual - 1,
        "card: earlier y values (the latest)": 1,
        "card: earlier y values (seconds for which it has been the same)": 290,
        "card: earlier y values (mean, 1000s)": np.average(labels, weights=weights),
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_key_never_seen_has_counts_of_zero_and_a_missing_key_has_nothing():
    entities = having(events([1, 2]), events([3], card=None))
    unseen = next_at(entities, 4, card="b")
    assert (unseen[SHORT : LONG + 1] == 0).all() and np.isnan(np.delete(unseen, [1, 2, 3])).all()
    assert np.isnan(next_at(entities, 4, card=None)).all() and entities.sizes == {"card": 1}


def test_of_two_events_at_one_time_the_second_sees_the_first():
    values = having().observe(events([7, 7])).remembered
    assert values[:, SHORT].tolist() == [0, 1] and values[1, GAP] == 0


def test_an_event_out_of_order_sees_the_key_as_it_is_and_counts_as_if_it_had_been_in_order():
    disordered = having(events([100, 108], amount=[1.0, 3.0]))
    late = disordered.observe(events([104], amount=8.0)).remembered[0]
    assert (late[GAP], late[SHORT]) == pytest.approx((8, 1 + 0.5**0.8))
    ordered = having(events([100, 104, 108], amount=[1.0, 8.0, 3.0]))
    np.testing.assert_allclose(next_at(disordered, 120), next_at(ordered, 120), atol=1e-5)


def test_labels_count_by_their_events_times_in_whatever_order_they_come():
    rows = events([100, 200, 300])
    entities, other = having(rows), having(rows)
    teach(entities, rows, 1, 0, 0)
    teach(other, rows[np.array([1, 2, 0])], 0, 0, 1)
    np.testing.assert_allclose(next_at(other, 400), next_at(entities, 400), rtol=1e-5)
    assert (next_at(other, 400)[LAST_LABEL], next_at(other, 400)[SAME_FOR]) == (0, 200)


def test_a_missing_time_is_taken_to_be_the_streams():
    others = events([50] * 9, card="b")
    odd, plain = (having(events([40]), others, events([time])) for time in (None, 50))
    np.testing.assert_array_equal(next_at(odd, 60), next_at(plain, 60))


YEAR, NOW = 31_536_000, 1_700_000_000
TODAY = NOW + 3 * YEAR


@pytest.fixture(autouse=True)
def time_of_day(monkeypatch):
    monkeypatch.setattr(clock, "time_of_day", lambda: 1000 * TODAY)


def shifted(rows, seconds):
    return rows.replace(times=rows.times + seconds)


def through(entities, rows, size=50):
    """The rows' values. Each piece's labels are learned after it."""
    values = []
    for start in range(0, len(rows), size):
        values.append((seen := entities.observe(rows[start : start + size])).remembered)
        teach(entities, seen, *(seen.numbers[:, 0] > 5))
    return np.concatenate(values)


def misdated(how, count, cards=15):
    rows, random = shifted(busy(count, cards=cards, seed=1), NOW), np.random.default_rng(2)
    errors = {
        "2099": 76 * YEAR,
        "ms for s": 999 * rows.times,
        "1970": -rows.times,
        "a year ahead": YEAR,
        "a year behind": -YEAR,
        "hours ahead": 20_000,
        "scattered": random.integers(1, 999, count) * random.choice([-1, 1], count) * YEAR // 50,
    }
    return shifted(rows, errors[how])


def as_mended(rows):
    """Misdated rows as they should count: those ahead at the stream's time, and those behind not at all."""
    ahead = rows[rows.times > NOW + 10_000]
    return shifted(ahead, np.nan)


def trusting():
    """Features that believe every time."""
    entities = having()
    entities._clock.reach = 2**60
    return entities


def steady(count, start, cards=12, seed=0):
    """One event a second."""
    return busy(count, cards, seed).replace(times=start + np.arange(count, dtype=float))


OUTLASTED = [
    *((how, count) for how in ("2099", "ms for s", "1970", "a year behind", "scattered") for count in (1, 7, 3000)),
    *((how, count) for how in ("a year ahead", "hours ahead") for count in (1, 4)),
]


@pytest.mark.parametrize(("how", "count"), OUTLASTED)
class TestWrongDates:
    history = steady(10_000, NOW - 5000)
    rows = shifted(busy(600), NOW)

    def test_they_count_as_events_without_a_time_or_not_at_all(self, how, count):
        plain, disturbed, wrong = having(self.history), having(self.history), misdated(how, count, cards=12)
        for part in (self.rows[:200], self.rows[200:400], self.rows[400:]):
            np.testing.assert_allclose(through(disturbed, part), through(plain, part), 1e-5, 1e-6)
            disturbed.observe(wrong)
            plain.observe(as_mended(wrong))
            disturbed = EntityFeatures(schema(), copied(disturbed.state()))

    def test_they_and_their_labels_change_nothing_for_other_keys(self, how, count):
        plain, disturbed = having(self.history), having(self.history)
        wrong = events(misdated(how, count).times.tolist(), card="other")
        for part in (self.rows[:200], self.rows[200:400], self.rows[400:]):
            np.testing.assert_array_equal(through(disturbed, part), through(plain, part))
            through(disturbed, wrong)

    @pytest.mark.parametrize("seen_by", ["the scorer", "the learner", "both"])
    def test_a_scorer_counts_them_as_the_learner_does(self, how, count, seen_by):
        learner, wrong = having(self.history, self.rows[:300]), misdated(how, count, cards=12)
        local = learner.new_local_events()
        if seen_by != "the learner":
            learner.observe_locally(wrong, local)
        if seen_by != "the scorer":
            learner.observe(wrong)
        expected = having(self.history, self.rows[:300], wrong).observe(self.rows[300:]).remembered
        np.testing.assert_allclose(learner.observe_locally(self.rows[300:], local).remembered, expected, 1e-4, 1e-5)


def test_the_late_label_of_a_misdated_event_does_not_outweigh_those_that_follow():
    rows, wrong = events(list(range(NOW, NOW + 9000, 10))), events([NOW + 76 * YEAR])
    entities = having(rows[:100], wrong, rows[100:])
    teach(entities, rows[:100], *[0] * 100)
    teach(entities, wrong, 1)
    teach(entities, rows[100:200], *[0] * 100)
    found = next_at(entities, NOW + 9000)
    assert found[LAST_LABEL] == 0 and found[RATE] < 0.01


def test_a_burst_from_1970_is_not_believed_just_after_a_pause():
    before, after = steady(300, NOW), steady(100, NOW + 3000)
    disturbed = having(before, after[:10], misdated("1970", 500, cards=12))
    expected = having(before, after[:10]).observe(after[10:]).remembered
    np.testing.assert_allclose(disturbed.observe(after[10:]).remembered, expected, 1e-5, 1e-6)


@pytest.mark.parametrize("how", ["2099", "1970", "scattered"])
def test_a_pause_just_after_a_burst_is_followed_at_the_fifth_event(how):
    entities = having(steady(4000, NOW), misdated(how, 3000), steady(10, NOW + 4000))
    counts = entities.observe(events([NOW + YEAR] * 5, card=3)).remembered[:, LONG]
    assert counts[3] > 50 and counts[4] == 0


@pytest.mark.parametrize("count", [7, 3000])
@pytest.mark.parametrize("how", ["a year ahead", "hours ahead"])
def test_a_burst_that_passes_for_a_pause_harms_only_its_own_keys_and_that_fades(how, count):
    plain, disturbed, rows = having(), having(), steady(15_000, NOW, cards=24)
    for features in (plain, disturbed):
        through(features, rows[:2000])
    through(disturbed, misdated(how, count, cards=12))
    found, expected = through(disturbed, rows[2000:]), through(plain, rows[2000:])
    is_other_key = ~np.isin(rows[2000:].categories[:, 0], misdated(how, count, cards=12).categories[:, 0])
    np.testing.assert_array_equal(found[is_other_key], expected[is_other_key])
    np.testing.assert_allclose(found[-500:], expected[-500:], 0.02, 0.02)


def test_late_labels_are_the_latest_again_once_a_burst_is_taken_back():
    entities, rows = having(steady(300, NOW - 300)), events(list(range(NOW, NOW + 100)))
    teach(entities, entities.observe(events([NOW + YEAR] * 20)), *[1] * 20)
    entities.observe(rows)
    teach(entities, rows[:50], *[0] * 50)
    assert next_at(entities, NOW + 100)[LAST_LABEL : SAME_FOR + 1].tolist() == [0, 51, 100]


def with_a_wrong_producer(error, batch):
    """A stream, and the same with the dates of three batches in ten wrong."""
    rows = steady(30_000, NOW)
    is_wrong = np.arange(len(rows)) // batch % 10 >= 7
    return rows, shifted(rows, error * is_wrong), is_wrong


@pytest.mark.parametrize("batch", [1, 10, 100])
@pytest.mark.parametrize("error", [20_000, YEAR, 76 * YEAR, -20_000, -NOW])
def test_a_producer_with_a_wrong_clock_does_no_lasting_harm(error, batch):
    rows, mixed, is_wrong = with_a_wrong_producer(error, batch)
    found = having().observe(mixed).remembered[~is_wrong]
    expected = having().observe(rows if error > 0 else rows[~is_wrong]).remembered
    expected = expected[~is_wrong] if error > 0 else expected
    np.testing.assert_allclose(found[-3000:, LONG], expected[-3000:, LONG], rtol=0.1)  # a batch is counted 300 s early


def test_a_pause_is_followed_at_the_fifth_event_again_once_a_wrong_producer_is_gone():
    entities = having(with_a_wrong_producer(YEAR, 100)[1], steady(11_000, NOW + 30_000))
    counts = entities.observe(events([NOW + YEAR] * 5, card=3)).remembered[:, LONG]
    assert counts[3] > 50 and counts[4] == 0


@given(cuts=st.lists(st.integers(0, 900), max_size=4))
def test_wrong_dates_are_judged_alike_wherever_batches_are_cut_and_saved(cuts):
    rows = Rows.join([steady(300, NOW), misdated("scattered", 100), with_a_wrong_producer(YEAR, 10)[1][300:800]])
    entities, found = having(), []
    for piece in np.split(np.arange(len(rows)), sorted(cuts)):
        found.append(entities.observe(rows[piece]).remembered)
        entities = EntityFeatures(schema(), copied(entities.state()))
    np.testing.assert_array_equal(np.concatenate(found), having().observe(rows).remembered)


@pytest.mark.parametrize("pause", [4000, YEAR // 4])
def test_a_stream_that_resumes_after_long_gaps_goes_on_from_what_it_knew(pause):
    parts = [shifted(busy(100, cards=40, seed=gap), NOW + pause * gap) for gap in range(9)]
    entities, continuous, late = having(), trusting(), None
    for part in parts:
        for features in (entities, continuous):  # the first few events after a gap must bear its time out
            features.observe(events([float(part.times[0])] * 4, card=None))
        np.testing.assert_array_equal(*(features.look_up_table(part).remembered for features in (entities, continuous)))
        np.testing.assert_array_equal(*(features.observe(part).remembered for features in (entities, continuous)))
        for features in (entities, continuous) if late else ():  # labels come after the gap
            teach(features, late, *(late.numbers[:, 0] > 5))
        late = part


def test_a_stream_whose_every_step_is_a_jump_is_believed():
    sparse = events(list(range(NOW + 5000, NOW + 100_000, 5000)))
    gaps = having(steady(300, NOW)).observe(sparse).remembered[:, GAP]
    assert (gaps[5:] == 5000).all()


def test_a_pause_that_is_short_for_an_entity_is_believed_by_it_at_once():
    slow = Entity(columns=("shop",), half_lives=(1e4, 1e5, 1e6), cap=10, numbers={})
    entities = EntityFeatures(replace(schema(), keys=(*schema().keys, slow)))
    entities.observe(events([NOW] * 20))
    found = entities.observe(events([NOW + 50_000])).remembered[0]
    assert (found[GAP], found[len(value_names(schema(), schema().keys[0])) + GAP]) == (0, 50_000)


@pytest.mark.parametrize("jump", [76 * YEAR, -YEAR])
def test_a_stream_that_stays_at_an_unlikely_time_is_followed_in_the_end(jump):
    entities = having(steady(11_000, NOW), steady(clock.MOST_VOTES + 100, NOW + jump))
    entities.observe(events([NOW + jump + 10_200], card=3))
    assert next_at(entities, NOW + jump + 10_230, card=3)[GAP] == 30


def test_a_rollback_over_a_gap_keeps_the_earlier_labels():
    through(earlier := having(), shifted(busy(), NOW))
    probe = events([NOW + 2 * YEAR] * 5, card=3)
    expected = earlier.look_up_table(probe).remembered[-1, LAST_LABEL:]
    through(later := EntityFeatures(schema(), copied(earlier.state())), shifted(busy(seed=1), NOW + YEAR))
    earlier.take_events_of(later)
    np.testing.assert_array_equal(earlier.look_up_table(probe).remembered[-1, LAST_LABEL:], expected)


def test_a_scorer_takes_up_deltas_without_copying_or_indexing_all_keys(monkeypatch):
    monkeypatch.setattr(double_buffer, "_LARGE_BYTES", 0)
    rows, built, build = busy(1200, cards=400), [], key_index.build_index
    learner, held = having(rows[:200], cap=180), []
    state = dict(collect_changes(learner.state(), learner.touched()))
    monkeypatch.setattr(key_index, "build_index", lambda *given: built.append(1) or build(*given))
    for start in range(200, 1200, 20):
        through(learner, rows[start : start + 20])
        built.clear()
        state = applied(state, collect_changes(learner.state(), learner.touched()))
        scorer, probe = EntityFeatures(schema(180), state), shifted(rows[:100], 900)
        assert start < 600 or len(built) == 1  # that of an empty table
        np.testing.assert_array_equal(scorer.look_up_table(probe).remembered, learner.look_up_table(probe).remembered)
        held.append(state["key0.activity.values"].ctypes.data)
    assert len(set(held[-20:])) == 2


def test_an_absurd_number_is_limited_and_a_missing_one_leaves_the_usual_alone():
    assert next_at(having(events([1, 1], amount=[4.0, None])), 2, amount=8.0)[UNUSUAL] == pytest.approx(1)
    assert next_at(having(events([1], amount=1e30)), 2, amount=5e3)[UNUSUAL] == pytest.approx(-0.5)


def test_a_pair_of_columns_is_one_key():
    rows = events([1, 1, 1, 1], card=["a", "a", "b", "a"], shop=["s", "t", "s", "s"])
    assert EntityFeatures(schema(columns=("card", "shop"))).observe(rows).remembered[:, SHORT].tolist() == [0, 0, 0, 1]


def test_at_the_cap_idle_keys_make_way_and_take_their_labels_with_them():
    cards = [f"once{n}" if n % 4 else "busy" for n in range(4000)]
    entities, rows = having(cap=50), events(list(range(4000)), cards)
    for start in range(0, 4000, 100):
        seen = entities.observe(rows[start : start + 100])
        assert np.isnan(seen.remembered[np.arange(100) % 4 > 0, LAST_LABEL]).all()
        teach(entities, seen, *[1] * 100)
    assert entities.sizes == {"card": 50} and len(entities.state()["key0.outcomes.values"]) == 50
    assert next_at(entities, 4000, card="busy")[LONG] == pytest.approx(
        (0.5 ** (np.arange(1, 1001) * 4 / 1000)).sum(), 1e-3
    )
    assert next_at(entities, 4000, card="once1")[LONG] == 0


@given(cut=st.integers(0, 300), cap=st.sampled_from([5, 1000]))
def test_saving_and_going_on_anywhere_equals_never_stopping(cut, cap):
    rows, whole = busy(), having(cap=cap)
    expected = whole.observe(rows).remembered
    resumed = EntityFeatures(schema(cap), copied(having(rows[:cut], cap=cap).state()))
    np.testing.assert_array_equal(resumed.observe(rows[cut:]).remembered, expected[cut:])
    assert_same_arrays(resumed.state(), whole.state())


def test_the_changes_hold_only_the_touched_rows_and_lead_to_the_whole_state():
    entities = having(old := busy(cards=60), cap=60)
    before = dict(collect_changes(entities.state(), entities.touched()))
    teach(entities, old[:2], 1, 1)
    entities.observe(events([9000] * 3, ["x", "y", "z"]))
    changes = collect_changes(entities.state(), entities.touched())
    assert max(len(change.rows) for change in changes.values() if isinstance(change, ChangedRows)) <= 5
    assert_same_arrays(applied(before, changes), entities.state())


def test_doubted_labels_are_hidden_and_can_be_taken_back_while_their_events_stay():
    entities = having(rows := events([1, 2, 3]))
    teach(entities, rows[:1], 0)
    entities.keep_labels()
    teach(entities, rows[1:], 1, 1)
    assert next_at(entities, 4)[RATE] > 0.6
    assert entities.observe(events([4]), distrust_labels=True).remembered[0, RATE] == 0
    entities.take_back_labels()
    assert next_at(entities, 5)[RATE] == 0 and next_at(entities, 5)[LONG] > 3.9


class TestAScorer:
    def test_it_gets_the_learners_values_however_far_the_saved_memory_lags(self):
        rows = busy()
        expected, local = having().observe(rows).remembered, having(rows[:20]).new_local_events()
        for start, saved in ((20, 20), (100, 20), (200, 150)):
            entities, stop = having(rows[:saved]), start // 100 * 100 + 100
            before = copied(entities.state())
            np.testing.assert_allclose(
                entities.observe_locally(rows[start:stop], local).remembered, expected[start:stop], 1e-4, 1e-5
            )
            assert_same_arrays(entities.state(), before)

    def test_it_takes_up_the_events_that_other_scorers_got(self):
        rows, local = events(list(range(100, 200))), having(events([99])).new_local_events()
        having(events([99])).observe_locally(rows[np.arange(0, 98, 2)], local)
        counted = having(rows[:90]).observe_locally(rows[99:], local).remembered[0, LONG]
        assert counted == pytest.approx((0.5 ** (np.arange(10, 100) / 1000)).sum(), 1e-4)

    def test_behind_the_learner_it_neither_counts_an_event_twice_nor_reads_its_label(self):
        entities, rows = having(), events([100, 105, 110], amount=[2.0, 3.0, 9.0])
        teach(entities, entities.observe(rows[:1]), 0)
        entities.keep_labels()
        first_time = entities.observe(rows[1:])
        teach(entities, first_time, 1, 1)
        again = entities.look_up_table(rows).remembered
        np.testing.assert_allclose(again[2], first_time.remembered[1], 1e-4, 1e-5)
        assert again[1, LAST_LABEL] == 0 and math.isnan(again[0, LAST_LABEL])
