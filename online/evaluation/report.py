"""A backtest as one HTML page, with its charts as inline SVG."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ...bootstrap.report import POSITIVES_TO_RELY_ON
from ...learner.monitoring.choice_scores import choice_scores
from ...model import scores
from ...model.arrays import Array
from ...model.data.reading import are_dates
from ...model.losses import LOSSES, loss_of
from .charts import Lines, chart
from .replay import Replay
from .run import LEARNER, Backtest
from .segments import worst_segments
from .verdict import rivals, verdicts

_POINTS = 60
_SCORE_NAMES = {loss.metric: loss.title[0].upper() + loss.title[1:] for loss in LOSSES}
_SCORE_NAMES |= {"auc": "AUC", "pr_auc": "Average precision", "accuracy": "Accuracy"}
_RARE, _ALERT_RATES, _FEWEST_ALERTS = 0.1, (0.001, 0.01, 0.05), 10
_UNIT_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_FEWEST_UNITS = 3  # on an axis, so that its ticks are mostly whole
_PAGES = Environment(loader=PackageLoader(__package__ or "", "."), autoescape=True, undefined=StrictUndefined)


def html_report(result: Backtest, title: str, warnings: Sequence[str] = ()) -> str:
    replay, others = result.replay, rivals(result)
    models = {name: result.predictions[name] for name in (LEARNER, *others)}
    loss = _SCORE_NAMES[loss_of(replay.schema).metric]
    spans = _spans(len(result.stacker["constant"]), 4 * _POINTS)
    rows = replay.warmup + np.array([span.stop for span in spans]) * len(replay.stream) / spans[-1].stop
    stacker = {
        part: (rows, np.array([weights[span].mean() for span in spans])) for part, weights in result.stacker.items()
    }
    return _PAGES.get_template("report.html").render(
        title=title,
        replay=replay,
        loss=loss,
        verdicts=verdicts(result),
        rival=others[0],
        rare_share=_rare_share(replay),
        by_model={name: _scores(replay, predicted) for name, predicted in models.items()},
        calibration_chart=chart(
            {name: _calibration(result, p) for name, p in models.items()}, "predicted", "observed", True
        ),
        loss_chart=_chart_over_time(replay, {name: loss_line(result, p) for name, p in models.items()}, loss),
        quantiles=_quantile_scores(result, slice(None)),
        coverage_chart=result.quantiles and _chart_over_time(replay, _coverage_lines(result), "coverage"),
        delay_chart=_delay_chart(result),
        choices=(choices := choice_scores(replay.stream)),
        gain_chart=choices
        and _chart_over_time(replay, {"logged choices": _gain_line(replay)}, "gain for each request"),
        waiting=result.progress.waiting,
        segments=worst_segments(replay, [models[LEARNER], models[others[0]]]),
        important=list(result.importance.items())[:15],
        warnings=[*warnings, *_doubts(result)],
        mix_chart=_chart_over_time(replay, stacker, "weight"),
    )


def _chart_over_time(replay: Replay, lines: Lines, y_name: str) -> Markup:
    """`lines` go by how many of the table's rows have passed. They are drawn by date if the rows have dates."""
    dates = _stream_dates(replay)
    if dates is None:
        return chart(lines, "row", y_name)
    dated = {name: (dates[np.ceil(rows).astype(int) - replay.warmup - 1], y) for name, (rows, y) in lines.items()}
    return chart(dated, "time (UTC)", y_name)


def _stream_dates(replay: Replay) -> Array | None:
    """When each row after the warm-up happened. None if the times are no dates, or are all the same."""
    if replay.row_times is None:
        return None
    seconds = np.fmax.accumulate(replay.row_times)[replay.warmup :]  # rows without a time come last
    if not (are_dates(seconds) and seconds[0] < seconds[-1]):
        return None
    return (seconds * 1000).astype("datetime64[ms]")


def _rare_share(replay: Replay) -> float | None:
    labels = replay.stream.labels[~np.isnan(replay.stream.labels)]
    return float(labels.mean()) if replay.schema.task == "binary" and labels.any() and labels.mean() < _RARE else None


def _scores(replay: Replay, predictions: Array) -> dict[str, float]:
    """The ones that suit the task come first."""
    named = {_SCORE_NAMES[name]: value for name, value in replay.score(predictions).items()}
    rows, usable = replay.stream, np.flatnonzero(~np.isnan(replay.stream.labels + predictions[:, 0]))
    if not (_rare_share(replay) and "Average precision" in named):
        return named
    first, ranked = (
        {"Average precision": named["Average precision"]},
        usable[np.argsort(-predictions[usable, 0], kind="stable")],
    )
    weights, hits = rows.weights[ranked].cumsum(), (rows.weights * rows.labels)[ranked].cumsum()
    for rate in (rate for rate in _ALERT_RATES if rate * len(ranked) >= _FEWEST_ALERTS):
        last = weights.searchsorted(rate * weights[-1])
        first[f"Precision at an alert rate of {rate:.1%}"] = float(hits[last] / weights[last])
        first[f"Recall at {rate:.1%}"] = float(hits[last] / hits[-1])
    return first | named


def _doubts(result: Backtest) -> Iterator[str]:
    replay = result.replay
    if unlabelled := int(np.isnan(replay.rows.labels).sum()):
        yield f"{unlabelled:,} rows have no label, or repeat another"
    if replay.schema.task == "binary" and (positives := int(np.nansum(replay.stream.labels))) < POSITIVES_TO_RELY_ON:
        yield f"the scores rest on {positives} positives, which is too few to rely on them"
    if not (replay.schema.time or replay.event_times is not None):
        yield "the rows were taken to be in time order. If they are not, give --time"
    if replay.event_times is None:
        yield "each label was taken to be known right after its block. If labels come later, give --label-time"
    for column, note in replay.notes.items():
        yield f"the column {column!r}{' is ignored' * (column in replay.schema.ignored)}: {note}"


def _spans(count: int, most: int) -> list[slice]:
    edges = np.unique(np.linspace(0, count, most + 1).astype(int)).tolist()
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def loss_line(result: Backtest, predictions: Array) -> tuple[Array, Array]:
    rows, loss = result.replay.stream, loss_of(result.replay.schema)
    spans = _spans(len(rows), min(_POINTS, max(2, len(rows) // 100)))
    found = [scores.score(loss, predictions[span], rows.labels[span], rows.weights[span]) for span in spans]
    losses = [own.get(loss.metric, np.nan) for own in found]
    return np.array([span.stop for span in spans]) + result.replay.warmup, np.array(losses)


def _gain_line(replay: Replay) -> tuple[Array, Array]:
    rows = replay.stream
    spans = _spans(len(rows), min(_POINTS, max(2, len(rows) // 2000)))
    gains = [choice_scores(rows[span]).get("gain_per_request", np.nan) for span in spans]
    return np.array([span.stop for span in spans]) + replay.warmup, np.array(gains)


def _quantile_scores(result: Backtest, span: slice) -> dict[str, tuple[float, float]]:
    """By level: the pinball loss and the coverage."""
    rows, bounds = result.replay.stream[span], {level: own[span] for level, own in result.quantiles.items()}
    found = scores.quantile_scores(bounds, rows.labels, rows.weights)
    return {own: (found.get(f"pinball_{own}", np.nan), found.get(f"coverage_{own}", np.nan)) for own in bounds}


def _coverage_lines(result: Backtest) -> dict[str, tuple[Array, Array]]:
    spans = _spans(count := len(result.replay.stream), min(_POINTS, max(2, count // 500)))
    rows, found = [span.stop + result.replay.warmup for span in spans], [_quantile_scores(result, s) for s in spans]
    return {level: (np.array(rows), np.array([own[level][1] for own in found])) for level in result.quantiles}


def _delay_chart(result: Backtest) -> Markup | None:
    """For each outcome, the share of its labels that has come by each delay, in a unit that suits the longest."""
    schema, delays = result.replay.schema, result.delays
    if not delays or not len(delays.known):
        return None
    shares = np.linspace(0, 0.99, 100)
    names = schema.classes or (schema.label,)
    seconds = {names[outcome]: delays.quantiles(outcome, shares) for outcome in delays.known}
    longest = max(by_share[-1] for by_share in seconds.values())
    unit = next((unit for unit, size in _UNIT_SECONDS.items() if longest >= _FEWEST_UNITS * size), "seconds")
    lines = {name: (by_share / _UNIT_SECONDS[unit], shares) for name, by_share in seconds.items()}
    return chart(lines, f"{unit} after the event", "share that has come")


def _calibration(result: Backtest, predictions: Array) -> tuple[Array, Array]:
    """With several classes, the likeliest one's probability against how often it was right."""
    rows = result.replay.stream
    predicted, observed = predictions.max(axis=1), rows.labels
    if result.replay.schema.task == "multiclass":
        observed = predictions.argmax(axis=1) == rows.labels
    usable = np.flatnonzero(~np.isnan(predicted + rows.labels) & (rows.weights > 0))
    order = usable[predicted[usable].argsort()]
    groups = [order[span] for span in _spans(len(order), 10)]
    if _rare_share(result.replay):  # all that matters is in the top tenth
        edges = [len(order) - (len(order) >> halvings) for halvings in range(1, 12) if len(order) >> halvings >= 50]
        groups = np.split(order, edges) if edges else groups
    x, y = (
        np.array([np.average(v[group], weights=rows.weights[group]) for group in groups]) for v in (predicted, observed)
    )
    return x, y
