"""What the memory of one key costs: CPU for each event, and room for a million values.

python -m benchmarks.keys
"""

import time

import numpy as np

from deepgbm.model.changes import ChangedRows, collect_changes
from deepgbm.model.data.schema import Entity, Rows, Schema
from deepgbm.model.features.decoding import RowDecoder
from deepgbm.model.features.entities.entity_features import EntityFeatures

from .tables import print_markdown

BATCH, EVENTS, CAP = 256, 2**19, 1_000_000
KEY = Entity(columns=("card",), half_lives=(86_400, 604_800, 2_592_000), cap=CAP, numbers={"amount": 1e6})
SCHEMA = Schema(task="binary", label="y", numeric=("amount",), categorical=("card",), time="at", keys=(KEY,))


def batches(cards: np.ndarray, first_time: int) -> list[Rows]:
    """An event a second."""
    rows = RowDecoder(SCHEMA).blank(1)[np.zeros(len(cards), int)]
    rows.categories[:, 0], rows.times[:] = cards, first_time + np.arange(len(cards))
    rows.numbers[:, 0] = cards % 100
    return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]


def measure(values: int) -> list[str]:
    random, entities, targets = np.random.default_rng(0), EntityFeatures(SCHEMA), np.zeros((BATCH, 1), np.float32)
    entities.warm_up()
    cards = random.integers(1, 2**63, values).astype(np.uint64)
    for rows in batches(cards, 0):
        entities.observe(rows)
    stream, own = batches(random.choice(cards, EVENTS), values), entities.no_own_events()
    started = time.process_time()
    for rows in stream:
        entities.recall(rows, own)
    recalled = time.process_time()
    for rows in stream:
        entities.learn(entities.observe(rows), targets)
    micros = [(recalled - started) / EVENTS * 1e6, (time.process_time() - recalled) / EVENTS * 1e6]
    collect_changes(entities.state(), entities.touched())
    for rows in batches(random.choice(cards, 20 * BATCH), values + EVENTS):
        entities.learn(entities.observe(rows), targets)
    changes = collect_changes(entities.state(), entities.touched()).values()
    changed = sum(change.values.nbytes + change.rows.nbytes for change in changes if isinstance(change, ChangedRows))
    megabytes = sum(array.nbytes for array in entities.state().values()) / 1e6, changed / 1e6
    return [f"{values:,}", *(f"{micro:.2f}" for micro in micros), *(f"{size:.1f}" for size in megabytes)]


def main() -> None:
    header = ["values", "µs an event, scorer", "µs an event and label, learner", "MB", "MB changed by 5,120 events"]
    print_markdown(header, [measure(values) for values in (10_000, CAP, 2 * CAP)])


if __name__ == "__main__":
    main()
