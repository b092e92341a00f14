"""--monotone holds for what is published, whatever the labels say."""

import functools

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from deepgbm.learner.learner import Learner
from deepgbm.learner.settings import PolicySettings
from deepgbm.learner.stage import Arrival
from deepgbm.model.errors import DeepGBMError
from deepgbm.model.settings import OnlineSettings
from support import process, rows_of, table, trained

SETTINGS = {"ignore": "chance", "trees": 60, "refit_trees": 40}
PRICES = np.linspace(-1, 11, 25)


def offers(count, seed, task="binary", slope=-0.6, wave=0.0):
    """The dearer segments buy more, so a model that left the price out of a part would be misled."""
    random = np.random.default_rng(seed)
    segment, stars = random.integers(4, size=count), random.uniform(1, 5, count)
    price = random.uniform(0, 7, count) + segment
    score = slope * (price - 5) + wave * np.sin(3 * price) + (segment - 1.5) + (stars - 3) / 2
    chance = 1 / (1 + np.exp(-score))
    label = (random.random(count) < chance).astype(int) if task == "binary" else score + random.normal(size=count)
    columns = {
        "price": price,
        "stars": stars,
        "segment": [f"s{n}" for n in segment],
        "shop": random.choice(["a", "b"], count),
    }
    return pl.DataFrame({"id": range(count)} | columns | {"label": label, "chance": chance})


@functools.cache
def snapshot(task, preset="default"):
    directions = {"price": "down", "stars": "up"}
    return trained(offers(2000, 0, task), monotone=directions, preset=preset, **SETTINGS).first_version()


def assert_monotone(predict, schema, events):
    for column, values, sign in (("price", PRICES, -1), ("stars", PRICES / 2, 1)):
        grid = events.drop(column).join(pl.DataFrame({column: values}), how="cross", maintain_order="left_right")
        predicted = predict(rows_of(grid, schema)).reshape(len(events), len(values), -1)
        assert (sign * np.diff(predicted, axis=1)).min() > -1e-5


@settings(max_examples=12, phases=[Phase.generate])
@given(
    st.sampled_from([("binary",), ("regression",), ("binary", "fast")]),
    st.lists(st.tuples(st.integers(50, 900), st.floats(-2, 2), st.floats(0, 3)), min_size=1, max_size=3),
    st.booleans(),
)
def test_it_holds_while_the_model_learns(kind, spells, disabled):
    policy = PolicySettings(quantiles=[0.1, 0.9] * (kind[0] == "regression"))
    learner = Learner(snapshot(*kind), changes=OnlineSettings(online_batch_size=64, refit_every=512), policy=policy)
    model = learner.model
    model.disable([part for part in model.places if disabled and part.optional_from < np.inf])

    def published(rows):
        answer = learner.predict(rows, Arrival.QUESTION)
        return np.column_stack([answer.predictions, *([answer.quantiles.tolist()] if policy.quantiles else [])])

    for seed, (count, slope, wave) in enumerate(spells, 1):
        process(learner, offers(count, seed, kind[0], slope, wave).sort("segment", "label", maintain_order=True))
        for predict in (published, learner.model.for_serving().predictions):
            assert_monotone(predict, model.schema, offers(12, seed, kind[0]))


def test_it_is_as_near_the_true_chances_as_a_free_model():
    stream, free = offers(6000, 1), trained(offers(2000, 0), **SETTINGS).first_version()
    ours, theirs = (
        np.abs(process(Learner(version), stream)[:, 0] - stream["chance"].to_numpy()).mean()
        for version in (snapshot("binary"), free)
    )
    assert ours < 1.3 * theirs


def test_it_holds_with_entities_for_one_offer_at_many_prices():
    frame = offers(1000, 0).with_columns(at=1_700_000_000 + 60 * pl.col("id"))
    version = trained(
        frame, time="at", entity="segment", monotone=["price=down", "stars=up"], **SETTINGS
    ).first_version()
    learner, later = Learner(version), frame[:12].with_columns(at=1_700_060_000 - pl.col("id"))
    assert_monotone(lambda rows: learner.predict(rows, Arrival.QUESTION).predictions, learner.model.schema, later)


@pytest.mark.parametrize(
    ("task", "given", "message"),
    [
        ("binary", {"monotone": "x"}, "COLUMN=up or COLUMN=down, and not 'x'"),
        ("binary", {"monotone": ["x=up", "x=down"]}, "both up and down"),
        ("binary", {"monotone": "z=up"}, "--monotone names the column 'z'"),
        ("binary", {"monotone": "city=up"}, "'city' is not a number"),
        ("binary", {"monotone": "x=up", "categorical": "x"}, "both --categorical and --monotone"),
        ("multiclass", {"monotone": "x=up"}, "is multiclass"),
    ],
)
def test_what_cannot_be_monotone_is_refused(task, given, message):
    with pytest.raises(DeepGBMError, match=message):
        trained(table(100, task), **given)
