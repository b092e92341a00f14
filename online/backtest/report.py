"""A backtest as one HTML page, with its charts as inline SVG."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

from ...model import scores
from ...model.arrays import Array
from .run import LEARNER, Backtest

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#777777")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 860, 320, 70, 30, 10, 48
_POINTS = 60
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 860px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
table { border-collapse: collapse } td, th { padding: .25em .8em; text-align: right; border-bottom: 1px solid #ddd }
td:first-child, th:first-child { text-align: left; padding-left: 0 }
svg { width: 100% } text { font-size: 13px; fill: #555 } meter { width: 20em; max-width: 40vw }
.key { white-space: nowrap; margin-right: 1.2em } .key i { display: inline-block; width: 1.2em; height: 4px;
       margin-right: .4em; vertical-align: middle }
"""
Lines = Mapping[str, tuple[Array, Array]]


def html_report(result: Backtest, title: str) -> str:
    replay, task = result.replay, result.replay.schema.task
    loss = "RMSE" if task == "regression" else "Log loss"
    by_model = {name: replay.score(predicted) for name, predicted in result.predictions.items()}
    names = list(by_model[LEARNER])
    table = [[model, *(f"{own[name]:.4f}" if name in own else "" for name in names)] for model, own in by_model.items()]
    spans = _spans(len(result.mix["constant"]), 4 * _POINTS)
    rows = np.array([span.stop for span in spans]) * replay.block + replay.warmup
    mix = {part: (rows, np.array([weights[span].mean() for span in spans])) for part, weights in result.mix.items()}
    important = "".join(
        f'<tr><td>{escape(name)}</td><td>{share:.1%}</td><td><meter value="{share}"></meter></td></tr>'
        for name, share in itertools.islice(result.importance.items(), 15)
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>Backtest of {escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>Backtest of {escape(title)}</h1>
<p>The first {replay.warmup:,} rows were the offline data. The next {len(replay.stream):,} were predicted in blocks of
{replay.block:,}, each before its labels were learned. The label is <b>{escape(replay.schema.label)}</b>.</p>
{_table(["model", *names], table)}
<h2>{loss} over time</h2><p>Lower is better.</p>
{_chart({n: _loss_line(result, p) for n, p in result.predictions.items()}, "row", loss)}
<h2>Calibration</h2><p>Rows in ten groups by prediction. A calibrated model lies on the dashed line.</p>
{_chart({n: _calibration(result, p) for n, p in result.predictions.items()}, "predicted", "observed", diagonal=True)}
<h2>Weights of the mix</h2><p>How far the learning model trusts each of its parts.</p>
{_chart(mix, "row", "weight")}
<h2>Most important features</h2><p>Each column's share of the gain in the latest trees.</p>
<table>{important or "<tr><td>The trees found nothing to split on.</td></tr>"}</table>
</body></html>
"""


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


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + line(header, "th") + "".join(line(row, "td") for row in rows) + "</table>"


def _ticks(values: Array) -> Array:
    """Round numbers that cover `values`."""
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    rough = (high - low or abs(high) or 1.0) / 6
    power = 10 ** np.floor(np.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return np.arange(first := np.floor(low / step), max(np.ceil(high / step), first + 1) + 1) * step


def _chart(lines: Lines, x_name: str, y_name: str, diagonal: bool = False) -> str:
    xs, ys = (np.concatenate(axis) for axis in zip(*lines.values(), strict=True))
    x_ticks, y_ticks = [_ticks(np.append(xs, ys))] * 2 if diagonal else [_ticks(xs), _ticks(ys)]
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def across(x: Array) -> Array:
        return np.interp(x, x_ticks[[0, -1]], [_LEFT, right]).round(1)

    def up(y: Array) -> Array:
        return np.interp(y, y_ticks[[0, -1]], [bottom, _TOP]).round(1)

    shapes = [f'<path d="M{_LEFT} {bottom}L{right} {_TOP}" stroke="#999" stroke-dasharray="5"/>'] if diagonal else []
    for tick, y in zip(y_ticks, up(y_ticks), strict=True):
        shapes.append(f'<path d="M{_LEFT} {y}H{right}" stroke="#e5e5e5"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{tick + 0:,.8g}</text>')
    for tick, x in zip(x_ticks, across(x_ticks), strict=True):
        shapes.append(f'<text x="{x}" y="{bottom + 20}" text-anchor="middle">{tick + 0:,.8g}</text>')
    shapes.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{x_name}</text>')
    shapes.append(f'<text transform="translate(12 {bottom / 2}) rotate(-90)" text-anchor="middle">{y_name}</text>')
    keys = []
    for (name, (x, y)), colour in zip(lines.items(), _COLOURS, strict=False):
        points = " ".join(f"{a},{b}" for a, b in zip(across(x), up(y), strict=True) if np.isfinite(b))
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        keys.append(f'<span class="key"><i style="background:{colour}"></i>{escape(name)}</span> ')
    label = f'role="img" aria-label="{y_name} by {x_name}"'
    return f'<p>{"".join(keys)}</p><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {label}>{"".join(shapes)}</svg>'
