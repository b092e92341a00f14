"""A backtest as one HTML page, with its charts as inline SVG."""

import io
import itertools
from collections.abc import Mapping

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from ...model import scores
from ...model.arrays import Array
from .run import LEARNER, Backtest

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#777777")
_POINTS = 60
_PAGES = Environment(loader=PackageLoader(__package__ or "", "."), autoescape=True, undefined=StrictUndefined)


def html_report(result: Backtest, title: str) -> str:
    replay, models = result.replay, result.predictions.items()
    loss = "RMSE" if replay.schema.task == "regression" else "Log loss"
    by_model = {name: replay.score(predicted) for name, predicted in models}
    spans = _spans(len(result.mix["constant"]), 4 * _POINTS)
    rows = np.array([span.stop for span in spans]) * replay.block + replay.warmup
    mix = {part: (rows, np.array([weights[span].mean() for span in spans])) for part, weights in result.mix.items()}
    return _PAGES.get_template("report.html").render(
        title=title,
        replay=replay,
        loss=loss,
        by_model=by_model,
        score_names=list(by_model[LEARNER]),
        loss_chart=_chart({name: _loss_line(result, p) for name, p in models}, "row", loss),
        calibration_chart=_chart({name: _calibration(result, p) for name, p in models}, "predicted", "observed", True),
        mix_chart=_chart(mix, "row", "weight"),
        important=list(result.importance.items())[:15],
    )


def _spans(count: int, most: int) -> list[slice]:
    edges = np.unique(np.linspace(0, count, most + 1).astype(int)).tolist()
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _loss_line(result: Backtest, predictions: Array) -> tuple[Array, Array]:
    rows, task = result.replay.stream, result.replay.schema.task
    spans = _spans(len(rows), min(_POINTS, max(2, len(rows) // 100)))
    found = [scores.score(task, predictions[span], rows.labels[span], rows.weights[span]) for span in spans]
    losses = [own.get(scores.loss_name(task), np.nan) for own in found]
    return np.array([span.stop for span in spans]) + result.replay.warmup, np.array(losses)


def _calibration(result: Backtest, predictions: Array) -> tuple[Array, Array]:
    """With several classes, the likeliest one's probability against how often it was right."""
    rows = result.replay.stream
    predicted, observed = predictions.max(axis=1), rows.labels
    if result.replay.schema.task == "multiclass":
        observed = predictions.argmax(axis=1) == rows.labels
    usable = np.flatnonzero(~np.isnan(predicted + rows.labels) & (rows.weights > 0))
    order = usable[predicted[usable].argsort()]
    groups = [order[span] for span in _spans(len(order), 10)]
    x, y = (
        np.array([np.average(v[group], weights=rows.weights[group]) for group in groups]) for v in (predicted, observed)
    )
    return x, y


def _chart(lines: Mapping[str, tuple[Array, Array]], x_name: str, y_name: str, diagonal: bool = False) -> Markup:
    figure, text = Figure(figsize=(9, 3.6), layout="constrained"), io.StringIO()
    axes = figure.add_subplot(xlabel=x_name, ylabel=y_name)
    for (name, (x, y)), colour in zip(lines.items(), itertools.cycle(_COLOURS)):
        axes.plot(x, y, label=name, color=colour)
    if diagonal:
        axes.axline((centre := float(np.mean(axes.get_xlim())), centre), slope=1, color="#999", linestyle="--")
    axes.grid(axis="y", color="#e5e5e5")
    axes.xaxis.set_major_formatter("{x:,.8g}")
    figure.legend(loc="outside upper left", ncols=len(lines), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": y_name}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup('<svg role="img" aria-label="{} by {}"').format(y_name, x_name) + Markup(
        text.getvalue().partition("<svg")[2]
    )
