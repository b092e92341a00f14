import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepgbm.model import double_buffer, key_index
from deepgbm.model.arrays import copied
from deepgbm.model.changes import ChangedRows, collect_changes
from deepgbm.model.data.schema import Entity, Schema
from deepgbm.model.features.decoding import RowDecoder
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


def shifted(rows, seconds):
    return rows.replace(times=rows.times + seconds)


def through(entities, rows, size=50):
    """The rows' values. Each piece's labels are learned after it."""
    values = []
    for start in range(0, len(rows), size):
        values.append((seen := entities.observe(rows[start : start + size])).remembered)
        teach(entities, seen, *(seen.numbers[:, 0] > 5))
    return np.concatenate(values)


def misdated(how, count):
    rows, random = shifted(busy(count, cards=15, seed=1), NOW), np.random.default_rng(2)
    scattered = random.integers(1, 999, count) * random.choice([-1, 1], count) * YEAR // 50
    return shifted(rows, {"ahead": YEAR, "behind": -YEAR, "hours ahead": 20_000, "scattered": scattered}[how])


@pytest.mark.parametrize("count", [1, 7, 3000])
@pytest.mark.parametrize("how", ["ahead", "behind", "hours ahead", "scattered"])
class TestWrongDates:
    rows = shifted(busy(600), NOW)

    def test_they_and_their_labels_change_nothing_for_other_events_of_the_same_keys(self, how, count):
        plain, disturbed = having(), having()
        for part in (self.rows[:200], self.rows[200:400], self.rows[400:]):
            np.testing.assert_array_equal(through(disturbed, part), through(plain, part))
            through(disturbed, misdated(how, count))
            disturbed = EntityFeatures(schema(), copied(disturbed.state()))

    @pytest.mark.parametrize("seen_by", ["the scorer", "the learner", "both"])
    def test_nor_for_a_scorer(self, how, count, seen_by):
        through(entities := having(), self.rows[:300])
        expected, local = entities.look_up_table(self.rows[300:]).remembered, entities.new_local_events()
        entities.observe_locally(self.rows[300:400], local)
        if seen_by != "the learner":
            entities.observe_locally(misdated(how, count), local)
        if seen_by != "the scorer":
            through(entities, misdated(how, count))
        np.testing.assert_array_equal(entities.observe_locally(self.rows[400:], local).remembered, expected[100:])


def test_a_stream_that_resumes_after_long_gaps_goes_on_from_what_it_knew():
    parts = [shifted(busy(100, cards=40, seed=gap), NOW + 4000 * gap) for gap in range(9)]
    entities, continuous, late = having(), having(), None
    continuous._timeline.reach = 2**60
    for part in parts:
        for features in (entities, continuous):  # the first few events after a gap must bear its time out
            features.observe(events([float(part.times[0])] * 5, card=None))
        np.testing.assert_array_equal(*(features.look_up_table(part).remembered for features in (entities, continuous)))
        np.testing.assert_array_equal(*(features.observe(part).remembered for features in (entities, continuous)))
        for features in (entities, continuous) if late else ():  # labels come after the gap
            teach(features, late, *(late.numbers[:, 0] > 5))
        late = part


@pytest.mark.parametrize("turns_out", ["wrong dates", "a gap"])
def test_the_same_clock_jump_can_turn_out_either_way(turns_out):
    """No mending of the jump's times could pass both, since they are answered before the stream goes on."""
    before = shifted(busy(), NOW)
    jump = [events([NOW + YEAR + 5000] * 5, card=None), shifted(busy(seed=1), NOW + YEAR)]
    if turns_out == "wrong dates":
        after = shifted(busy(seed=2), NOW + 600)
        expected = having(before)
    else:
        after = shifted(busy(seed=2), NOW + YEAR + 600)
        expected = having()
        expected._timeline.reach = 2**60  # so it believes every time
        for rows in (before, *jump):
            expected.observe(rows)
    np.testing.assert_array_equal(having(before, *jump).observe(after).remembered, expected.observe(after).remembered)


def test_a_rollback_over_a_gap_keeps_the_earlier_labels():
    through(earlier := having(), shifted(busy(), NOW))
    expected = next_at(earlier, NOW + 2 * YEAR, card=3)[LAST_LABEL:]
    through(later := EntityFeatures(schema(), copied(earlier.state())), shifted(busy(seed=1), NOW + YEAR))
    earlier.take_events_of(later)
    np.testing.assert_array_equal(next_at(earlier, NOW + 2 * YEAR, card=3)[LAST_LABEL:], expected)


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
