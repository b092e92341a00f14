"""Prediction quality on texts and lists, beside tuned Vowpal Wabbit.

python -m benchmarks.text            the simulated streams
python -m benchmarks.text FOLDER     every Parquet table of a folder; each has a column `label`
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import LEARNER, backtest

from .peers import replay_loss
from .quality import product
from .tables import print_markdown
from .text_streams import STREAMS
from .vowpal_text import tuned_losses


def figures(name: str, frame: pl.DataFrame, options: argparse.Namespace) -> list[str]:
    replay = Replay.read(frame, {"label": "label"}, Observer())
    run = backtest(replay, {}, Observer())
    loss = replay_loss(replay, run.predictions[LEARNER])
    cost = run.seconds / len(replay.stream) * 1e6
    theirs = (np.nan, np.nan) if options.no_peer else tuned_losses(replay)
    singly = product(replace(replay, block=1), {}, 1) if options.event_by_event else np.nan
    losses = ["" if np.isnan(figure) else f"{figure:#.4g}" for figure in (loss, theirs[0], singly, theirs[1])]
    return [f"{name}, {'log loss' if replay.schema.classes else 'RMSE'}", *losses, f"{cost:.0f}"]


def streams(options: argparse.Namespace) -> Iterator[tuple[str, pl.DataFrame]]:
    paths = {path.stem: path for path in sorted(options.folder.glob("*.parquet"))} if options.folder else STREAMS
    for name, source in paths.items():
        if name in (options.only or paths):
            random = np.random.default_rng(options.seed)
            yield name, pl.read_parquet(source) if isinstance(source, Path) else source(random, options.rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", metavar="STREAM")
    parser.add_argument("--rows", type=int, default=30_000, help="of a simulated stream")
    parser.add_argument("--seed", type=int, default=0, help="of the simulation")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--event-by-event", action="store_true", help="also run the product with --block 1")
    options = parser.parse_args()
    if options.folder and not any(options.folder.glob("*.parquet")):
        parser.error(f"{options.folder} has no Parquet table")
    header = "stream", "ours, blocks", "VW, blocks", "ours, event by event", "VW, event by event", "our µs/event"
    print_markdown(header, (figures(name, frame, options) for name, frame in streams(options)))


if __name__ == "__main__":
    main()
