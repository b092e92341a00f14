"""Quantiles cover what they say, in each group of events, by every way of predicting."""

import shutil

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap import bootstrap
from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.policy.quantiles import coverage
from deepgbm.learner.settings import JoinSettings, PolicySettings
from deepgbm.model.errors import DeepGBMError
from deepgbm.online import OnlineModel, Predictor, backtest
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore
from support import QUICK, encoded, process, records, stored, trained

LEVELS = [0.1, 0.9]


def deliveries(count, seed, noise=1.0):
    """Vans are five times as unsure as bikes, and are more often very late than very early."""
    random = np.random.default_rng(seed)
    distance, van = random.uniform(1, 10, count), random.random(count) < 0.5
    errors = np.where(van, 5 * (random.gamma(4, 0.5, count) - 2), random.normal(size=count))
    columns = {"distance": distance, "by": np.where(van, "van", "bike"), "label": 60 + 4 * distance + noise * errors}
    return pl.DataFrame({"id": [f"{seed}-{n}" for n in range(count)]} | columns)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    bootstrap(
        deliveries(6000, 0),
        label="label",
        id="id",
        out=(out := tmp_path_factory.mktemp("model")),
        **QUICK | {"trees": 50},
    )
    return out


def assert_covered(predicted, truth, within):
    for level in LEVELS:
        for by in ("van", "bike"):
            covered = (truth["label"] <= predicted[f"quantile_{level}"]).filter(truth["by"] == by)
            assert covered.mean() == pytest.approx(level, abs=within), (level, by)


def late_session(version, levels=LEVELS):
    policy, join = PolicySettings(quantiles=levels), JoinSettings(label_wait=100)
    return LearningSession(version, LearningOptions(join=join, inputs=InputSettings("labels"), policy=policy))


def labels_of(frame):
    labels = records(*encoded(frame.select("id", "label")))
    for record in labels:
        record.topic = "labels"
    return labels


def test_a_saved_version_gives_them_with_no_learner(directory):
    predicted = Predictor(directory).predict(later := deliveries(4000, 1), quantiles=LEVELS)
    assert_covered(predicted, later, 0.04)
    widths = predicted["quantile_0.9"] - predicted["quantile_0.1"]
    assert widths.filter(later["by"] == "van").mean() > 3 * widths.filter(later["by"] == "bike").mean()


def test_they_never_cross(directory):
    model, levels = OnlineModel(directory, quantiles=[0.51, 0.5, 0.49, 0.001]), ["0.001", "0.49", "0.5", "0.51"]
    predicted = model.learn(deliveries(1000, 1))
    assert predicted.columns[2:] == [f"quantile_{level}" for level in levels]
    assert np.diff(predicted[:, 2:].to_numpy()).min() >= 0


def test_levels_that_share_a_value_do_not_push_each_other_away(directory):
    random, stream = np.random.default_rng(0), deliveries(6000, 1)
    mostly_zero = stream.with_columns(pl.col("label") * (random.random(len(stream)) < 0.2))
    predicted = OnlineModel(directory, quantiles=[0.1, 0.5, 0.7, 0.9], guard=False).learn(mostly_zero)[-2000:]
    assert predicted["quantile_0.5"].median() < 1 and 60 < predicted["quantile_0.9"].median() < 100


def test_they_follow_a_drift_and_are_saved(directory, tmp_path):
    model = OnlineModel(copy := shutil.copytree(directory, tmp_path / "copy"), quantiles=LEVELS)
    predicted = model.learn(noisier := deliveries(6000, 1, noise=3))
    assert_covered(predicted[2000:], noisier[2000:], 0.02)
    model.save()
    later = deliveries(4000, 2, noise=3)
    assert OnlineModel(copy, quantiles=LEVELS).predict(later).equals(model.predict(later))
    assert_covered(Predictor(copy).predict(later, quantiles=LEVELS), later, 0.05)
    assert status_of(VersionStore(copy))["quantiles"]["coverage"] == pytest.approx({"0.1": 0.1, "0.9": 0.9}, abs=0.02)


def test_late_labels_are_set_against_the_bounds_that_were_given(directory):
    session, stream, given = late_session(VersionStore(directory).latest()), deliveries(12_000, 1, noise=2), []
    for start in range(0, len(stream), 500):
        given += session.take(records(*encoded(stream.drop("label")[start : start + 500])), 0).messages()
        if start >= 1500:
            session.take(labels_of(stream[start - 1500 : start - 1000]), 0)
    predicted = pl.DataFrame([{f"quantile_{level}": bound for level, bound in own.quantiles.items()} for own in given])
    assert_covered(predicted[5000:], stream[5000:], 0.025)
    covered = (stream["label"] <= predicted["quantile_0.9"])[:10_500].to_numpy()
    recent = np.average(covered, weights=np.exp(np.arange(len(covered)) / 5000))
    assert coverage(session.quantiles.state())["0.9"] == pytest.approx(recent, abs=0.003)


def test_events_that_waited_under_other_levels_are_still_learned(directory):
    version, stream = VersionStore(directory).latest(), deliveries(400, 1)
    for start, levels in enumerate(([], [0.5], [0.2, 0.8], LEVELS)):
        session = late_session(version, levels)
        session.take(records(*encoded(stream.drop("label")[100 * start : 100 * start + 100])), 0)
        version = stored(session.save(version.header, 2, "time"))
    session.take(labels_of(stream), 0)
    session.flush()
    assert session.outcomes["learned"] == 400 and session.quantiles.state()["covered"][-1] == pytest.approx(100, abs=2)


def test_the_backtest_scores_and_charts_them():
    result = backtest(deliveries(3000, 0), label="label", quantiles=LEVELS, peers="none", preset="fast")
    assert result.predictions.columns == ["prediction", "quantile_0.1", "quantile_0.9"]
    assert result.scores["learning model"]["coverage_0.9"] == pytest.approx(0.9, abs=0.02)
    assert 'aria-label="coverage by row"' in result.html()


def test_a_classifier_and_a_level_out_of_range_are_refused(model, directory):
    with pytest.raises(DeepGBMError, match="--quantiles is for a regression, and this model's task is binary"):
        Predictor(model).predict([{"x": 1}], quantiles=LEVELS)
    with pytest.raises(DeepGBMError, match=r"--quantiles: .* less than or equal to 0\.999"):
        OnlineModel(directory, quantiles=[10, 90])


def test_with_a_monotone_column_the_spread_still_grows_with_it():
    def trips(count, seed):
        km = (random := np.random.default_rng(seed)).uniform(0.5, 20, count)
        return pl.DataFrame({"id": range(count), "km": km, "label": 10 + 3 * km + km * random.gamma(2, 0.5, count)})

    session = late_session(trained(trips(4000, 0), monotone="km=up", trees=50).first_version())
    stream = trips(6000, 1)
    process(session._learner, stream)
    bounds = session.collect_decisions().quantiles
    for own in ((stream["km"] < 7).to_numpy(), (stream["km"] > 14).to_numpy()):
        for level in LEVELS:
            assert (stream["label"].to_numpy() <= bounds[str(level)])[own].mean() == pytest.approx(level, abs=0.05)


def test_weights_beside_an_exposure_do_not_widen_them(tmp_path):
    def sales(count, seed):
        hours = (random := np.random.default_rng(seed)).uniform(1, 9, count)
        columns = {"x": random.normal(size=count), "hours": hours, "w": random.choice([1, 100], count)}
        return pl.DataFrame(columns | {"label": random.poisson(8 * hours)})

    bootstrap(sales(3000, 0), label="label", exposure="hours", weight="w", out=tmp_path, **QUICK)
    predicted = Predictor(tmp_path).predict(later := sales(2000, 1), quantiles=LEVELS)
    assert (predicted["quantile_0.9"] - predicted["quantile_0.1"]).mean() < 22  # 16 for the true distribution
    assert (later["label"] <= predicted["quantile_0.9"]).mean() == pytest.approx(0.9, abs=0.06)


def test_no_rows_give_an_empty_frame(directory):
    model = OnlineModel(directory, quantiles=0.5)
    for call in (model.predict, model.learn):
        assert call(deliveries(0, 0)).columns == ["id", "prediction", "quantile_0.5"]
