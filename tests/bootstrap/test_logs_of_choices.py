"""A table of what another system showed: its propensities, and labels that are amounts."""

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.examination import Examined
from deepgbm.model import DeepGBMError
from deepgbm.online import OnlineModel
from deepgbm.store.directory import VersionStore
from support import ITEMS, shown_items, trained

LOG = shown_items(900).drop("slot")
CHANCES = pl.Series(np.random.default_rng(0).uniform(0.05, 0.9, len(LOG)))


def examined(frame, **settings):
    return Examined.of(frame, {"label": "label", "candidate": "item"} | settings)


def with_labels(*labels):
    return LOG.with_columns(label=pl.Series(np.random.default_rng(0).choice(labels, len(LOG))))


@pytest.mark.parametrize(
    "name",
    [
        *("propensity_score", "Propensity", "loggingPropensity", "old_model.propensity_v2", "pscore", "p_score", "p"),
        *("prob", "probability", "action_prob", "logging_policy_probability", "ips_weight", "_label_probability"),
    ],
)
def test_a_propensity_is_ignored_with_a_note(name):
    frame = LOG.with_columns(CHANCES.alias(name))
    assert name in examined(frame).schema.ignored and "how the row was chosen" in examined(frame).notes[name]
    assert name in examined(frame, numeric=name).schema.numeric
    assert name in examined(frame, candidate=()).schema.numeric


@pytest.mark.parametrize(
    ("name", "scale"), [("rain_probability", 1), ("propensity_to_buy", 1), ("score", 1), ("weight", 1), ("p", 20)]
)
def test_a_column_that_only_resembles_a_propensity_is_a_feature(name, scale):
    assert name in examined(LOG.with_columns((scale * CHANCES).alias(name))).schema.numeric


@pytest.mark.parametrize(
    ("labels", "settings", "task"),
    [
        ((0, 5), {}, "regression"),
        ((1, 2), {}, "regression"),
        ((0, 1, 2, 3), {}, "regression"),
        (("1", "2", "3"), {}, "regression"),
        ((-1, 0, 1), {}, "regression"),
        ((1, 2, 3), {"candidate": (), "monotone": "price=up"}, "regression"),
        ((0, 1), {}, "binary"),
        (("skipped", "bought"), {}, "binary"),
        ((0, 5), {"positive": "5"}, "binary"),
        ((0, 5), {"task": "binary"}, "binary"),
        ((0, 5), {"candidate": ()}, "binary"),
        ((1, 2, 3), {"candidate": ()}, "multiclass"),
    ],
)
def test_with_candidates_a_numeric_label_is_an_amount(labels, settings, task):
    assert examined(with_labels(*labels), **settings).schema.task == task


def test_grades_in_words_are_refused_with_a_way_on():
    with pytest.raises(DeepGBMError, match=r"--candidate .* 'fair'.* --task regression"):
        examined(with_labels("poor", "fair", "good"))


def test_the_cheapest_candidate_is_chosen_by_its_expected_cost(tmp_path):
    costs = LOG.with_columns(label=-pl.col("label"))
    VersionStore(tmp_path).write(trained(costs, id=None, candidate=["item", "price"]).first_version())
    answer = OnlineModel(tmp_path).choose({"segment": "s1", "candidates": ITEMS}, value="-prediction", explore=0)
    (chosen,) = answer["chosen"]
    assert chosen["index"] == 1 and chosen["prediction"] == pytest.approx(-0.5, abs=0.15)
