"""A backtest as one HTML page, with its charts as inline SVG. The page's text is in `report.html`.

A backtest trains on a table's first rows, the warm-up, and streams the rest through the learner and its rivals.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ...bootstrap.report import POSITIVES_TO_RELY_ON
from ...learner.monitoring.choice_scores import choice_scores
from ...learner.monitoring.uplift import GroupTotals, Uplift
from ...model.arrays import Array
from ...model.data.reading import are_dates
from ...model.data.schema import Rows
from ...model.losses import LOSSES, loss_of
from .charts import Lines, chart
from .curves import calibration_line, coverage_lines, gain_line, loss_line, quantile_scores, rare_share, weight_lines
from .replay import Replay
from .run import LEARNER, Backtest
from .segments import worst_segments
from .settled import settled_among
from .verdict import rivals, verdicts

_AVERAGE_PRECISION = "Average precision"
_SCORE_NAMES = {loss.metric: loss.title[0].upper() + loss.title[1:] for loss in LOSSES}
_SCORE_NAMES |= {"auc": "AUC", "pr_auc": _AVERAGE_PRECISION, "accuracy": "Accuracy"}
_ALERT_RATES = 0.001, 0.01, 0.05  # shares of the rows that are flagged
_MIN_ALERTS = 10  # the precision of fewer says little
_SHOWN_COLUMNS = 15  # of those that matter, for a table that is read at a glance
_UNIT_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_MIN_UNITS = 3  # on an axis, so that its ticks are mostly whole
_PAGES = Environment(loader=PackageLoader(__package__ or "", "."), autoescape=True, undefined=StrictUndefined)


def html_report(result: Backtest, title: str, warnings: Sequence[str] = ()) -> str:
    """The whole page. `title` names the table, and `warnings` are those that were logged during the backtest."""
    replay = result.replay
    others = rivals(result)
    predictions = {name: result.predictions[name] for name in (LEARNER, *others)}
    loss_name = _SCORE_NAMES[loss_of(replay.schema).metric]
    calibrations = {name: calibration_line(replay, of_model) for name, of_model in predictions.items()}
    losses = {name: loss_line(result, of_model) for name, of_model in predictions.items()}

    coverage_chart = None
    if result.quantiles:
        coverage_chart = _chart_over_time(replay, coverage_lines(result), "coverage")
    choices = choice_scores(replay.stream)
    gain_chart = None
    if choices:
        gain_chart = _chart_over_time(replay, {"logged choices": gain_line(replay)}, "gain for each request")

    return _PAGES.get_template("report.html").render(
        title=title,
        replay=replay,
        loss=loss_name,
        verdicts=verdicts(result),
        rival=others[0],
        rare_share=rare_share(replay),
        by_model={name: _titled_scores(replay, of_model) for name, of_model in predictions.items()},
        calibration_chart=chart(calibrations, "predicted", "observed", diagonal=True),
        loss_chart=_chart_over_time(replay, losses, loss_name),
        quantiles=quantile_scores(result, slice(None)),
        coverage_chart=coverage_chart,
        delay_chart=_delay_chart(result),
        choices=choices,
        gain_chart=gain_chart,
        uplift=_uplift(replay) if choices else None,
        waiting=result.progress.waiting,
        segments=worst_segments(replay, [predictions[LEARNER], predictions[others[0]]]),
        important=list(result.importance.items())[:_SHOWN_COLUMNS],
        warnings=[*warnings, *_notes_on_the_data(replay)],
        mix_chart=_chart_over_time(replay, weight_lines(result), "weight"),
    )


def _uplift(replay: Replay) -> Uplift | None:
    """What the logged choices gained over those of the log's control group, by the rows that are settled at its end."""
    last = len(replay.rows) - 1
    settled = np.flatnonzero(~np.isnan(replay.rows.labels))
    if replay.event_times is not None:
        known = np.flatnonzero(replay.settled_times[:last] <= replay.now(last))
        settled = settled_among(replay, known, last) if len(known) else known
    totals = GroupTotals()
    totals.add(replay.rows[settled])
    return totals.uplift()


def _chart_over_time(replay: Replay, lines: Lines, y_name: str) -> Markup:
    """Draw `lines`, whose x is how many of the table's rows have passed. The axis shows dates if the rows have them."""
    dates = _stream_dates(replay)
    if dates is None:
        return chart(lines, "row", y_name)
    dated = {}
    for name, (rows_passed, y) in lines.items():
        latest_streamed = np.ceil(rows_passed).astype(int) - replay.warmup - 1
        dated[name] = dates[latest_streamed], y
    return chart(dated, "time (UTC)", y_name)


def _stream_dates(replay: Replay) -> Array | None:
    """When each row after the warm-up happened. None if the times are no dates, or are all the same."""
    if replay.row_times is None:
        return None
    seconds = np.fmax.accumulate(replay.row_times)[replay.warmup :]  # rows without a time come last
    if not (are_dates(seconds) and seconds[0] < seconds[-1]):
        return None
    return (seconds * 1000).astype("datetime64[ms]")


def _titled_scores(replay: Replay, predictions: Array) -> dict[str, float]:
    """One model's scores, by their titles. Where positives are rare, the precision and the recall come first."""
    titled = {_SCORE_NAMES[name]: value for name, value in replay.score(predictions).items()}
    if not (rare_share(replay) and _AVERAGE_PRECISION in titled):
        return titled
    first = {_AVERAGE_PRECISION: titled[_AVERAGE_PRECISION]}
    return first | _alert_scores(replay.stream, predictions[:, 0]) | titled


def _alert_scores(rows: Rows, chances: Array) -> dict[str, float]:
    """The precision and the recall at each alert rate, by title. The `rows` with the highest `chances` are flagged."""
    usable = np.flatnonzero(~np.isnan(rows.labels + chances))
    ranked = usable[np.argsort(-chances[usable], kind="stable")]
    flagged = rows.weights[ranked].cumsum()
    hits = (rows.weights * rows.labels)[ranked].cumsum()
    titled = {}
    for rate in _ALERT_RATES:
        if rate * len(ranked) >= _MIN_ALERTS:
            last = flagged.searchsorted(rate * flagged[-1])
            titled[f"Precision at an alert rate of {rate:.1%}"] = float(hits[last] / flagged[last])
            titled[f"Recall at {rate:.1%}"] = float(hits[last] / hits[-1])
    return titled


def _notes_on_the_data(replay: Replay) -> Iterator[str]:
    """What was assumed of the table, and what limits the trust in its scores."""
    if unlabelled := int(np.isnan(replay.rows.labels).sum()):
        yield f"{unlabelled:,} rows have no label, or repeat another"
    if replay.schema.task == "binary":
        positives = int(np.nansum(replay.stream.labels))
        if positives < POSITIVES_TO_RELY_ON:
            yield f"the scores rest on {positives} positives, which is too few to rely on them"
    if replay.event_times is None:
        if not replay.schema.time:
            yield "the rows were taken to be in time order. If they are not, give --time"
        yield "each label was taken to be known right after its block. If labels come later, give --label-time"
    for column, note in replay.notes.items():
        ignored = " is ignored" if column in replay.schema.ignored else ""
        yield f"the column {column!r}{ignored}: {note}"


def _delay_chart(result: Backtest) -> Markup | None:
    """Chart, for each outcome, the share of its labels that has come by each delay. None if no delays are known."""
    delays = result.delays
    if not delays or not delays.known:
        return None
    schema = result.replay.schema
    names = schema.classes or (schema.label,)
    shares = np.linspace(0, 0.99, 100)
    seconds = {names[outcome]: delays.quantiles(outcome, shares) for outcome in delays.known}
    longest = max(by_share[-1] for by_share in seconds.values())
    unit = next((unit for unit, size in _UNIT_SECONDS.items() if longest >= _MIN_UNITS * size), "seconds")
    lines = {name: (by_share / _UNIT_SECONDS[unit], shares) for name, by_share in seconds.items()}
    return chart(lines, f"{unit} after the event", "share that has come")
