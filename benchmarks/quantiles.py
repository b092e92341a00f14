"""The quantiles 0.1 and 0.9, beside LightGBM's quantile objective, retrained 20 times.

python -m benchmarks.quantiles taxi.parquet bike_hourly.parquet    # labels are late if a table has `label_time`

The last two columns give the coverage that is furthest from its level: in the thirds of the predictions, and in every
value with at least 4% of the rows, in the columns of categories or whole numbers.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.model.arrays import Array
from deepgbm.model.data.schema import Rows
from deepgbm.model.scores import quantile_scores
from deepgbm.online.evaluation.retrained import retrained_lightgbm
from deepgbm.online.evaluation.run import LEARNER, backtest

from .peers import with_loss
from .quality import read
from .tables import print_markdown

LEVELS = 0.1, 0.9
_LARGE = 0.04


def large_categories(rows: Rows) -> Iterator[Array]:
    for column in (*rows.categories.T, *(numeric for numeric in rows.numbers.T if not (numeric % 1 > 0).any())):
        values, counts = np.unique(column, return_counts=True, equal_nan=False)
        yield from (column == value for value in values[counts >= _LARGE * len(rows)])


def figures(level: float, bounds: Array, predictions: Array, rows: Rows) -> list[str]:
    pinball, coverage = quantile_scores({str(level): bounds}, rows.labels, rows.weights).values()
    covered = rows.labels <= bounds
    groupings = (np.array_split(predictions.argsort(), 3), large_categories(rows))
    worst = (
        max((covered[group].mean() for group in groups), key=lambda share: abs(share - level)) for groups in groupings
    )
    return [f"{pinball:#.4g}", *(f"{share:.1%}" for share in (coverage, *worst))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--block", type=int, default=1)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    rows = []
    for path in options.tables:
        replay, settings = read(path, options.block, "label_time" in pl.read_parquet_schema(path))
        result = backtest(replay, settings | {"quantiles": LEVELS}, Observer())
        for level in LEVELS:
            by_model = {"deepgbm-stream": result.quantiles[str(level)]}
            if options.peer:
                peer = retrained_lightgbm(with_loss(replay, "squared"), Observer(), objective="quantile", alpha=level)
                by_model["LightGBM"] = peer[:, 0]
            for name, bounds in by_model.items():
                rows.append(
                    [
                        path.stem,
                        str(level),
                        name,
                        *figures(level, bounds, result.predictions[LEARNER][:, 0], replay.stream),
                    ]
                )
                print(*rows[-1], sep="  ", file=sys.stderr)
    print_markdown(["Stream", "Level", "By", "Pinball loss", "Coverage", "Worst third", "Worst category"], rows)


if __name__ == "__main__":
    main()
