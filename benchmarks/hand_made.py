"""The features that an ML engineer would build for LightGBM: each key's past, as of the event."""

import itertools
from dataclasses import replace

import numpy as np
import polars as pl

from deepgbm.model.arrays import Array
from deepgbm.online.evaluation.replay import Replay

_HALF_LIVES = 3, 30, 1000  # in labels
_FEW_VALUES = 32  # a key with more is known by its past alone, or the trees would learn it by heart
_PAIRED = 3  # keys, those with the most values


def with_hand_made_features(replay: Replay) -> Replay:
    """For the stream, each key and some pairs: the count, the age, the last gap, and means of the settled labels."""
    rows = replay.rows
    times = np.arange(len(rows), dtype=float) if replay.event_times is None else replay.event_times
    single = sorted(rows.categories.T, key=lambda keys: -len(np.unique(keys)))
    pairs = [first * np.uint64(3) + second for first, second in itertools.combinations(single[:_PAIRED], 2)]
    features = [_past(keys, times, replay) for keys in (np.zeros(len(rows), np.uint64), *single, *pairs)]
    features[0] = features[0][:, 2:]  # the stream's count and age would only tell the date
    few = [len(np.unique(keys)) <= _FEW_VALUES for keys in rows.categories.T]
    numbers = np.hstack([rows.numbers, *features], dtype=np.float32)
    return replace(replay, rows=rows.replace(numbers=numbers, categories=rows.categories[:, few]))


def _past(keys: Array, times: Array, replay: Replay) -> Array:
    time = pl.col("time")
    events = pl.DataFrame({"key": keys, "time": times}).with_columns(
        count=pl.int_range(pl.len()).over("key"), age=(time - time.first()).over("key"), gap=time.diff().over("key")
    )
    labels = pl.DataFrame({"key": keys, "time": replay.settled_times, "label": replay.rows.labels})
    labels = labels.filter(time.is_finite()).sort("time", maintain_order=True)
    means = (pl.col("label").ewm_mean(half_life=span).over("key").alias(f"mean {span}") for span in _HALF_LIVES)
    known = labels.select("key", "time", *means)
    joined = events.join_asof(known, on="time", by="key", allow_exact_matches=False, check_sortedness=False)
    return joined.drop("key", "time").to_numpy().astype(np.float32)
