"""Prediction quality on Parquet tables, beside the peers. Each has a column `label`.

python -m benchmarks.quality FOLDER                 the product and its peers
python -m benchmarks.quality FOLDER --ablation      the product without each of its mechanisms
python -m benchmarks.quality TABLE --late-labels    each label comes at its `label_time`, after its `event_time`
"""

import argparse
import itertools
import math
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import numpy as np
import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.model.arrays import Array
from deepgbm.model.model import Model
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import LEARNER, backtest

from .peers import PEERS, replay_loss
from .tables import print_markdown

ABLATIONS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "the trees": {"without": ["teacher"]},
    "the linear part": {"without": ["linear"]},
    "refits": {"refit_every": 0},
    "recent statistics": {"half_lives": []},
    "the floor": {},  # it has no flag, so `predicted` takes it out
    "entity features": {"memory": False},
    "the correction": {"correction": False},
    "replay": {"replay": 0},
    "GBDT2NN": {"without": ["gbdt2nn"]},
    "CatNN": {"without": ["catnn"]},
    "the Kalman factors": {"without": ["factors"]},
    "DeepGBM": {"without": ["gbdt2nn", "catnn"]},
    "all but DeepGBM": {"preset": "paper"},
}
Table = tuple[Replay, dict[str, Any]]


def read(path: Path, block: int, late_labels: bool) -> Table:
    settings: dict[str, Any] = {"label": "label", "block": block}
    if late_labels:
        delays = pl.read_parquet(path).select(pl.col("label_time") - pl.col("event_time")).to_series()
        settings |= {"time": "event_time", "label_time": "label_time"}
        settings["label_wait"] = f"{math.ceil(np.nanmax(delays.dt.total_seconds().to_numpy()) / 86_400)}d"
        if delays.null_count():  # only positives are reported
            settings["default_label"] = "0"
    return Replay.read(path, settings, Observer()), settings


def product(replay: Replay, settings: dict[str, Any], seeds: int) -> float:
    runs = (backtest(replay, settings | {"seed": seed}, Observer()) for seed in range(seeds))
    return statistics.mean(replay_loss(replay, run.predictions[LEARNER]) for run in runs)


def compare(tables: dict[str, Table], seeds: int, peers: list[str]) -> None:
    rows = []
    ratios = []
    for name, (replay, settings) in tables.items():
        ours = product(replay, settings, seeds)
        theirs = [PEERS[peer](replay) for peer in peers]
        ratios.append(ours / float(np.nanmin(theirs)) if peers else 1.0)
        losses = ["" if math.isnan(loss) else f"{loss:#.4g}" for loss in (ours, *theirs)]
        rows.append([f"{name}, {'log loss' if replay.schema.classes else 'RMSE'}", *losses, f"{ratios[-1]:.3f}"])
        print(*rows[-1], sep="  ", file=sys.stderr)
    rows.append(["geometric mean", *[""] * (1 + len(peers)), f"{statistics.geometric_mean(ratios):.3f}"])
    print_markdown(["stream", "deepgbm-stream", *peers, "ours / best peer"], rows)


def predicted(replay: Replay, settings: dict[str, Any], variant: str) -> Array:
    """The learning model's predictions without the mechanism `variant`."""
    settings = settings | ABLATIONS[variant]
    if variant == "entity features":
        replay = replace(
            replay, schema=msgspec.structs.replace(replay.schema, keys=()), rows=replay.rows.replace(times=None)
        )
    with ExitStack() as stack:
        if variant == "the floor":
            stack.enter_context(mock.patch.object(Model, "weigh_predictors"))
            stack.enter_context(mock.patch.object(Model, "uses_fallback", False))
        return backtest(replay, settings, Observer()).predictions[LEARNER]


def ablate(tables: dict[str, Table], seeds: int, variants: list[str]) -> None:
    """Each figure is the mean loss without a mechanism, over the mean loss with it."""
    losses: dict[tuple[str, str], list[float]] = defaultdict(list)
    variants = list(dict.fromkeys(["nothing", *variants]))
    for seed, variant, name in itertools.product(range(seeds), variants, tables):
        replay, settings = tables[name]
        loss = replay_loss(replay, predicted(replay, settings | {"seed": seed}, variant))
        losses[variant, name].append(loss)
        print(seed, variant, name, f"{loss:.5g}", sep="\t", file=sys.stderr)
    rows = [
        [variant, *(f"{np.mean(losses[variant, name]) / np.mean(losses['nothing', name]):.3f}" for name in tables)]
        for variant in variants[1:]
    ]
    print_markdown(["Without", *tables], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", type=Path, nargs="+", help="tables, or folders of them")
    parser.add_argument("--late-labels", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="River takes 2 ms an event")
    parser.add_argument("--block", type=int, default=1, help="rows that are predicted before any of them is learned")
    parser.add_argument("--ablation", nargs="*", choices=ABLATIONS, metavar="VARIANT", help="by default all")
    options = parser.parse_args()
    paths = [file for path in options.paths for file in (sorted(path.glob("*.parquet")) if path.is_dir() else [path])]
    if not paths:
        parser.error("there is no Parquet table")
    tables = {path.stem: read(path, options.block, options.late_labels) for path in paths}
    if options.ablation is not None:
        ablate(tables, options.seeds, options.ablation or list(ABLATIONS))
    else:
        compare(tables, options.seeds, options.peers)


if __name__ == "__main__":
    main()
