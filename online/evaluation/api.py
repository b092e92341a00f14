"""`backtest`, for a notebook and for the command."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

from ...bootstrap.api import SETTINGS
from ...bootstrap.report import Observer
from ...bootstrap.settings import TableSettings
from ...bootstrap.tables.pandas_frames import like
from ...bootstrap.tables.source import TableReader
from ...bootstrap.unused import refuse_unused_by_training
from ...learner.settings import JoinSettings
from ...model.given import Given
from ...model.scores import quantile_scores
from ...model.settings import ModelSettings, Settings
from ..predictor import prediction_frame
from . import run
from .replay import Replay
from .retrained import retrained_lightgbm
from .settings import NOT_IN_A_BACKTEST, BacktestSettings
from .verdict import verdicts


class BacktestResult:
    """`verdict` is a sentence, and `scores` has each model's, by its name. `predictions` are the learning model's for
    the rows after the warm-up, in time order. In a notebook it shows as the report."""

    def __init__(self, table: Any, result: run.Backtest, warnings: list[str]) -> None:
        replay, self._result, self._warnings = result.replay, result, warnings
        self.verdict = verdicts(result)[0]
        self._title = Path(table).name if isinstance(table, str | os.PathLike) else "a table"
        self.scores = {name: replay.score(predicted) for name, predicted in result.predictions.items()}
        self.scores[run.LEARNER] |= quantile_scores(result.quantiles, replay.stream.labels, replay.stream.weights)
        streamed = replay.table.take(slice(replay.warmup, None))
        frame = prediction_frame(replay.schema, streamed, result.predictions[run.LEARNER], result.quantiles)
        self.predictions = like(table, frame, streamed.places)

    def html(self) -> str:
        """The report, as one page."""
        from .report import html_report  # matplotlib is a slow import

        return html_report(self._result, self._title, self._warnings)

    def _repr_html_(self) -> str:
        return f'<iframe sandbox srcdoc="{escape(self.html())}" style="width: 100%; height: 40em; border: 0"></iframe>'


def backtest(table: Any, *, label: str, **settings: Any) -> BacktestResult:
    """Replay `table` through the learner, beside a frozen model and retrained LightGBM.

    `table` is as for `bootstrap`, and `settings` are the flags of `deepgbm backtest`, with underscores.

    >>> offers = [{"price": n % 50, "bought": n % 50 < (20 if n < 1500 else 40)} for n in range(3000)]
    >>> result = backtest(offers, label="bought", block=1, peers="none")
    >>> result.scores["learning model"]["log_loss"] < result.scores["frozen snapshot"]["log_loss"]
    True
    >>> len(result.predictions)
    2400
    """
    Settings.refuse_unknown(settings, *SETTINGS, BacktestSettings, JoinSettings)
    return backtest_observed(table, Given(settings | {"label": label}), Observer())


def backtest_observed(table: Any, values: Given, observer: Observer) -> BacktestResult:
    _refuse_unused(values, table)
    with _logged_warnings() as warnings:
        seed, replay = ModelSettings.among(values).seed, Replay.read(table, values, observer)
        result = run.backtest(replay, values, observer)
    if BacktestSettings.among(values).peers == "lightgbm":
        result.predictions[run.RETRAINED] = retrained_lightgbm(replay, observer, seed)
    return BacktestResult(table, result, list(dict.fromkeys(warnings)))


def _refuse_unused(given: Given, table: Any) -> None:
    refuse_unused_by_training(given, table)
    given.refuse_flags(NOT_IN_A_BACKTEST, "is for a topic of labels, and a table has the final ones; leave it out")
    captured = TableReader(table, TableSettings()).captured
    if not (given.get("label_time") or (captured and captured.late)):
        given.refuse_flags(["max_waiting"], "needs --label-time in a backtest")
        if not given.get("time"):
            given.refuse_flags(["lateness"], "needs --time or --label-time in a backtest")


@contextmanager
def _logged_warnings() -> Iterator[list[str]]:
    warnings, logger = [], logging.getLogger("deepgbm")

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())
            if not logging.getLogger().handlers and logging.lastResort:  # which this handler would else put out of work
                logging.lastResort.handle(record)

    logger.addHandler(listener := Listener(logging.WARNING))
    try:
        yield warnings
    finally:
        logger.removeHandler(listener)
