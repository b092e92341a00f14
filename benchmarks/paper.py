"""The two experiments of the DeepGBM paper (Ke et al., KDD 2019), on Parquet tables that have a column `label`.

python -m benchmarks.paper TABLE...

Offline, a model is trained on a random 80% of the rows, and predicts the others without learning. Online, it is trained
on the first half, and the rest comes in five batches: each is predicted whole, and then learned.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.retrained import retrained_lightgbm
from deepgbm.online.evaluation.run import FROZEN, LEARNER, backtest

from .peers import replay_loss, with_loss
from .tables import print_markdown

BATCHES = 5
_NOT_IN_THE_PAPER = ["teacher", "linear"]
MODELS: dict[str, dict[str, Any]] = {
    "default": {},
    "its network alone": {"without": [*_NOT_IN_THE_PAPER, "factors"]},
    "paper": {"preset": "paper"},
    "its GBDT2NN alone": {"preset": "paper", "without": [*_NOT_IN_THE_PAPER, "catnn"]},
    "its CatNN alone": {"preset": "paper", "without": [*_NOT_IN_THE_PAPER, "gbdt2nn"]},
}
# The peer has the best of these in hindsight. The second suits columns with many rare categories.
LIGHTGBM_SETTINGS: list[dict[str, Any]] = [
    {},
    {"num_leaves": 31, "learning_rate": 0.05, "cat_smooth": 50, "cat_l2": 50, "feature_fraction": 0.7},
]


def lightgbm(replay: Replay, fits: int) -> float:
    """The loss of LightGBM with native categories, which is trained on all earlier rows so many times."""
    peer = with_loss(replay, "")
    runs = (retrained_lightgbm(peer, Observer(), times=fits, **settings) for settings in LIGHTGBM_SETTINGS)
    return min(replay_loss(replay, predictions) for predictions in runs)


def our_losses(replay: Replay, settings: dict[str, Any], models: list[str], which: str) -> dict[str, float]:
    """Each model's loss, as the learning model or as the frozen snapshot."""
    losses = {}
    for name in models:
        predictions = backtest(replay, settings | MODELS[name], Observer()).predictions[which]
        losses[name] = replay_loss(replay, predictions)
    return losses


def offline(table: pl.DataFrame, rows: int, models: list[str]) -> dict[str, float]:
    shuffled = table.sample(min(rows, len(table)), shuffle=True, seed=0)
    settings = {"label": "label", "warmup": 0.8, "block": len(shuffled)}
    replay = Replay.read(shuffled, settings, Observer())
    return {"LightGBM": lightgbm(replay, fits=1)} | our_losses(replay, settings, models, FROZEN)


def online(table: pl.DataFrame, rows: int, models: list[str]) -> dict[str, float]:
    batch = min(rows, len(table)) // (2 * BATCHES)
    settings = {"label": "label", "warmup": 0.5, "block": batch}
    replay = Replay.read(table.head(2 * BATCHES * batch), settings, Observer())
    peers = {"LightGBM": lightgbm(replay, fits=1), "retrained": lightgbm(replay, fits=BATCHES)}
    return peers | our_losses(replay, settings, models, LEARNER)


EXPERIMENTS = {"offline": offline, "online": online}


def report(title: str, losses: dict[str, dict[str, float]]) -> None:
    """Print LightGBM's loss on each table, and each other model's over that."""
    _, *others = next(iter(losses.values()))
    ratios = {table: [loss[name] / loss["LightGBM"] for name in others] for table, loss in losses.items()}
    rows = []
    for table, loss in losses.items():
        rows.append([table, f"{loss['LightGBM']:#.4g}", *(f"{ratio:.3f}" for ratio in ratios[table])])
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    rows.append(["geometric mean", "", *(f"{mean:.3f}" for mean in means)])
    print_markdown([title, "LightGBM", *others], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--rows", type=int, default=100_000, help="the most that are used of a table")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    options = parser.parse_args()
    for title in options.experiments:
        losses = {}
        for path in options.paths:
            table = pl.read_parquet(path).select(pl.exclude(pl.Datetime)).drop_nulls("label")
            losses[path.stem] = EXPERIMENTS[title](table, options.rows, options.models)
            print(title, path.stem, losses[path.stem], file=sys.stderr)
        report(title, losses)


if __name__ == "__main__":
    main()
