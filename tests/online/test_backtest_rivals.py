"""A backtest's rivals, and which of them its verdict is against."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.report import Observer
from deepgbm.online.evaluation import api, retrained
from deepgbm.online.evaluation.constant import constant_predictions
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.report import html_report
from deepgbm.online.evaluation.retrained import best_lightgbm, retrained_lightgbm
from deepgbm.online.evaluation.run import BASELINE, CONSTANT, FROZEN, LEARNER, RETRAINED, backtest
from deepgbm.online.evaluation.settled import settled_among
from deepgbm.online.evaluation.verdict import rivals, verdicts
from support import QUICK, table

LATE = {"event_time": "at", "label_time": "known"}


def replay_of(frame, **settings):
    return Replay.read(frame, {"label": "label"} | settings, Observer())


def bookings(count=4000):
    """A cancellation comes at any time before the day of arrival, which is a feature. A stay is known on that day."""
    random = np.random.default_rng(0)
    at, lead, x = np.arange(count), random.uniform(100, 900, count), random.normal(size=count)
    cancelled = random.random(count) < 1 / (1 + np.exp(1 - x))
    known = at + lead * np.where(cancelled, random.random(count) ** 2, 1)
    return pl.DataFrame({"at": at, "known": known, "lead": lead, "arrival": at + lead, "x": x, "label": cancelled})


def test_lightgbm_learns_from_settled_rows_where_the_young_labels_are_biased():
    replay = replay_of(bookings(), **LATE)
    peer = best_lightgbm(replay, Observer(), times=4)
    on_known = retrained_lightgbm(replay, Observer(), times=4)
    assert replay.score(peer.predictions)["log_loss"] < 0.7 * replay.score(on_known)["log_loss"]
    assert "learned from only settled rows" in peer.note


def test_lightgbm_keeps_the_young_rows_where_they_show_a_change():
    at = np.arange(4000)
    delays = np.where(np.random.default_rng(0).random(4000) < 0.7, 1, 700)
    frame = table(4000, "regression").with_columns(at=at, known=at + delays, age=at, label=pl.col("label") + at / 10)
    replay = replay_of(frame, numeric="age", **LATE)
    peer = best_lightgbm(replay, Observer(), times=3)
    np.testing.assert_array_equal(peer.predictions, retrained_lightgbm(replay, Observer(), times=3))
    assert "learned from all rows whose label had come" in peer.note


@pytest.mark.parametrize(
    ("task", "delay", "settings"),
    [
        ("binary", None, {}),
        ("binary", 40, LATE),
        ("regression", 40, LATE),
        ("binary", pl.when(label=1).then(1).otherwise(150), LATE | {"label_wait": 200, "default_label": 0}),
    ],
)
def test_lightgbm_is_fitted_once_where_every_known_row_is_settled(task, delay, settings, monkeypatch):
    frame = table(1500, task)
    if delay is not None:
        frame = frame.with_columns(at=pl.int_range(1500), known=pl.int_range(1500) + delay)
    fits, fit = [], retrained._fit
    monkeypatch.setattr(retrained, "_fit", lambda *arguments: fits.append(1) or fit(*arguments))
    assert not best_lightgbm(replay_of(frame, **settings), Observer(), times=2).note
    assert len(fits) == 2


def test_a_booking_is_settled_near_its_day_of_arrival_whatever_comes_later():
    frame = bookings()
    replay = replay_of(frame, **LATE)
    known = replay.known_before(3000)
    settled = settled_among(replay, known, 3000)
    arrivals = frame["arrival"].to_numpy()
    assert arrivals[settled].max() < 3050 < arrivals[known].max()
    assert np.isin(np.flatnonzero(arrivals < 2900), settled).all()
    later = pl.when(pl.col("known") >= 3000).then(pl.col("known") + 5000).otherwise("known")
    np.testing.assert_array_equal(
        settled_among(replay_of(frame.with_columns(known=later), **LATE), known, 3000), settled
    )


def test_the_constant_is_the_weighted_mean_of_the_labels_that_have_come():
    at = np.arange(1000)
    frame = table(1000, "regression").with_columns(at=at, known=at + 50, w=1 + at % 3, label=pl.col("label") + at)
    predicted = constant_predictions(replay_of(frame, weight="w", **LATE))
    for start in (200, 960):
        known = frame[: start - 50]
        assert predicted[start - 200 : start - 160] == pytest.approx(np.average(known["label"], weights=known["w"]))


def test_the_constant_is_a_rate_under_exposures_and_gives_an_unseen_class_a_chance():
    days = 1 + np.arange(1000) % 7
    counts = table(1000).with_columns(days=days, label=3 * days)
    np.testing.assert_allclose(constant_predictions(replay_of(counts, exposure="days"))[:, 0], 3 * days[200:])
    classes = table(1000).with_columns(label=pl.Series(["a", "a", "a", "b"] * 200 + ["c"] * 200))
    shares = constant_predictions(replay_of(classes))[0]
    assert shares == pytest.approx([0.75, 0.25, 0], abs=0.01) and shares[2] > 0


@pytest.fixture(scope="module")
def result():
    settings = {"label": "label", "id": "id"} | QUICK
    return backtest(Replay.read(table(1500), settings, Observer()), settings, Observer())


def with_errors(result, errors):
    """`result`, in which each named model gives the wrong class these chances. NaN is no prediction."""
    labels = result.replay.stream.labels
    predictions = {name: np.abs(labels - error)[:, None] for name, error in errors.items()}
    return replace(result, predictions=result.predictions | predictions)


@pytest.mark.parametrize(
    ("strongest", "words"), [(RETRAINED, "retrained LightGBM"), (BASELINE, "your baseline"), (CONSTANT, "a constant")]
)
def test_the_verdict_is_against_the_strongest_rival_and_never_the_frozen_snapshot(result, strongest, words):
    errors = {LEARNER: 0.3, FROZEN: 0.1, RETRAINED: 0.4, BASELINE: 0.4, CONSTANT: 0.4} | {strongest: 0.2}
    sentences = verdicts(with_errors(result, errors))
    assert sentences[0].startswith(f"The learning model is worse than {words}:")
    assert len(sentences) == 4 and "worse than the frozen snapshot" in sentences[-1]


def test_a_tie_with_the_strongest_rival_is_inconclusive(result):
    errors = np.tile([0.1, 0.3], 600)
    tied = with_errors(
        result, {LEARNER: errors, BASELINE: np.random.default_rng(0).permutation(errors), RETRAINED: 0.4}
    )
    assert "against your baseline is inconclusive" in verdicts(tied)[0]


def test_a_baseline_gains_nothing_by_lacking_the_hard_rows(result):
    easy = np.arange(1200) % 2 == 0
    errors = {LEARNER: np.where(easy, 0.01, 0.4), RETRAINED: np.where(easy, 0.01, 0.3)}
    partly = with_errors(result, errors | {BASELINE: np.where(easy, 0.02, np.nan)})
    assert "worse than retrained LightGBM" in verdicts(partly)[0]
    assert rivals(with_errors(result, errors | {BASELINE: np.nan}))[-2:] == [BASELINE, FROZEN]


def test_the_report_leads_with_a_strong_baseline_that_lacks_some_rows(result):
    lacking = result.replay.stream.numbers[:, 0] > -0.6
    page = html_report(with_errors(result, {BASELINE: np.where(lacking, np.nan, 0.01)}), "")
    assert "<h1>The learning model is worse than your baseline" in page and ">nan<" not in page
    assert f"the rows that lack your baseline: {lacking.sum():,}.</h1>" in page


@pytest.mark.integration
def test_the_result_says_which_rows_lightgbm_learned_from():
    result = api.backtest(bookings(2500), label="label", **LATE, **QUICK)
    loss = result.scores[RETRAINED]["log_loss"]
    assert "only settled rows" in result.details[-1] and f"is {loss:.4g}," in result.details[-1]
    assert result.details[-1] in result.html()
