"""What format 3 could hold and its fixtures do not."""

import numpy as np
from msgspec.structs import replace

from deepgbm.learner.labels.index import MATCHED, SETTLED
from deepgbm.model.arrays import nest, section, without
from deepgbm.store.log import Log
from deepgbm.store.migrations import upgraded
from deepgbm.store.version import Version
from support import counts, event, joined, label, stored

OLD_CORRECTION = 4


def from_format_3(version, arrays=None, logs=None):
    arrays = arrays or without(version.arrays, "slow_outcomes")
    return upgraded(Version(replace(version.header, format=3), arrays, logs or version.logs))


def with_label_records(version, change):
    """`version`, whose log of labels has the columns that `change` makes of its own."""
    origin = version.header.origin.to_text()
    (records,) = Log(origin, version.logs["labels"]).scan()
    log = Log(origin)
    log.append(change(records.columns))
    return stored(from_format_3(version, logs=version.logs | {"labels": log.save()}))


def saved(session, snapshot):
    return stored(session.save(snapshot.header, 2, "time"))


def test_a_label_that_came_within_its_event_stays_with_it_when_the_id_recurs(snapshot):
    settings = {"label_wait": 10, "lateness": 0, "default_label": "0"}
    first = joined(snapshot, [event("a", 100), label("a", 101)], **settings)
    old = with_label_records(saved(first, snapshot), lambda columns: columns | {"time": np.array([-np.inf])})
    session = joined(old, [event("a", 200, 1)], "restart", 1000, **settings)
    assert session.vitals().recent.labels.tolist() == [1, 0]


def test_a_correction_that_was_learned_is_not_learned_again(snapshot):
    def corrected_to_0(columns):
        assert sorted(columns["kind"]) == [SETTLED, MATCHED]
        is_label = columns["kind"] == MATCHED
        kinds = np.where(is_label, OLD_CORRECTION, SETTLED).astype(np.uint8)
        return columns | {"kind": kinds, "label": np.where(is_label, 0.0, 1.0)}

    first = joined(snapshot, [event("a", 100), label("a", 101)])
    old = with_label_records(saved(first, snapshot), corrected_to_0)
    repeated = joined(old, [label("a", 102, 0)])
    assert counts(repeated.progress.label_outcomes) == {"joined": 1, "duplicate": 1}
    corrected_again = joined(old, [label("a", 102, 1)], "restart", [label("a", 103, 1)])
    assert counts(corrected_again.progress.label_outcomes) == {"joined": 1, "corrected": 1, "duplicate": 1}


def test_counts_of_decisions_and_coverage_get_their_keys(snapshot):
    counted = {"policy.outcomes": np.arange(4), "policy.rolling": np.ones((2, 2)), "quantiles.covered": np.ones(3)}
    arrays = from_format_3(snapshot, snapshot.arrays | counted).arrays
    assert section(arrays, "policy").keys() == {"outcomes", "rolling", "alert_keys", "positive_keys"}
    assert section(arrays, "quantiles").keys() == {"covered", "covered_keys"}


def test_a_model_that_began_in_an_earlier_format_gets_an_entry_for_each_column(snapshot):
    names = "model.layout.table_variety", "model.fallback.trees.known"
    emptied = {name: snapshot.arrays[name][:0] for name in names}
    arrays = from_format_3(snapshot, snapshot.arrays | emptied).arrays
    for name in names:
        assert arrays[name].shape == snapshot.arrays[name].shape != emptied[name].shape


def test_the_nowcast_keeps_its_waiting_events_and_their_labels(snapshot):
    settings = {"label_wait": 1000, "default_label": "0"}
    first = joined(snapshot, [event("a", 100), event("b", 101), label("a", 102)], **settings)
    version = saved(first, snapshot)
    today = section(version.arrays, "slow_outcomes.nowcast")
    old = without(section(today, "sample"), "reported_at") | {"offsets": today["offsets"]}
    old["counts"] = np.array([1, 102, 3, 0, np.nan])
    arrays = without(version.arrays, "slow_outcomes") | nest(slow_outcomes=nest(nowcast=old))
    session = joined(from_format_3(version, arrays), [event("c", 103, 2), label("b", 104)], **settings)
    sample = section(saved(session, snapshot).arrays, "slow_outcomes.nowcast.sample")
    assert np.array_equal(sample["labels"], [1, 1, np.nan], equal_nan=True)
    assert np.array_equal(sample["reported_at"], [np.nan, 104, np.nan], equal_nan=True)
