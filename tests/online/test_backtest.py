import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.report import Observer
from deepgbm.model import DeepGBMError
from deepgbm.online.evaluation import api
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.report import html_report
from deepgbm.online.evaluation.retrained import retrained_lightgbm
from deepgbm.online.evaluation.run import BASELINE, FROZEN, LEARNER, backtest
from deepgbm.online.learning_session import LearningSession
from support import QUICK, table


def run(frame, **settings):
    settings = {"label": "label", "id": "id"} | QUICK | settings
    return backtest(Replay.read(frame, settings, Observer()), settings, Observer())


@pytest.mark.parametrize("task", ["binary", "regression", "multiclass"])
@pytest.mark.integration
def test_no_label_of_a_block_and_nothing_after_it_reaches_its_predictions(task):
    frame, other = (
        table(2500, task),
        table(2500, task, seed=1).with_columns(pl.col("x") * 50, city=pl.col("city") + "!"),
    )
    start, stop = 500 + 4 * 256, 500 + 5 * 256
    changed = pl.concat([frame[:start], frame[start:stop].with_columns(other["label"][start:stop]), other[stop:]])
    before, after = run(frame), run(changed)
    np.testing.assert_array_equal(before.predictions[LEARNER][: stop - 500], after.predictions[LEARNER][: stop - 500])
    assert before.progress.refits


def test_a_late_label_reaches_nothing_before_its_time():
    frame = table(2500).with_columns(at=pl.int_range(2500), known=pl.int_range(2500) + 300)
    changed = frame.with_columns(label=pl.when(pl.col("at") >= 1000).then(1 - pl.col("label")).otherwise("label"))
    before, after = (run(f, event_time="at", label_time="known") for f in (frame, changed))
    assert "known" in before.replay.schema.ignored
    differs = (before.predictions[LEARNER] != after.predictions[LEARNER]).any(axis=1)
    assert 500 + differs.argmax() == 500 + 4 * 256  # the first block that starts after 1300


@pytest.mark.parametrize(
    ("task", "settings"), [("regression", {}), ("binary", {}), ("binary", {"label_wait": 50, "default_label": 0})]
)
def test_many_steps_in_one_call_predict_as_one_step_at_a_time_does(task, settings, monkeypatch):
    delays = np.random.default_rng(0).integers(0, 40, 1200)
    frame = table(1200, task).with_columns(at=np.arange(1200), known=np.arange(1200) + delays)
    settings = settings | {"event_time": "at", "label_time": "known", "block": 1}
    together = run(frame, **settings)
    monkeypatch.setattr(LearningSession, "to_spare", lambda session: (0, 0))
    apart = run(frame, **settings)
    np.testing.assert_allclose(together.predictions[LEARNER], apart.predictions[LEARNER], rtol=1e-4, atol=1e-4)
    assert together.progress.outcomes == apart.progress.outcomes
    assert len(together.stacker["constant"]) < len(apart.stacker["constant"]) / 3  # a look for each call


def test_where_only_clicks_have_a_time_every_model_gets_the_default_label():
    frame = table(2500).with_columns(at=pl.int_range(2500), known=pl.when(label=1).then(pl.int_range(2500) + 30))
    with pytest.raises(DeepGBMError, match="--default-label"):
        run(frame, event_time="at", label_time="known")
    result = run(frame, event_time="at", label_time="known", label_wait=100, default_label=0)
    assert len(result.replay.known_before(500)) == 400
    peer = retrained_lightgbm(result.replay, Observer(), times=2)
    for predicted in (result.predictions[LEARNER], result.predictions[FROZEN], peer):
        assert result.replay.score(predicted)["log_loss"] < 0.5


def test_after_a_change_the_learner_beats_the_frozen_snapshot_and_retrained_lightgbm():
    frame = table(8000).with_columns(
        city=pl.when(pl.int_range(8000) < 3000).then("city").otherwise(pl.col("city") + "!")
    )
    result = run(frame.with_columns(old=pl.lit(0.5)), baseline_column="old")
    losses = {name: result.replay.score(predicted)["log_loss"] for name, predicted in result.predictions.items()}
    assert losses[BASELINE] == pytest.approx(np.log(2))
    assert (
        losses[LEARNER]
        < result.replay.score(retrained_lightgbm(result.replay, Observer(), times=3))["log_loss"]
        < losses[FROZEN]
    )


@pytest.mark.parametrize("task", ["regression", "multiclass"])
@pytest.mark.integration
def test_the_report_keeps_column_names_as_text(task):
    page = html_report(run(table(600, task).rename({"x": "<script>x"})), "<b>.csv")
    assert "&lt;script&gt;x" in page and "<script" not in page and "<b>.csv" not in page
    assert page.count("<svg") == 6 and "nan" not in page


@pytest.mark.parametrize(
    ("first", "step", "x_name", "unit"),
    [(1.7e9, 86_400, "time (UTC)", "days"), (0, 30, "row", "minutes")],
)
def test_the_reports_axes_have_dates_and_a_unit_that_suits_the_delays(first, step, x_name, unit):
    at = first + step * np.arange(900)
    page = html_report(run(table(900).with_columns(at=at, known=at + 40 * step), time="at", label_time="known"), "")
    assert f"Log loss by {x_name}" in page and f"weight by {x_name}" in page and f">{unit} after the event<" in page
    assert (">2025<" in page) == (x_name != "row")


@pytest.mark.integration
def test_the_report_opens_with_a_verdict_and_names_what_is_wrong():
    rare = table(9000).with_columns(
        label=(pl.col("x") > 2) ^ ((pl.col("city") == "c3") & (pl.col("y") > 1.3)),
        city=pl.col("city").replace("c3", "<img src=x>"),
        y=pl.col("y") * pl.when(pl.int_range(9000) > 3000).then(1000).otherwise(1),
    )
    result = api.backtest(rare, label="label", id="id", peers="none", **QUICK)
    page = result.html()
    assert f"<body>\n<h1>{result.verdict}</h1>" in page and "a constant" in result.verdict
    assert "the frozen snapshot" in result.details[-1] and f"<p>{result.details[-1]}</p>" in page
    assert "Precision at an alert rate of 1.0%" in page and "<b>city</b> is &lt;img src=x&gt;" in page
    assert "&#39;y&#39; is 1000 times its usual size" in page and "<img" not in page
    assert (
        "they are shuffled"
        in api.backtest(table(600).sort("x").with_columns(label="x"), label="label", peers="none").html()
    )
