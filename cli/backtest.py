"""`deepgbm backtest`: replay a table through the learner, and say how it would have done."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from ..model.errors import DeepGBMError
from ..model.given import Given
from ..online.evaluation.api import backtest_observed
from .display import Display, print_scores
from .offline import write_csv
from .settings import BacktestOutputSettings
from .unused import refuse_shaping


def run_backtest(table: str, settings: Given) -> None:
    """Print a backtest's scores and verdict, and write the files that are asked for. Their paths are checked first."""
    outputs = BacktestOutputSettings.among(settings)
    for path in filter(None, (outputs.predictions, outputs.report)):
        if path.resolve() == Path(table).resolve():
            raise DeepGBMError(f"writing {path} would overwrite the table")
        if not path.parent.is_dir() or path.is_dir():
            raise DeepGBMError(f"cannot write {path}: give a file in a folder that exists")
    refuse_shaping(settings, table)
    with Display() as display:
        result = backtest_observed(table, settings, display)
    print_scores(f"on {len(result.predictions):,} rows", result.scores)
    click.echo(result.verdict)
    click.echo()
    for sentence in result.details:
        click.echo(sentence)
    if outputs.predictions:
        with _writing(outputs.predictions) as file:
            write_csv(result.predictions, file)
    if outputs.report:
        with _writing(outputs.report) as file:
            file.write(result.html().encode(errors="xmlcharrefreplace"))


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file to write, and say afterwards that it was written, or why it could not be."""
    try:
        with path.open("wb") as file:
            yield file
    except OSError as error:
        raise DeepGBMError(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"Wrote {path}", err=True)
