"""`deepgbm compare`, its interval, and the refusal of `bootstrap --replace`."""

import json
import re

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.monitoring.comparison import compare
from deepgbm.model.losses import loss_for
from deepgbm.online import OnlineModel
from deepgbm.store.directory import VersionStore
from support import deepgbm, encoded, refusal, table


@pytest.mark.parametrize("spell", [1, 500])
def test_two_equal_models_are_seldom_told_apart_even_if_their_luck_comes_in_spells(spell):
    random, labels, verdicts = np.random.default_rng(0), np.zeros(10_000), []
    for _ in range(200):
        luck = np.convolve(random.normal(size=10_000 + spell - 1), np.ones(spell), "valid") / spell**0.5
        ours, theirs = (random.normal(size=(10_000, 1)) * np.exp(sign * luck[:, None] / 8) for sign in (1, -1))
        verdicts.append(compare(loss_for("regression"), ours, theirs, labels, np.ones(10_000)).verdict)
    assert verdicts.count("no different") >= 180
    clear = compare(loss_for("regression"), ours * 0.7, ours, labels, np.ones(10_000))
    assert (clear.verdict, clear.change) == ("better", pytest.approx(-0.3))


@pytest.mark.integration
def test_two_versions_are_compared_on_a_table(model, tmp_path):
    def reversed_labels(seed):
        return table(3000, seed=seed).with_columns(label=1 - pl.col("label"))

    (learner := OnlineModel(model, guard=False)).learn(reversed_labels(1))
    learner.save()
    reversed_labels(2).write_csv(data := tmp_path / "t.csv")
    assert deepgbm("compare", f"{model}@1", model, data).stdout.startswith(f"{model} is better than {model}@1: its log")
    assert json.loads(deepgbm("compare", model, f"{model}@2", data, "--json").stdout)["verdict"] == "no different"
    assert "no version 9" in refusal("compare", f"{model}@9", model, data)


def test_two_topics_are_compared_on_the_events_that_both_predicted(broker):
    rows, (events, vague, sharp) = table(500), (broker.topic(2) for _ in range(3))
    broker.send(events, encoded(rows))
    broker.send(vague, [b"no prediction", *encoded(rows[100:].select("id", prediction=0.5))], 2)
    broker.send(sharp, encoded(rows.reverse().select("id", prediction=0.1 + 0.8 * pl.col("label"))), 2)
    names = (f"topic:{name}" for name in (vague, sharp, events))
    found = json.loads(
        deepgbm("compare", *names, "--label", "label", "--id", "id", "--broker", broker.address, "--json").stdout
    )
    assert (found["verdict"], found["events"]) == ("better", 400)
    assert (found["ours"], found["theirs"]) == pytest.approx((-np.log(0.9), np.log(2)))


@pytest.mark.integration
def test_a_worse_replacement_is_refused_unless_it_is_forced(model, tmp_path):
    table(2000, seed=1).write_csv(data := tmp_path / "t.csv")
    blind = "bootstrap", data, "--label", "label", "--out", model, "--replace", "--ignore", "x", "--distill-steps", 20
    assert re.search(r"worse than version 1: .* 0\.\d+ against 0\.\d+ .* --force", refusal(*blind))
    assert VersionStore(model).numbers() == [1]
    result = deepgbm(*blind, "--force")
    assert "WARNING The new model is worse than version 1" in result.stderr
    assert "Saved version 2" in result.stdout
    result = deepgbm("bootstrap", data, "--label", "label", "--out", model, "--replace")
    assert "The new model is better than version 2" in result.stdout and "WARNING" not in result.stderr
