"""Labels that come late, are wrong for a while, or change for good.

python -m benchmarks.hard_labels flights.parquet
python -m benchmarks.hard_labels TABLE --only changes heavy    # any table with a column `label`; a regression too
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.bootstrap.training import train
from deepgbm.bootstrap.workers import join_workers
from deepgbm.model.arrays import Array
from deepgbm.model.losses import loss_of
from deepgbm.model.scores import mean_loss
from deepgbm.model.settings import ModelSettings, OnlineSettings
from deepgbm.model.threads import one_blas_thread
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import LEARNER, backtest, stream
from deepgbm.online.learning_session import LearningOptions, LearningSession

from .peers import lightgbm_retrained, replay_loss, vowpal_wabbit
from .tables import print_markdown

FLOOD = 5000
AFTERMATH = 20_000
PROTOCOLS = {"event by event": 1, "blocks of 256": 256}


class Stream:
    """One bootstrap, from which the stream is run again with other labels or weights."""

    def __init__(self, table: Path | pl.DataFrame, **settings: Any) -> None:
        self._replay = replay = Replay.read(table, {"label": "label"} | settings, Observer())
        self.labels = replay.stream.labels
        self.weights = replay.stream.weights
        with join_workers("cpu") as workers:
            trained = train(replay.offline()[0], replay.schema, ModelSettings(), Observer(), workers)
        self._snapshot = trained.first_version()

    def losses(self, spans: list[slice], block: int, guard: bool = True, **arrays: Array) -> Array:
        """`arrays` replace the streamed rows' own."""
        replay = self._replay
        whole = {
            name: np.append(getattr(replay.rows, name)[: replay.warmup], streamed) for name, streamed in arrays.items()
        }
        replay = replace(replay, block=block, rows=replay.rows.replace(**whole))
        with one_blas_thread():
            session = LearningSession(self._snapshot, LearningOptions(changes=OnlineSettings(guard=guard)))
            predicted = stream(replay, session, Observer())[0]
        return np.array(
            [mean_loss(loss_of(replay.schema), predicted[span], replay.stream.labels[span]) for span in spans]
        )


def floods(table: Path) -> None:
    """Floods at 20 even places, five to a run, so that one's aftermath is over before the next begins."""
    clean = Stream(table)
    rows = []
    starts = np.linspace(FLOOD, len(clean.labels) - FLOOD - AFTERMATH, 20).astype(int).tolist()
    spans = [slice(start + FLOOD, start + FLOOD + AFTERMATH) for start in starts]

    def flooded(run: int) -> Array:
        labels = clean.labels.copy()
        for start in starts[run::4]:
            labels[start : start + FLOOD] = 1 - labels[start : start + FLOOD]
        return labels

    for protocol, block in PROTOCOLS.items():
        usual = clean.losses(spans, block)
        for name, guard in (("default", True), ("`--no-guard`", False)):
            runs = [clean.losses(spans[i::4], block, guard, labels=flooded(i)) / usual[i::4] for i in range(4)]
            excess = np.concatenate(runs) - 1
            figures = f"{np.median(excess):.1%}", f"{excess.max():.1%}", f"{(excess <= 0.02).sum()} of 20"
            rows.append([f"{name}, {protocol}", *figures])
    print_markdown(["loss above a clean run's", "median", "worst", "within 2%"], rows)


def changes(table: Path) -> None:
    """Each begins in the middle of the stream, and lasts."""
    clean = Stream(table)
    random = np.random.default_rng(0)
    rows = []
    start = len(clean.labels) // 2
    binary = set(clean.labels.tolist()) == {0, 1}
    mean = clean.labels.mean()
    spread = clean.labels.std()
    kinds: dict[str, Callable[[Array], Array]] = (
        {
            "reversed": lambda labels: 1 - labels,
            "a third more turn positive": lambda labels: np.maximum(labels, random.random(len(labels)) < 1 / 3),
            "shuffled": random.permutation,
        }
        if binary
        else {
            "unchanged": lambda labels: labels,
            "reversed": lambda labels: 2 * mean - labels,
            "moved by 5 deviations": lambda labels: labels + 5 * spread,
            "times 2": lambda labels: labels * 2,
            "times 100": lambda labels: labels * 100,
            "over 100": lambda labels: labels / 100,
        }
    )
    spans = [slice(start, start + AFTERMATH), slice(start + 1000, start + AFTERMATH)]
    for name, change in kinds.items():
        labels = np.append(clean.labels[:start], change(clean.labels[start:]))
        for protocol, block in PROTOCOLS.items():
            guarded, free = (clean.losses(spans, block, guard, labels=labels) for guard in (True, False))
            figures = (f"{figure:#.4g}" for figure in (guarded[0], free[0], guarded[0] / free[0], guarded[1]))
            rows.append([f"{name}, {protocol}", *figures])
    print_markdown([f"labels of {table.stem}", "guarded", "`--no-guard`", "ratio", "guarded, after 1,000"], rows)


def heavy(table: Path) -> None:
    """Twenty events in a row weigh 10,000 times as much as the others."""
    clean = Stream(pl.read_parquet(table).with_columns(weight=1.0), weight="weight")
    rows = []
    start = len(clean.labels) // 2
    weights = clean.weights.copy()
    weights[start : start + 20] = 10_000
    spans = [slice(start + 20, start + AFTERMATH)]
    for protocol, block in PROTOCOLS.items():
        rows.append([protocol, f"{(clean.losses(spans, block, weights=weights) / clean.losses(spans, block))[0]:.4f}"])
    print_markdown(["after heavy events", "loss over a clean run's"], rows)


def late(table: Path) -> None:
    rows = []
    for protocol, block in PROTOCOLS.items():
        settings = {"label": "label", "event_time": "event_time", "label_time": "label_time", "block": block}
        replay = Replay.read(table, settings, Observer())
        ours = replay_loss(replay, backtest(replay, settings, Observer()).predictions[LEARNER])
        theirs = f"{lightgbm_retrained(replay):.4f}" if not rows else rows[0][2]  # blocks mean nothing to it
        rows.append([protocol, f"{ours:.4f}", theirs, f"{vowpal_wabbit(replay):.4f}"])
    print_markdown(["log loss, late labels", "deepgbm-stream", "LightGBM retrained", "Vowpal Wabbit"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (floods, changes, heavy, late)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.only:
        parts[name](options.table)
        print(flush=True)


if __name__ == "__main__":
    main()
