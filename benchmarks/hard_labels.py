"""Flights with labels that come late, and with a flood of wrong ones.

python -m benchmarks.hard_labels flights.parquet
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from deepgbm.bootstrap.report import Observer
from deepgbm.model.scores import loss
from deepgbm.online.backtest.replay import Replay
from deepgbm.online.backtest.run import LEARNER, backtest

from .peers import lightgbm_retrained, replay_loss, vowpal_wabbit
from .tables import print_markdown

FLOOD, AFTERMATH = 5000, 20_000


def late_labels(table: Path) -> None:
    settings = {"label": "label", "event_time": "event_time", "label_time": "label_time"}
    replay = Replay.read(table, settings, Observer())
    ours = replay_loss(replay, backtest(replay, settings, Observer()).predictions[LEARNER])
    losses = [f"{value:.4f}" for value in (ours, lightgbm_retrained(replay), vowpal_wabbit(replay))]
    print_markdown(["", "deepgbm-stream", "LightGBM retrained", "Vowpal Wabbit"], [["log loss, late labels", *losses]])


def floods(table: Path) -> None:
    """Floods at 20 even places, five to a run, so that one's aftermath is over before the next begins."""
    clean = Replay.read(table, {"label": "label"}, Observer())
    starts = np.linspace(FLOOD, len(clean.stream) - FLOOD - AFTERMATH, 20).astype(int).tolist()

    def aftermaths(flooded: list[int], measured: list[int], guard: bool) -> list[float]:
        labels = clean.rows.labels.copy()
        for start in flooded:
            flood = slice(clean.warmup + start, clean.warmup + start + FLOOD)
            labels[flood] = 1 - labels[flood]
        replay = replace(clean, rows=clean.rows.replace(labels=labels))
        predicted = backtest(replay, {"guard": guard}, Observer()).predictions[LEARNER]
        spans = [slice(start + FLOOD, start + FLOOD + AFTERMATH) for start in measured]
        return [loss("binary", predicted[span], clean.stream.labels[span]) for span in spans]

    usual, rows = np.array(aftermaths([], starts, True)), []
    for name, guard in (("default", True), ("`--no-guard`", False)):
        excess = np.concatenate([aftermaths(starts[i::4], starts[i::4], guard) / usual[i::4] - 1 for i in range(4)])
        rows.append([name, f"{np.median(excess):.1%}", f"{excess.max():.1%}", f"{(excess <= 0.02).sum()} of 20"])
    print_markdown(["loss above a clean run's", "median", "worst", "within 2%"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    table = parser.parse_args().table
    floods(table)
    print()
    late_labels(table)


if __name__ == "__main__":
    main()
