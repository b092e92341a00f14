"""Counts and amounts: how they are recognised, and what their losses give."""

import numpy as np
import polars as pl
import pytest
import torch

from deepgbm.bootstrap.examination import Examined
from deepgbm.learner.learner import Learner
from deepgbm.model.errors import DeepGBMError
from deepgbm.model.losses import loss_for
from deepgbm.store.models import model_of
from support import encoded, joining, process, records, rows_of, stored, trained

RANDOM = np.random.default_rng(0)
N = 4000


def claims(count, seed):
    random = np.random.default_rng(seed)
    x, area, years = random.normal(size=count), random.integers(5, size=count), random.uniform(0.05, 2, count)
    mean = 0.3 * years * np.exp(0.6 * x + (area - 2) / 4)
    columns = {"x": x, "area": [f"a{n}" for n in area], "years": years, "label": random.poisson(mean), "mean": mean}
    return pl.DataFrame({"id": [f"{seed}-{n}" for n in range(count)]} | columns)


@pytest.fixture(scope="module")
def insurer():
    return trained(claims(3000, 0), exposure="years", ignore="mean").first_version()


@pytest.mark.parametrize(
    ("name", "labels", "chosen"),
    [
        ("y", RANDOM.poisson(0.3, N), "poisson"),
        ("y", RANDOM.poisson(0.06, N), "poisson"),
        ("y", RANDOM.poisson(2, N).clip(max=8), "poisson"),
        ("y", RANDOM.negative_binomial(0.2, 0.02, N), "poisson"),
        ("ClaimNb", RANDOM.choice(3, N, p=[0.8, 0.15, 0.05]), "poisson"),
        ("y", RANDOM.gamma(2, 50, N) * (RANDOM.random(N) < 0.2), "tweedie"),
        ("y", RANDOM.gamma(2, 500, N).round() * (RANDOM.random(N) < 0.2), "tweedie"),
        ("y", RANDOM.integers(6, size=N), "multiclass"),
        ("y", RANDOM.choice(3, N, p=[0.8, 0.15, 0.05]), "multiclass"),
        ("y", RANDOM.choice(5, N, p=[0.7, 0.004, 0.2, 0.09, 0.006]), "multiclass"),
        ("y", RANDOM.choice([1, 2, 3, 4, 5], N, p=[0.05, 0.1, 0.2, 0.35, 0.3]), "multiclass"),
        ("y", RANDOM.choice([0, 200, 404, 500], N, p=[0.8, 0.15, 0.045, 0.005]), "multiclass"),
        ("group_count", RANDOM.integers(6, size=N), "poisson"),
        ("lane_num", RANDOM.integers(6, size=N), "multiclass"),
        ("units", RANDOM.poisson(1, N) - (np.arange(N) == 0) * 3, "squared"),
        ("product_class", RANDOM.geometric(0.3, N).clip(max=20) - 1, "squared"),
        ("fault_type", RANDOM.poisson(0.3, N), "multiclass"),
        ("y", RANDOM.binomial(10, 0.6, N * 9)[:N].clip(1) * (np.arange(N) > 3), "squared"),
        ("y", RANDOM.integers(1, 11, N) / 2, "squared"),
        ("y", RANDOM.gamma(3, 200, N).round() + 30, "squared"),
        ("y", RANDOM.poisson(9, N) - 1 - RANDOM.poisson(2, N), "squared"),
    ],
)
def test_the_labels_choose_the_loss(name, labels, chosen):
    schema = Examined.of({"x": np.arange(N) % 7, name: labels}, {"label": name}).schema
    assert (schema.loss or schema.task) == chosen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "huber"}, "not one of squared, poisson, tweedie"),
        ({"loss": "poisson", "task": "multiclass"}, "are for a regression"),
        ({"loss": "squared", "exposure": "years"}, "needs --loss poisson"),
        ({"exposure": "x"}, r"row \d+ of the table: field 'x' is not an exposure above 0: -"),
        ({"exposure": "year"}, "--exposure names the column 'year'"),
        ({"label": "x", "loss": "poisson"}, "'x' is negative, which only a model with --loss squared"),
    ],
)
def test_what_does_not_fit_is_refused(settings, message):
    with pytest.raises(DeepGBMError, match=message):
        trained(claims(200, 0), **settings)


@pytest.mark.parametrize("name", ["poisson", "tweedie"])
def test_the_gradient_is_that_of_the_deviance(name):
    loss, labels = loss_for("regression", name)._replace(dispersion=3.0), np.array([0.0, 0.5, 7.0])
    scores = torch.tensor([[0.3], [-1.0], [1.0]], dtype=torch.float64, requires_grad=True)
    loss.torch_losses(scores, torch.tensor(labels)[:, None]).sum().backward()
    expected = loss.expected(scores.detach().numpy())
    slopes = (loss.event_losses(expected * np.exp(1e-6), labels) - loss.event_losses(expected, labels)) / 1e-6
    np.testing.assert_allclose(2 * loss.gradient(expected[:, 0], labels), scores.grad[:, 0])
    np.testing.assert_allclose(slopes / 3, scores.grad[:, 0], rtol=1e-4)


def test_the_predictions_add_up_to_the_claims_and_follow_the_true_means(insurer):
    predicted = process(Learner(insurer), stream := claims(8000, 1))[:, 0]
    assert predicted.sum() == pytest.approx(stream["label"].sum(), rel=0.04)
    assert np.abs(np.log(predicted / stream["mean"].to_numpy())).mean() < 0.15


def test_a_prediction_is_in_proportion_to_its_exposure(insurer):
    model, frame = model_of(insurer).for_serving(), claims(50, 2)
    once, thrice = (model.predictions(rows_of(frame.with_columns(pl.col("years") * n), model.schema)) for n in (1, 3))
    np.testing.assert_allclose(thrice, 3 * once)


def test_late_labels_are_learned_with_their_events_exposures(insurer):
    session, stream = joining(insurer, label_wait=100), claims(3000, 1).with_columns(pl.col("years") * 10)
    session.take(records(*encoded(stream.drop("label"))), 0)
    session = joining(stored(session.save(insurer.header, 2, "time")), label_wait=100)
    counts = np.random.default_rng(0).poisson(10 * stream["mean"].to_numpy())
    labels = records(*encoded(stream.select("id", label=counts)))
    for record in labels:
        record.topic = "labels"
    session.take(labels, 0)
    assert session.outcomes["learned"] > 2000
    predicted = session.predict(rows_of(later := claims(1000, 2), session.schema))
    assert predicted.sum() == pytest.approx(later["mean"].sum(), rel=0.1)


def test_a_negative_count_and_a_bad_exposure_are_dead_letters(insurer):
    events = [{"years": 1, "label": -1}, {"years": 0}, {"years": -2}, {}, {"years": "long"}, {"years": 1, "label": 2}]
    answers = (session := joining(insurer, None)).take(records(*({"x": 1} | fields for fields in events)), 0)
    reasons = {record.offset: why for record, why in answers.rejected}
    assert "is negative" in reasons[0] and "above 0: 0" in reasons[1] and "'years' is missing" in reasons[3]
    assert sorted(reasons) == [0, 1, 2, 3, 4] and len(answers.predictions) == 2 and session.progress.pending == 1


def test_counts_survive_one_absurd_label_and_a_long_run_of_zeros(insurer):
    learner, stream = Learner(insurer), claims(3000, 1)
    absurd = pl.when(pl.int_range(pl.len()) == 500).then(10**15).otherwise("label").alias("label")
    predicted = process(learner, stream.with_columns(absurd))[1000:, 0]
    assert predicted.sum() == pytest.approx(stream["label"][1000:].sum(), rel=0.15)
    assert 0 < process(learner, claims(3000, 2).with_columns(label=0))[-500:].mean() < 0.02


def test_a_label_that_has_never_been_negative_gets_no_negative_prediction():
    def frame(seed, least):
        x = np.random.default_rng(seed).normal(size=1500)
        return pl.DataFrame({"id": range(1500), "x": x, "label": (10 * x).clip(least)})

    learner = Learner(trained(frame(0, 0), loss="squared").first_version())
    assert 0 <= process(learner, frame(1, 0)).min() < 0.1
    assert process(learner, frame(2, -5)).min() < -2
