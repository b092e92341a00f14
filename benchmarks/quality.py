"""Prediction quality on every Parquet table of a folder, beside the peers. Each has a column `label`.

python -m benchmarks.quality FOLDER              the product and its peers
python -m benchmarks.quality FOLDER --ablation   the product without each of its parts
"""

import argparse
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from deepgbm.bootstrap.report import Observer
from deepgbm.online.backtesting.replay import Replay
from deepgbm.online.backtesting.run import LEARNER, backtest

from .peers import PEERS, replay_loss
from .tables import print_markdown

ABLATIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "without the correction": {"correction": False},
    "without the network": {"without": ["gbdt2nn", "catnn"]},
    "without GBDT2NN": {"without": ["gbdt2nn"]},
    "without CatNN": {"without": ["catnn"]},
    "without the live teacher": {"without": ["teacher"]},
    "without teacher refresh": {"refit_every": 0},
    "without the linear part": {"without": ["linear"]},
    "without decaying statistics": {"half_lives": []},
    "without the guard": {"guard": False},
    "the default's network alone": {"without": ["teacher", "linear"], "correction": False},
    "`--preset paper`": {"preset": "paper"},
}


def product(replay: Replay, settings: dict[str, Any], seeds: int) -> tuple[float, float]:
    """The mean loss, and the mean CPU µs for each streamed event."""
    runs = (backtest(replay, settings | {"seed": seed}, Observer()) for seed in range(seeds))
    figures = [(replay_loss(replay, run.predictions[LEARNER]), run.seconds / len(replay.stream) * 1e6) for run in runs]
    loss, cost = np.mean(figures, axis=0).tolist()
    return loss, cost


def compare(replays: dict[str, Replay], seeds: int, peers: list[str]) -> None:
    rows, ratios = [], []
    for name, replay in replays.items():
        ours, theirs = product(replay, {}, seeds)[0], [PEERS[peer](replay) for peer in peers]
        ratios.append(ours / float(np.nanmin(theirs)) if peers else 1.0)
        losses = ["" if math.isnan(loss) else f"{loss:#.4g}" for loss in (ours, *theirs)]
        rows.append([f"{name}, {'log loss' if replay.schema.classes else 'RMSE'}", *losses, f"{ratios[-1]:.3f}"])
        print(*rows[-1], sep="  ", file=sys.stderr)
    rows.append(["geometric mean", *[""] * (1 + len(peers)), f"{statistics.geometric_mean(ratios):.3f}"])
    print_markdown(["stream", "deepgbm-stream", *peers, "ours / best peer"], rows)


def ablate(replays: dict[str, Replay], seeds: int, variants: list[str]) -> None:
    """Losses are ratios to the default's. Time is on the longest stream."""
    longest = max(replays, key=lambda name: len(replays[name].rows))
    rows, default = [], {}
    for variant in dict.fromkeys(["default", *variants]):
        figures = {name: product(replay, ABLATIONS[variant], seeds) for name, replay in replays.items()}
        default = default or figures
        ratios = [figures[name][0] / default[name][0] for name in replays]
        rows.append([variant, *(f"{ratio:.3f}" for ratio in ratios), f"{figures[longest][1]:.1f}"])
        print(*rows[-1], sep="  ", file=sys.stderr)
    print_markdown(["loss over the default's", *replays, f"µs/event, {longest}"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="River takes 2 ms an event")
    parser.add_argument("--block", type=int, default=1, help="rows that are predicted before any of them is learned")
    parser.add_argument("--ablation", nargs="*", choices=ABLATIONS, metavar="VARIANT", help="by default all")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.parquet"))):
        parser.error(f"{options.folder} has no Parquet table")
    replays = {path.stem: Replay.read(path, {"label": "label", "block": options.block}, Observer()) for path in paths}
    if options.ablation is not None:
        ablate(replays, options.seeds, options.ablation or list(ABLATIONS))
    else:
        compare(replays, options.seeds, options.peers)


if __name__ == "__main__":
    main()
