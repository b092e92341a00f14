"""Quantiles cover what they say, in each group of events, by every way of predicting."""

import dataclasses
import functools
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
from deepgbm.store.models import model_of
from deepgbm.stream.following import Following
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
    predicted = pl.DataFrame(
        [{f"quantile_{level}": bound for level, bound in message.quantiles.items()} for message in given]
    )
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
    for group in ((stream["km"] < 7).to_numpy(), (stream["km"] > 14).to_numpy()):
        for level in LEVELS:
            assert (stream["label"].to_numpy() <= bounds[str(level)])[group].mean() == pytest.approx(level, abs=0.05)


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


def demand(count, seed, factor=1.0):
    random = np.random.default_rng(seed)
    price, store = random.uniform(1, 10, count), random.integers(10, size=count)
    units = random.poisson(factor * (30 - 2 * price) * (0.6 + store / 10)) + random.random(count)
    return pl.DataFrame({"id": range(count), "price": price, "store": [f"s{n}" for n in store], "label": units})


@functools.cache
def usual_demand():
    return trained(demand(6000, 0), loss="poisson", trees=40, preset="fast").first_version()


@pytest.mark.parametrize("factor", [2, 4, 0.25])
def test_a_version_covers_a_demand_that_has_changed(factor, tmp_path):
    (store := VersionStore(tmp_path)).write(usual_demand())
    learner = OnlineModel(tmp_path)
    learner.learn(demand(5000, 1, factor))
    learner.save()
    later = demand(3000, 2, factor)
    given = {
        "predict": Predictor(tmp_path).predict(later, quantiles=0.9)["quantile_0.9"],
        "Python": OnlineModel(tmp_path, quantiles=0.9).predict(later)["quantile_0.9"],
    }
    # A scorer or a server goes from one model to the other as a learner starts and stops, with no new version.
    following = Following(store, "scorer", InputSettings(), PolicySettings(quantiles=[0.9]))
    live = dataclasses.replace(following.current, model=model_of(store.latest()))
    for name, served in (("decayed", following.current), ("live", live)):
        messages = following.session(served).take(records(*encoded(later)), 0).messages()
        given[name] = pl.Series([message.quantiles["0.9"] for message in messages])
    for name, bounds in given.items():
        covered = later["label"] <= bounds
        assert covered.mean() == pytest.approx(0.9, abs=0.035), name
        assert covered.filter(later["price"] < 4).mean() == pytest.approx(0.9, abs=0.07), name


@pytest.mark.parametrize("rows", [400, 1000])
def test_a_small_table_gives_levels_that_are_rarer_than_its_rows(rows, tmp_path):
    bootstrap(deliveries(rows, 0), label="label", id="id", out=tmp_path, **QUICK | {"trees": 50})
    later = deliveries(20_000, 1)
    predicted = Predictor(tmp_path).predict(later, quantiles=[0.001, 0.01, 0.99, 0.999])
    lowest, low, high, highest = ((later["label"] <= bounds).mean() for bounds in predicted[:, 2:])
    assert lowest < 0.004 and lowest < low - 0.002 and low < 0.03
    assert highest > 0.996 and highest > high + 0.002 and high > 0.97


@pytest.mark.parametrize(("rows", "cash_tip", "cash_share"), [(1500, 0, 0.45), (6000, 0, 0.3), (6000, 5, 0.4)])
def test_a_group_with_one_label_leaves_the_others_quantiles_alone(rows, cash_tip, cash_share, tmp_path):
    def tips(count, seed):
        random = np.random.default_rng(seed)
        fare, cash = np.round(3 + random.gamma(4, 3, count)), random.random(count) < cash_share
        tip = np.where(cash, cash_tip, 0.18 * fare * random.lognormal(0, 0.35, count))
        return pl.DataFrame({"pay": np.where(cash, "cash", "card"), "fare": fare, "label": tip})

    bootstrap(tips(rows, 0), label="label", out=tmp_path, **QUICK | {"trees": 100})
    by_card = tips(8000, 1).filter(pay="card")
    predicted = Predictor(tmp_path).predict(by_card, quantiles=[0.1, 0.5, 0.9])
    for level, within in ((0.1, 0.08), (0.5, 0.05), (0.9, 0.08)):
        assert (by_card["label"] <= predicted[f"quantile_{level}"]).mean() == pytest.approx(level, abs=within)


def test_one_absurd_label_does_not_widen_them(directory, tmp_path):
    stream = deliveries(200, 1)
    model = OnlineModel(copy := shutil.copytree(directory, tmp_path / "copy"))
    model.learn(stream.with_columns(stream["label"].clone().scatter(100, 1e9)))
    model.save()
    assert Predictor(copy).predict(stream, quantiles=0.99)["quantile_0.99"].max() < 160
