"""--init-score: the column's role, and which of its values are read or refused."""

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.examination import Examined
from deepgbm.model import DeepGBMError
from deepgbm.model.data.column_change import ColumnChange, dropped_and_added, renamed
from deepgbm.model.data.schema import Schema
from deepgbm.model.features.decoding import RowDecoder
from deepgbm.online import OnlineModel, Predictor, backtest
from deepgbm.online.records.choice_requests import RequestDecoder
from deepgbm.store.directory import VersionStore
from support import QUICK, deepgbm, joining, records, refusal, rows_of, shown_items, table

SETTINGS = {"label": "label", "id": "id", "init_score": "old"}


def scored(count, task="binary", seed=0):
    """With the chances of a good model, which also knows something that no column tells."""
    frame = table(count, seed=seed)
    noise = np.random.default_rng(seed + 100).normal(size=count)
    chances = 1 / (1 + np.exp(-(4 * frame["label"].to_numpy() - 2 + 2 * noise)))
    return table(count, task, seed).with_columns(old=chances)


def schema_of(frame, **settings):
    return Examined.of(frame, SETTINGS | settings).schema


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A model whose init score is its baseline too."""
    out = tmp_path_factory.mktemp("init_score")
    bootstrap(scored(1500), out=out, baseline_column="old", **SETTINGS, **QUICK)
    return out


@pytest.mark.parametrize(
    ("name", "values", "settings"),
    [
        ("old_id", pl.int_range(300) % 2, {}),
        ("old", pl.col("old").cast(pl.String), {}),
        ("old", pl.lit(None, pl.Float64), {}),
        ("old", pl.col("old"), {"baseline_column": "old"}),
        ("old", pl.col("old"), {"numeric": "old", "monotone": "old=up"}),
        ("old", pl.col("old"), {"derive": ["won=old + x > 0.5"], "label": "won"}),
    ],
)
def test_the_column_is_numeric_whatever_it_looks_like(name, values, settings):
    schema = schema_of(scored(300).with_columns(values.alias(name)), init_score=name, **settings)
    assert schema.init_score == name and name in schema.numeric
    assert name not in schema.categorical + schema.ignored


@pytest.mark.parametrize("flag", ["label", "id", "time", "weight", "exposure", "ignore", "categorical", "entity"])
def test_a_column_with_another_role_is_refused(flag):
    frame = scored(300).with_columns(at=pl.int_range(300), old=pl.int_range(300))
    with pytest.raises(DeepGBMError, match="'old' is given to both") as error:
        schema_of(frame, **({"time": "at"} if flag == "entity" else {}), **{flag: "old"})
    assert f"--{flag}" in str(error.value) and "--init-score" in str(error.value)


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        ("binary", {"init_score": "olde"}, "--init-score names the column 'olde', which the table lacks"),
        ("binary", {"init_score": "city"}, "row 1 of the table: field 'city' is not a number"),
        ("binary", {"init_score": "x"}, r"row 2 of the table: field 'x' is not an init score.* 0 to 1: -0\.132"),
        ("binary", {"preset": "paper"}, "--init-score is no part of the published model"),
        ("multiclass", {}, "--init-score is for a binary or a regression task"),
    ],
)
def test_bootstrap_and_backtest_refuse_by_name(task, settings, cause, tmp_path):
    with pytest.raises(DeepGBMError, match=cause):
        bootstrap(scored(300, task), out=tmp_path, **SETTINGS | settings)
    with pytest.raises(DeepGBMError, match=cause):
        backtest(scored(300, task), **SETTINGS | settings)


@pytest.mark.parametrize(
    ("task", "refused"),
    [
        ({"task": "binary", "classes": ("0", "1")}, [3, 4, 5, 6]),
        ({"task": "regression", "loss": "poisson"}, [4, 5, 6]),
        ({"task": "regression", "loss": "tweedie"}, [4, 5, 6]),
        ({"task": "regression"}, [5, 6]),
    ],
)
def test_the_range_is_that_of_the_label(task, refused):
    scores = [0, 1, None, 1.001, -0.001, np.inf, -np.inf]
    decoder = RowDecoder(Schema(**task, label="label", numeric=("x", "old"), init_score="old"))
    rows, faults = decoder.decode(7, {"x": [-5] * 7, "old": scores, "label": [1] * 7}.__getitem__)
    assert sorted(faults.features) == refused
    assert np.flatnonzero(np.isnan(rows.numbers[:, 1])).tolist() == [2, *refused]


def test_a_table_is_predicted_with_the_score_or_without_its_column(directory):
    frame, predictor = scored(200, seed=1).drop("label"), Predictor(directory)
    low, high, empty = (predictor.predict(frame.with_columns(old=old))["prediction"] for old in (0.02, 0.98, None))
    assert high.mean() > low.mean() + 0.1
    assert predictor.predict(frame.drop("old"))["prediction"].equals(empty) and empty.is_finite().all()
    with pytest.raises(DeepGBMError, match=r"row 1 of the table: field 'old' is not an init score.*: 35\.0"):
        OnlineModel(directory).predict(frame.with_columns(old=35))


@pytest.mark.parametrize("copies", [1, 10])  # a long batch is read by the compiled scan
def test_an_event_without_the_score_is_answered_and_a_bad_score_is_a_dead_letter(directory, copies):
    events = [{"old": 0.3}, {}, {"old": None}, {"old": 1.5}, {"old": "-1"}, {"old": "high"}] * copies
    session = joining(VersionStore(directory).latest(), None)
    answers = session.take(records(*({"x": 1} | fields for fields in events)), 0)
    reasons = {record.offset: why for record, why in answers.rejected}
    assert sorted(reasons) == [offset for offset in range(len(events)) if offset % 6 >= 3]
    assert reasons[3] == "field 'old' is not an init score, which is a probability from 0 to 1: 1.5"
    assert len(answers.predictions) == 3 * copies and np.isfinite(answers.predictions).all()


def test_each_candidate_may_have_its_own_score():
    frame = shown_items(300).with_columns(old=pl.col("price") / 4)
    decoder = RequestDecoder(schema := schema_of(frame, id=None, candidate=["item", "old"]))
    request = decoder.decode({"candidates": [{"item": "i1", "old": 0.25}, {"item": "i2"}]}, 1)
    np.testing.assert_array_equal(request.rows.numbers[:, schema.numeric.index("old")], [0.25, np.nan])
    with pytest.raises(ValueError, match="candidate 1: field 'old' is not an init score"):
        decoder.decode({"candidates": [{"item": "i1"}, {"item": "i2", "old": 2}]}, 1)


def test_a_rename_carries_the_role_and_a_drop_ends_it():
    frame = scored(300)
    schema = renamed(schema_of(frame), ColumnChange(rename=(("old", "prior"),)))
    assert schema.init_score == "prior"
    with pytest.raises(DeepGBMError, match="field 'prior' is not an init score"):
        rows_of(frame.with_columns(old=2), schema)
    assert dropped_and_added(schema, ColumnChange(drop=("y",)), 1).init_score == "prior"
    assert dropped_and_added(schema, ColumnChange(drop=("prior",)), 1).init_score is None


@pytest.mark.parametrize("rival", ["your init score", "your baseline"])
def test_the_score_is_a_rival_in_a_backtest_under_one_name(rival):
    frame = scored(800)
    baseline = {"baseline_column": "old"} if rival == "your baseline" else {}
    result = backtest(frame, peers="none", **SETTINGS, **baseline, **QUICK)
    assert result.scores.keys() == {"learning model", "frozen snapshot", "constant", rival} and rival in result.verdict
    errors = (frame["label"] - frame["old"]).abs()[160:]
    assert result.scores[rival]["log_loss"] == pytest.approx(-(1 - errors).log().mean(), rel=1e-4)


@pytest.mark.integration
def test_the_commands_show_the_role_and_name_a_bad_score(tmp_path):
    scored(400).write_csv(data := tmp_path / "t.csv")
    flags = "--label", "label", "--init-score", "old", "--preset", "fast", "--out", tmp_path / "model"
    assert "the init score" in deepgbm("bootstrap", data, *flags).stdout
    scored(3).with_columns(old=pl.Series([0.5, None, 7])).write_csv(data)
    assert "row 3 of the table: field 'old' is not an init score" in refusal("predict", tmp_path / "model", data)
