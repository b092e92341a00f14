"""Flights with labels that come late, and with a flood of wrong ones.

python -m benchmarks.hard_labels flights.parquet
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from deepgbm.bootstrap.report import Observer
from deepgbm.model.scores import loss
from deepgbm.online.backtest import LEARNER, Replay, backtest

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
    clean = Replay.read(table, {"label": "label"}, Observer())
    starts = (len(clean.stream) * np.array([0.2, 0.5, 0.8])).astype(int).tolist()
    labels = clean.rows.labels.copy()
    for start in starts:
        flood = slice(clean.warmup + start, clean.warmup + start + FLOOD)
        labels[flood] = 1 - labels[flood]
    flooded = replace(clean, rows=replace(clean.rows, labels=labels))
    rows = []
    for name, replay, guard in (
        ("clean", clean, True),
        ("flooded", flooded, True),
        ("flooded, `--no-guard`", flooded, False),
    ):
        predicted = backtest(replay, {"guard": guard}, Observer()).predictions[LEARNER]
        spans = [slice(start + FLOOD, start + FLOOD + AFTERMATH) for start in starts]
        rows.append([name, *(f"{loss('binary', predicted[span], clean.stream.labels[span]):.4f}" for span in spans)])
    print_markdown([f"log loss of the next {AFTERMATH:,}", *(f"flood at event {start:,}" for start in starts)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    table = parser.parse_args().table
    floods(table)
    print()
    late_labels(table)


if __name__ == "__main__":
    main()
