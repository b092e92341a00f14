"""What --init-score does on Parquet tables with late labels: with a nightly LightGBM's score, and with noise.

python -m benchmarks.init_score TABLE...
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.model.arrays import Array
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.retrained import best_lightgbm
from deepgbm.online.evaluation.run import LEARNER, backtest

from .peers import replay_loss
from .quality import read
from .tables import print_markdown

_NIGHTLY_FITS = 24


def nightly_scores(replay: Replay) -> Array:
    """For every row, what LightGBM made of it before its label was known. NaN in the first half of the warm-up."""
    first = replay.warmup // 2
    scores = best_lightgbm(replace(replay, warmup=first), Observer(), times=_NIGHTLY_FITS).predictions[:, 0]
    return np.append(np.full(first, np.nan), scores)


def loss_with(path: Path, settings: dict[str, Any], scores: Array) -> float:
    table = pl.read_parquet(path).with_columns(score=pl.Series(scores, nan_to_null=True))
    settings = settings | {"init_score": "score"}
    replay = Replay.read(table, settings, Observer())
    return replay_loss(replay, backtest(replay, settings, Observer()).predictions[LEARNER])


def measure(path: Path) -> list[str]:
    replay, settings = read(path, block=64, late_labels=True)
    scores = nightly_scores(replay)
    noise = np.random.default_rng(0).permutation(scores)
    of_the_score = replay_loss(replay, scores[replay.warmup :, None])
    without = replay_loss(replay, backtest(replay, settings, Observer()).predictions[LEARNER])
    ratios = loss_with(path, settings, scores) / of_the_score, loss_with(path, settings, noise) / without
    return [path.stem, *(f"{ratio:.3f}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", type=Path, nargs="+")
    header = ["Stream", "With the score, over the score's own", "With noise, over ours without"]
    print_markdown(header, map(measure, parser.parse_args().paths))


if __name__ == "__main__":
    main()
