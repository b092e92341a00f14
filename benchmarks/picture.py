"""Draws the README's picture: the loss along a table, event by event, beside retrained LightGBM and the frozen model.

python -m benchmarks.picture flights.parquet docs/loss.svg
"""

import argparse
from pathlib import Path

from deepgbm.bootstrap.report import Observer
from deepgbm.online.evaluation.charts import drawing
from deepgbm.online.evaluation.curves import loss_line
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.retrained import retrained_lightgbm
from deepgbm.online.evaluation.run import FROZEN, LEARNER, backtest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a 0/1 column `label`")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    settings = {"label": "label", "block": 1}
    result = backtest(Replay.read(options.table, settings, Observer()), settings, Observer())
    models = {
        "deepgbm-stream": result.predictions[LEARNER],
        "LightGBM, retrained 20 times": retrained_lightgbm(result.replay, Observer()),
        "no learning": result.predictions[FROZEN],
    }
    lines = {name: loss_line(result, predicted) for name, predicted in models.items()}
    options.out.write_text(drawing(lines, "event", "log loss", (9, 2.8), legend=True))


if __name__ == "__main__":
    main()
