"""Tables as people bring them: sorted, repeated, marked up, or typed by another tool."""

import base64
import uuid
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from deepgbm.bootstrap.examination import Examined
from deepgbm.model import DeepGBMError
from deepgbm.model.data import columns
from deepgbm.model.data.values import epoch_seconds
from deepgbm.model.losses import loss_for
from deepgbm.model.scores import mean_loss
from deepgbm.online import Predictor, backtest
from deepgbm.store.directory import VersionStore
from support import QUICK, rows_of, table, trained

FRAME = table(600)
SIGNS = FRAME["label"].to_list()


def examined(source, **settings):
    return Examined.of(source, {"label": "label", "id": "id"} | settings)


def learned_x(source):
    """In the order of learning, without the rows that have no label to learn."""
    examination = examined(source)
    rows = next(examination.stretches())[0]
    return rows.numbers[~np.isnan(rows.labels), examination.schema.numeric.index("x")]


@pytest.fixture
def predictor(tmp_path):
    def predictor(source, **settings):
        VersionStore(tmp_path / "model").write(trained(source, **settings).first_version())
        return Predictor(tmp_path / "model")

    return predictor


def answers(model, column, *values):
    return [model.predict([{column: value}])["prediction"][0] for value in values]


@pytest.mark.parametrize("keys", [["city"], ["x"], ["label"], ["city", "x"]])
@pytest.mark.integration
def test_a_sorted_table_gives_the_unsorted_tables_model(keys, caplog):
    whole, later = table(3000), table(3000, seed=1)
    models = trained(whole).model, trained(whole.sort(keys)).model
    usual, found = (
        mean_loss(loss_for("binary"), model.predictions(rows_of(later, model.schema)), later["label"].to_numpy())
        for model in models
    )
    assert found < 1.1 * usual and "shuffled" in caplog.text


def test_a_rising_column_that_behaves_as_time_keeps_the_order():
    walk = np.random.default_rng(0).normal(size=(2, len(FRAME))).cumsum(axis=1)
    series = FRAME.with_columns(x=walk[0], y=walk[1], wear=np.sqrt(np.arange(len(FRAME)) // 3))
    np.testing.assert_allclose(learned_x(series), walk[0], rtol=1e-6)
    assert "time" in examined(series).notes["wear"]


def test_a_monthly_index_is_no_sort_key():
    index = np.random.default_rng(0).normal(93, 1, 12).round(3).repeat(50)
    np.testing.assert_allclose(learned_x(FRAME.with_columns(prices=index)), FRAME["x"], rtol=1e-6)


@pytest.mark.parametrize("written", [str, lambda day: day, lambda day: day.strftime("%d/%m/%Y")])
def test_a_table_with_the_newest_rows_first_is_learned_oldest_first(written):
    days = pl.Series([written(date(2024, 1, 1) + timedelta(number)) for number in range(len(FRAME))])
    np.testing.assert_allclose(learned_x(FRAME.with_columns(day=days).reverse()), FRAME["x"], rtol=1e-6)


@pytest.mark.parametrize("rows", [np.arange(600).repeat(2), np.tile(np.arange(600), 2)], ids=["beside", "after"])
def test_repeated_rows_are_counted_and_neither_learned_nor_scored_again(rows, caplog):
    noise = FRAME.with_columns(pl.col("label").shuffle(1))[rows]
    assert len(learned_x(noise)) == 600 and "600 rows repeat" in caplog.text
    result = backtest(noise, label="label", id="id", block=1, peers="none", **QUICK)
    assert result.scores["learning model"]["log_loss"] > 0.66


def notes(good, bad, around="{}"):
    random, filler = np.random.default_rng(0), ["it", "was", "red", "and", "my", "bike", "on", "a", "wet", "day"]
    texts = (random.permutation([*random.choice(filler, 4), good if sign else bad]) for sign in SIGNS)
    return FRAME.select("id", "label", note=pl.Series([around.format(" ".join(words)) for words in texts]))


@pytest.mark.parametrize("around", ["{} ; Shop ; Sent by app", "{} | Shop", "<p style='margin:0;top:0'>{}</p>"])
def test_prose_with_separators_or_markup_is_text(predictor, around):
    good, bad, marked = answers(
        predictor(notes("génial", "awful", around)), "note", "génial", "awful", "<b>g&eacute;nial</b>"
    )
    assert good - bad > 0.5 and marked == good


def test_turkish_capitals_are_the_same_words(predictor):
    found = answers(predictor(notes("sevindim", "kızgınım")), "note", "sevindim", "kızgınım", "SEVİNDİM", "KIZGINIM")  # noqa: RUF001
    assert found[:2] == found[2:] and found[0] - found[1] > 0.5


def test_a_list_written_as_a_tuple_is_the_same_list(predictor):
    tags = [repr(("new" if sign else "old", *"abcdefgh"[n % 8 : n % 5])) for n, sign in enumerate(SIGNS)]
    found = answers(predictor(FRAME.select("id", "label", tags=pl.Series(tags))), "tags", ["new"], "('new',)", ["old"])
    assert found[0] == found[1] > found[2] + 0.5


UUIDS = [uuid.UUID(int=number * 2**100 + 200) for number in (1, 2)]


@pytest.mark.parametrize(
    ("stored", "kind", "sent", "role"),
    [
        (["Old\u00a0Town", "New\u00a0York"], pl.String, ["Old Town", "New York"], None),
        ([b"Leeds", "Zürich".encode()], pl.Binary, ["Leeds", "Zürich"], None),
        ([given.bytes for given in UUIDS], pl.Binary, list(map(str, UUIDS)), None),
        ([0.1, 0.7], pl.Float32, ["0.1", 0.7], "categorical"),
        ([timedelta(seconds=3), timedelta(minutes=2)], pl.Duration, [3, 120], "numeric"),
        ([[{"key": "a", "value": value}] for value in (1.0, 5.0)], None, [{"a": 1}, {"a": 5}], None),
    ],
    ids=["no-break space", "bytes", "uuid", "float32", "duration", "map"],
)
@pytest.mark.integration
def test_a_parquet_value_is_the_one_that_events_send(predictor, tmp_path, stored, kind, sent, role):
    column = pl.Series([stored[sign] for sign in SIGNS], dtype=kind)
    FRAME.select("id", "label", v=column).write_parquet(tmp_path / "t.parquet")
    no, yes = answers(predictor(tmp_path / "t.parquet", **({role: ["v"]} if role else {})), "v", *sent)
    assert no < 0.2 and yes > 0.8


def test_connects_base64_decimals_are_named():
    prices = [base64.b64encode(int(1000 + 100 * x).to_bytes(2)).decode() for x in FRAME["x"].round(1)]
    with pytest.raises(DeepGBMError, match=r"'price'.*Base64.*decimal.handling.mode"):
        examined(FRAME.with_columns(price=pl.Series(prices)))


def test_pandas_bins_uuids_and_missing_values(predictor):
    frame = pd.DataFrame(FRAME.to_dict(as_series=False))
    frame["x"], frame["shop"] = pd.qcut(frame.x, 5), [UUIDS[number % 2] for number in range(len(frame))]
    frame["city"] = frame.city.astype("string").mask(frame.city == "c1")
    model = predictor(frame)
    assert {"contribution_x", "contribution_shop"} <= set(model.predict(frame, explain=True).columns)
    assert model.predict(frame).equals(model.predict([row._asdict() for row in frame.itertuples(index=False)]))


@pytest.mark.parametrize("written", ["02/03/2024", 20240302])
def test_a_date_that_predict_refuses_has_a_way_on_that_works(predictor, written):
    model = predictor(FRAME.with_columns(at=1_700_000_000 + 3600 * pl.int_range(len(FRAME))), time="at")
    with pytest.raises(DeepGBMError, match=r"'at'.* ISO 8601, as 2024-03-01T10:30:00.* `bootstrap --time-format`"):
        answers(model, "at", written)
    assert 0 < answers(model, "at", "2024-03-01T10:30:00")[0] < 1


@pytest.mark.parametrize(("typical_exposure", "leak"), [(7, False), (50, False), (7, True)])
def test_with_an_exposure_only_a_real_leak_gives_the_label_away(caplog, typical_exposure, leak):
    random = np.random.default_rng(0)
    days, x = typical_exposure * random.lognormal(size=2000), random.uniform(-1, 1, 2000)
    counts = random.poisson(days * np.exp(0.7 * x))
    trained({"x": counts / days if leak else x, "days": days, "label": counts}, id=None, exposure="days", trees=100)
    assert ("'x' alone gives the label away" in caplog.text) == leak


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_row_of_totals_is_refused(task):
    frame = table(600, task)
    with pytest.raises(DeepGBMError, match="row 601 of the table is a total"):
        examined(pl.concat([frame, frame.select(pl.col("x", "label").sum())], how="diagonal"))


def test_a_time_without_leading_zeros():
    assert epoch_seconds("2014-7-1") + 3900 == epoch_seconds("2014/7/1 1:05") == epoch_seconds("2014-07-01T01:05")


@pytest.mark.parametrize(
    ("place", "line"),
    [(0, "sep=,"), (0, "Clicks in March"), (0, "Clicks in March,,,,"), (1, ",m,kg,,"), (1, "id,x,y,city,label")],
)
def test_a_line_that_is_no_row_is_shown(tmp_path, place, line):
    lines = FRAME.write_csv().splitlines()
    (path := tmp_path / "t.csv").write_text("\n".join([*lines[:place], line, *lines[place:]]))
    with pytest.raises(DeepGBMError) as raised:
        examined(path)
    assert line in str(raised.value) and "_duplicated_" not in str(raised.value)


@pytest.mark.parametrize(
    "other",
    ["2024-01-01 23:59:59.9999999", "2024-01-01T01:02+01:30", "1701011234", "2024/1/2 3:04", "24:00", None, 1.7e9],
)
@pytest.mark.parametrize("first", ["2023-05-06T07:08:09.123", "2023-05-06T07:08:09Z"])
def test_a_time_is_the_same_whatever_comes_with_it(first, other):
    together, alone = {}, {}
    found = columns.times(columns.Coded([first, other], np.array([1, 0, 1])), "at", None, together)
    np.testing.assert_array_equal(found, columns.times([other, first, other], "at", None, alone))
    assert together == alone
