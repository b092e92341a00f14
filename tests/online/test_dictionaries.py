"""A few dictionaries are decoded without a data frame, and must give what a table of them gives."""

import functools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from deepgbm.model.errors import DeepGBMError
from deepgbm.model.logged import LoggedPredictions
from deepgbm.model.model import Model
from deepgbm.online import OnlineModel, Predictor
from deepgbm.online.dictionaries import DictionaryDecoder
from deepgbm.store.directory import VersionStore
from support import assert_same_arrays, posts, rows_of, table, trained

NUMBERS = st.none() | st.floats() | st.integers(-(10**20), 10**20)
ODD = st.sampled_from([True, "7.0", " c1 ", "null", "", "1,5", "\ud83d", 7, 7.0, 1.5, float("nan"), 10**400, None])


@functools.cache
def first_version():
    frame = posts(1500).with_columns(table(1500).select("x", "city"), at=1.7e9 + 60 * pl.int_range(1500))
    return trained(frame.drop("tags"), time="at", entity=["city"], text=["title"]).first_version()


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "x": NUMBERS | ODD,
                "city": st.just("c1") | ODD,
                "title": st.just("old1 old2") | ODD,
                "at": st.sampled_from([1.7e9, 1_700_000_000, "2023-11-15T10:00:00Z", None, "soon"]),
                "label": st.sampled_from([0, 1, 1.0, True, "1", None, "maybe"]),
            },
            optional={"id": ODD, "stranger": ODD},
        ),
        min_size=1,
        max_size=2,
    )
)
def test_what_is_decoded_is_what_a_table_gives(dictionaries):
    schema = first_version().header.origin.schema
    if decoded := DictionaryDecoder(schema).decode(dictionaries, labelled=True):
        assert_same_arrays(decoded.rows.state(), rows_of(dictionaries, schema).state())


@functools.cache
def with_lists_and_derived_columns():
    frame = posts(1500).drop("title").with_columns(table(1500).select("x", "city"))
    frame = frame.with_columns(place=pl.concat_list("x", pl.col("x") ** 2))
    derive = ["twice=x * 2", "side=CASE WHEN twice > 0 THEN city ELSE 'none' END"]
    return trained(frame, derive=derive, vector=["place"], list=["tags"]).first_version().header.origin.schema


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "x": st.floats(-9, 9) | NUMBERS | ODD,
                "city": st.just("c1") | ODD,
                "tags": st.lists(st.sampled_from(["t1", "t2"]) | ODD, max_size=2) | ODD,
                "place": st.lists(st.floats() | ODD, min_size=2, max_size=2) | st.sampled_from([[], [1], None]),
            },
            optional={"twice": ODD},
        ),
        min_size=1,
        max_size=2,
    )
)
def test_lists_and_derived_columns_are_what_a_table_gives(dictionaries):
    schema = with_lists_and_derived_columns()
    dictionaries = [fields | {"label": 1} for fields in dictionaries]
    if decoded := DictionaryDecoder(schema).decode(dictionaries, labelled=True):
        assert_same_arrays(decoded.rows.state(), rows_of(dictionaries, schema).state())


def test_usual_lists_and_derived_columns_need_no_table():
    schema = with_lists_and_derived_columns()
    fields = {"x": 1.5, "city": "c1", "tags": ["t1"], "place": [1, 2.5]}
    rows = DictionaryDecoder(schema).decode(fields, labelled=False).rows
    assert rows.numbers[0, schema.numeric.index("twice")] == 3 and "twice" not in fields


@pytest.mark.parametrize("size", [1, 10])
def test_rows_that_were_just_predicted_are_learned_without_another_pass(model, monkeypatch, size):
    rows = table(600, seed=3).to_dicts()
    passes = []
    predict = Model.predict
    monkeypatch.setattr(Model, "predict", lambda *given, **named: passes.append(named) or predict(*given, **named))

    def learned():
        passes.clear()
        online = OnlineModel(model)
        frames = []
        for start in range(0, len(rows), size):
            online.predict(rows[start : start + size])
            frames.append(online.learn(rows[start : start + size]))
        return pl.concat(frames), passes.count({"new": True})

    once, passes_once = learned()
    monkeypatch.setattr(LoggedPredictions, "with_labels_of", lambda _, labelled: labelled)
    twice, passes_twice = learned()
    assert (passes_once, passes_twice) == (600 // size, 1200 // size)
    assert_frame_equal(once, twice, check_exact=True)


def test_usual_rows_need_no_table_and_get_its_answers(tmp_path, monkeypatch):
    VersionStore(tmp_path).write(first_version())
    frame = posts(300, seed=1).with_columns(table(300, seed=1).select("x", "city"), at=1.8e9 - pl.int_range(300))
    rows = frame.drop("tags").with_columns(stranger=1).to_dicts()
    assert DictionaryDecoder(first_version().header.origin.schema).decode(rows[:5], labelled=True)

    def answers():
        model = OnlineModel(tmp_path)
        frames = [model.predict(rows[0]), model.learn(rows[0]), model.learn(rows[1:150]), model.predict(rows[150:])]
        return pl.concat([*frames, model.learn(rows[150:]), Predictor(tmp_path).predict(rows[:9])])

    quick = answers()
    monkeypatch.setattr(DictionaryDecoder, "decode", lambda *_, **__: None)
    assert_frame_equal(quick, answers())
    assert np.std(quick["prediction"].to_numpy()) > 0.1


def test_what_was_learned_keeps_nothing_of_the_callers_array(snapshots, tmp_path):
    VersionStore(tmp_path).write(snapshots("regression"))
    labels = np.arange(1.0, 51)
    online = OnlineModel(tmp_path)
    online.learn(table(50).with_columns(pl.Series("label", labels)))
    labels[:] = 0
    online.save()
    assert VersionStore(tmp_path).latest().arrays["recent.labels"][-50:].tolist() == list(range(1, 51))


def test_a_bad_value_gets_the_tables_error(model):
    with pytest.raises(DeepGBMError, match="row 2 of the table: field 'x' is not a number"):
        OnlineModel(model).predict([{"x": 1, "y": 1, "city": "c1"}, {"x": "much", "y": 1, "city": "c1"}])
