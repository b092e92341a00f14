"""The peers of the quality benchmark. Each predicts a replay's blocks, and learns labels only once they are due."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from msgspec import structs

from deepgbm.bootstrap.report import Observer
from deepgbm.model.arrays import Array
from deepgbm.model.data.schema import Schema
from deepgbm.model.losses import loss_of
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.retrained import best_lightgbm, retrained_lightgbm

from . import vowpal
from .hand_made import with_hand_made_features

_MOST_RIVER_CATEGORIES = 200


def replay_loss(replay: Replay, predictions: Array) -> float:
    scores = replay.score(predictions)
    return scores["log_loss" if replay.schema.classes else "rmse"]


def with_loss(replay: Replay, name: str) -> Replay:
    """For LightGBM, whose objective follows the schema."""
    return replace(replay, schema=structs.replace(replay.schema, loss=name))


def _prequential(replay: Replay, predict: Callable[[int], Any], learn: Callable[[int], object]) -> float:
    for row in replay.known_before(replay.warmup).tolist():
        learn(row)
    predictions = []
    for labelled, block in replay.steps():
        for row in labelled.tolist():
            learn(row)
        predictions += map(predict, range(block.start, block.stop))
    return replay_loss(replay, np.array(predictions).reshape(len(predictions), -1))


def lightgbm_frozen(replay: Replay) -> float:
    return replay_loss(replay, retrained_lightgbm(with_loss(replay, ""), Observer(), times=1))


def lightgbm_retrained(replay: Replay) -> float:
    """Where labels come late: on the known rows or on the settled ones, whichever is better."""
    return replay_loss(replay, best_lightgbm(with_loss(replay, ""), Observer()).predictions)


def lightgbm_with_hand_made_features(replay: Replay) -> float:
    """For counts, with the Tweedie objective."""
    loss_name = "tweedie" if loss_of(replay.schema).log_link else ""
    peer = with_loss(with_hand_made_features(replay), loss_name)
    return replay_loss(replay, retrained_lightgbm(peer, Observer()))


def lightgbm_with_latest_labels(replay: Replay) -> float:
    """Retrained, with the last three labels and their recent means: the stream's, and each category's."""
    rows = replay.rows
    numbers = np.arange(len(replay.rows))
    known = numbers - (numbers - replay.warmup) % replay.block - 1  # the last row whose label each row may see
    labels = rows.labels[:, None]
    if replay.schema.task == "multiclass":
        labels = 1.0 * (labels == np.arange(len(replay.schema.classes)))
    label = pl.exclude("row", "key")
    features = [rows.numbers]
    for keys in (np.zeros(len(rows), np.uint64), *rows.categories.T):
        spans = (2, 8, 64, 512) if len(features) == 1 else (2, 16)
        seen = [label.shift(lag).name.suffix(f" {lag} back") for lag in range(3 if len(features) == 1 else 1)]
        seen += [label.ewm_mean(half_life=span).name.suffix(f" over {span}") for span in spans]
        past = pl.DataFrame(labels).with_columns(row=numbers, key=keys)
        past = past.select("row", "key", *(expression.over("key") for expression in seen))
        asked = pl.DataFrame({"row": known, "key": keys}).join_asof(past, on="row", by="key", check_sortedness=False)
        features.append(asked.drop("row", "key").to_numpy().astype(np.float32))
    return lightgbm_retrained(replace(replay, rows=rows.replace(numbers=np.hstack(features))))


def vowpal_wabbit(replay: Replay) -> float:
    """The best of nine settings, in hindsight."""
    schema = replay.schema
    if schema.task == "multiclass":
        return math.nan
    frame = replay.table.frame.select(*schema.numeric, *schema.categorical, schema.label)
    labels = replay.rows.labels.tolist()

    def attempt(setting: str) -> float:
        learner = vowpal.Vowpal(frame[: replay.warmup], schema.label, schema.task == "binary", setting)
        lines = list(map(learner.features, frame.select(learner.columns).iter_rows()))
        return _prequential(
            replay, lambda row: learner.predict(lines[row]), lambda row: learner.learn(lines[row], labels[row])
        )

    return min(map(attempt, vowpal.SETTINGS))


def river_events(frame: pl.DataFrame, schema: Schema) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows as River takes them, and the names of their categories."""
    named = [name for name in schema.categorical if frame[name].n_unique() <= _MOST_RIVER_CATEGORIES]
    codes = [frame[name].cast(pl.Categorical).to_physical() for name in named]  # its linear leaves need numbers
    rows = frame.select(*schema.numeric, *codes).to_dicts()
    return [{name: value for name, value in row.items() if value is not None} for row in rows], named


def river_forest(replay: Replay) -> float:
    """An adaptive random forest of 10 trees."""
    from river import forest

    schema = replay.schema
    labels = replay.rows.labels.tolist()
    events, named = river_events(replay.table.frame, schema)
    kind = forest.ARFClassifier if schema.classes else forest.ARFRegressor
    model: Any = kind(n_models=10, nominal_attributes=named, seed=0)

    def predict(row: int) -> Any:
        if not schema.classes:
            return model.predict_one(events[row])
        votes = model.predict_proba_one(events[row])
        shares = np.array([votes.get(float(index), 0.0) for index in range(len(schema.classes))]) + 1e-3
        return (shares / shares.sum())[schema.task == "binary" :]

    return _prequential(replay, predict, lambda row: model.learn_one(events[row], labels[row]))


PEERS = {
    "LightGBM frozen": lightgbm_frozen,
    "LightGBM retrained": lightgbm_retrained,
    "Vowpal Wabbit": vowpal_wabbit,
    "LightGBM with latest labels": lightgbm_with_latest_labels,
    "LightGBM with hand-made features": lightgbm_with_hand_made_features,
    "River ARF": river_forest,
}
