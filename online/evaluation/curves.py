"""The lines of a backtest's charts. Each is a pair of arrays, x and y.

A line over time has for its x how many of the table's rows have passed, the warm-up included. `predictions` are one
model's, [streamed rows, outputs].

The warm-up is the table's first rows, on which the model was trained. The rest are the streamed rows.
"""

import itertools

import numpy as np

from ...learner.monitoring.choice_scores import choice_scores
from ...model import scores
from ...model.arrays import Array
from ...model.losses import loss_of
from .replay import Replay
from .run import Backtest

Line = tuple[Array, Array]

# More points show more detail, and each is noisier.
_MAX_POINTS = 60
_MAX_WEIGHT_POINTS = 240
_ROWS_PER_LOSS = 100
_ROWS_PER_COVERAGE = 500
_ROWS_PER_GAIN = 2000
_CALIBRATION_GROUPS = 10
_MIN_TOP_GROUP_ROWS = 50  # of a rare class's calibration
_MAX_HALVINGS = 11  # so that its top group is at least 1 in 2,048 of the rows

_RARE_SHARE = 0.1  # of positives, below which the report judges by the highest predictions


def rare_share(replay: Replay) -> float | None:
    """The share of positives in the stream, if the task is binary and they are rare."""
    labels = replay.stream.labels[~np.isnan(replay.stream.labels)]
    if replay.schema.task == "binary" and labels.any() and labels.mean() < _RARE_SHARE:
        return float(labels.mean())
    return None


def loss_line(result: Backtest, predictions: Array) -> Line:
    """The model's loss over time. It is NaN for a stretch without labels."""
    rows = result.replay.stream
    loss = loss_of(result.replay.schema)
    spans = _stretches(len(rows), _ROWS_PER_LOSS)
    losses = []
    for span in spans:
        named_scores = scores.score(loss, predictions[span], rows.labels[span], rows.weights[span])
        losses.append(named_scores.get(loss.metric, np.nan))
    return _rows_passed(result.replay, spans), np.array(losses)


def gain_line(replay: Replay) -> Line:
    """What the logged choices gained for each request, over time."""
    rows = replay.stream
    spans = _stretches(len(rows), _ROWS_PER_GAIN)
    gains = [choice_scores(rows[span]).get("gain_per_request", np.nan) for span in spans]
    return _rows_passed(replay, spans), np.array(gains)


def coverage_lines(result: Backtest) -> dict[str, Line]:
    """For each quantile level, the share of the labels at or below the predicted quantile, over time."""
    spans = _stretches(len(result.replay.stream), _ROWS_PER_COVERAGE)
    by_span = [quantile_scores(result, span) for span in spans]
    lines = {}
    for level in result.quantiles:
        coverages = [by_level[level][1] for by_level in by_span]
        lines[level] = _rows_passed(result.replay, spans), np.array(coverages)
    return lines


def quantile_scores(result: Backtest, span: slice) -> dict[str, tuple[float, float]]:
    """For each quantile level, the pinball loss and the coverage on that `span` of the streamed rows."""
    rows = result.replay.stream[span]
    quantiles = {level: values[span] for level, values in result.quantiles.items()}
    named = scores.quantile_scores(quantiles, rows.labels, rows.weights)
    return {
        level: (named.get(f"pinball_{level}", np.nan), named.get(f"coverage_{level}", np.nan)) for level in quantiles
    }


def weight_lines(result: Backtest) -> dict[str, Line]:
    """Each part's weight in the stacker, over time. The looks at the weights are taken to be evenly spaced."""
    looks = len(result.stacker["constant"])
    spans = _even_spans(looks, _MAX_WEIGHT_POINTS)
    rows_passed = result.replay.warmup + np.array([span.stop for span in spans]) * len(result.replay.stream) / looks
    lines = {}
    for part, weights in result.stacker.items():
        lines[part] = rows_passed, np.array([weights[span].mean() for span in spans])
    return lines


def calibration_line(replay: Replay, predictions: Array) -> Line:
    """The mean prediction and the mean label in groups of rows with like predictions.

    With several classes, it is the likeliest class's probability against how often that class was right.
    """
    rows = replay.stream
    predicted = predictions.max(axis=1)
    observed = rows.labels
    if replay.schema.task == "multiclass":
        observed = predictions.argmax(axis=1) == rows.labels
    usable = np.flatnonzero(~np.isnan(predicted + rows.labels) & (rows.weights > 0))
    groups = _calibration_groups(usable[predicted[usable].argsort()], rare=bool(rare_share(replay)))
    x = [np.average(predicted[group], weights=rows.weights[group]) for group in groups]
    y = [np.average(observed[group], weights=rows.weights[group]) for group in groups]
    return np.array(x), np.array(y)


def _calibration_groups(ranked: Array, rare: bool) -> list[Array]:
    """Cut row numbers, which are `ranked` by rising prediction, into groups of equal size.

    Where positives are `rare`, all that matters is at the top, so each group is half of the rows that are left.
    """
    if rare:
        top_sizes = [len(ranked) // 2**halvings for halvings in range(1, _MAX_HALVINGS + 1)]
        edges = [len(ranked) - size for size in top_sizes if size >= _MIN_TOP_GROUP_ROWS]
        if edges:
            return np.split(ranked, edges)
    return [ranked[span] for span in _even_spans(len(ranked), _CALIBRATION_GROUPS)]


def _stretches(row_count: int, rows_per_point: int) -> list[slice]:
    """Cut the stream into a span for each point of a line, with at least `rows_per_point` in each if it can."""
    return _even_spans(row_count, min(_MAX_POINTS, max(2, row_count // rows_per_point)))


def _even_spans(count: int, most: int) -> list[slice]:
    """Cut `count` items into at `most` that many spans of nearly equal length, none of them empty."""
    edges = np.unique(np.linspace(0, count, most + 1).astype(int)).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _rows_passed(replay: Replay, spans: list[slice]) -> Array:
    """How many of the table's rows have passed at the end of each of these spans of the stream."""
    return replay.warmup + np.array([span.stop for span in spans])
