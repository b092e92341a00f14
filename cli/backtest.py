"""`deepgbm backtest`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import click

from ..model.errors import DeepGBMError
from ..model.settings import ModelSettings
from ..online.backtest.replay import Replay
from ..online.backtest.retrained import retrained_lightgbm
from ..online.backtest.run import LEARNER, RETRAINED, backtest
from ..online.predictor import prediction_frame
from ..online.settings import BacktestSettings
from .display import Display, print_scores
from .offline import write_csv
from .settings import BacktestOutputSettings


def run_backtest(table: str, settings: dict[str, Any]) -> None:
    outputs, model = BacktestOutputSettings.among(settings), ModelSettings.among(settings)
    for path in filter(None, (outputs.predictions, outputs.report)):
        if path.resolve() == Path(table).resolve():
            raise DeepGBMError(f"writing {path} would overwrite the table")
        if not path.parent.is_dir() or path.is_dir():
            raise DeepGBMError(f"cannot write {path}: give a file in a folder that exists")
    with Display() as display:
        replay = Replay.read(table, settings, display)
        result = backtest(replay, settings, display)
        if BacktestSettings.among(settings).peers == "lightgbm":
            result.predictions[RETRAINED] = retrained_lightgbm(replay, display, model.seed)
    by_model = {name: replay.score(predicted) for name, predicted in result.predictions.items()}
    print_scores(f"on {len(replay.stream):,} rows", by_model)
    if outputs.predictions:
        streamed = replay.table.take(slice(replay.warmup, None))
        with _writing(outputs.predictions) as file:
            write_csv(prediction_frame(replay.schema, streamed, result.predictions[LEARNER]), file)
    if outputs.report:
        from ..online.backtest.report import html_report  # matplotlib is a slow import

        with _writing(outputs.report) as file:
            file.write(html_report(result, Path(table).name).encode(errors="xmlcharrefreplace"))


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("wb") as file:
            yield file
    except OSError as error:
        raise DeepGBMError(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"Wrote {path}", err=True)
