"""What one entity's features cost: CPU for each event, and room for a million values.

python -m benchmarks.keys
"""

import gc
import math
import multiprocessing
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from deepgbm.learner.sources import Sources
from deepgbm.model.changes import ChangedRows, collect_changes
from deepgbm.model.data.schema import Entity, Rows, Schema
from deepgbm.model.features.decoding import RowDecoder
from deepgbm.model.features.entities.entity_features import EntityFeatures
from deepgbm.online.follower import Follower
from deepgbm.online.learning_session import LearningSession
from deepgbm.store.directory import VersionStore
from deepgbm.store.writer import VersionWriter
from scripts.harness import DEEPGBM

from .tables import print_markdown

BATCH = 256
EVENTS = 2**19
CAP = 1_000_000
KEY = Entity(columns=("card",), half_lives=(86_400, 604_800, 2_592_000), cap=CAP, numbers={"amount": 1e6})
SCHEMA = Schema(task="binary", label="y", numeric=("amount",), categorical=("card",), time="at", keys=(KEY,))


def batches(cards: np.ndarray, first_time: int) -> list[Rows]:
    """An event a second."""
    rows = RowDecoder(SCHEMA).blank(1)[np.zeros(len(cards), int)]
    rows.categories[:, 0] = cards
    rows.times[:] = first_time + np.arange(len(cards))
    rows.numbers[:, 0] = cards % 100
    return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]


def measure(values: int) -> list[str]:
    random = np.random.default_rng(0)
    entities = EntityFeatures(SCHEMA)
    targets = np.zeros((BATCH, 1), np.float32)
    entities.warm_up()
    cards = random.integers(1, 2**63, values).astype(np.uint64)
    for rows in batches(cards, 0):
        entities.observe(rows)
    stream = batches(random.choice(cards, EVENTS), values)
    scorer_events = entities.new_local_events()
    started = time.process_time()
    for rows in stream:
        entities.observe_locally(rows, scorer_events)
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


def _resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def _follow(directory: str, results: "multiprocessing.Queue[float]", stop: Any) -> None:
    follower = Follower(VersionStore(directory))
    results.put(0.0)
    while not stop.wait(0.2):
        follower.refresh()
        follower.follow(time.monotonic())
    results.put(_resident_megabytes() if follower.live else math.nan)


def whole_processes(directory: str) -> list[str]:
    """A learner that writes versions and deltas, and a scorer that follows them, with a million cards."""
    store = VersionStore(directory)
    spawn = multiprocessing.get_context("spawn")
    session = LearningSession(store.latest())
    results = spawn.Queue()
    stop = spawn.Event()
    first = session.save_changes(store.header(1), 2, "start")
    writer = VersionWriter(store, first, 1.0)
    writer.write_first()
    spawn.Process(target=_follow, args=(directory, results, stop), daemon=True).start()
    results.get()
    header = first.header
    blank = RowDecoder(session.schema).blank(1)
    for step in range(CAP // 20_000 + 10):
        rows = blank[np.zeros(20_000 if step * 20_000 < CAP else 500, int)]
        rows.categories[:, 0] = 1 + (step * 20_000 + np.arange(len(rows))) % CAP
        rows.times[:] = 1_700_010_000 + step
        nowhere = np.full(len(rows), -1)
        session.take_block(rows, Sources(nowhere, nowhere))
        if step % 10:
            writer.note_model(session.model_changes())
        else:
            version = session.save_changes(header, header.version + 1, "time")
            writer.note_version(version)
            header = version.header
        writer.write_delta(*session.describe_model())
        if not step % 10:
            writer.write_manifest(header, writer.write_segments(header))
            writer.prune_deltas()
            store.prune(10, set())
        time.sleep(0.3)
    stop.set()
    disk = sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file()) / 1e6
    return [f"{megabytes:,.0f}" for megabytes in (_resident_megabytes(), results.get(), disk)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cards = [f"c{number % 50},{number % 7},{1_700_000_000 + number},{number % 3 // 2}" for number in range(2000)]
        table = Path(folder, "t.csv")
        table.write_text("\n".join(["card,amount,at,y", *cards]))
        model = f"{folder}/model"
        flags = "--label", "y", "--time", "at", "--entity", "card", "--out", model
        subprocess.run([*DEEPGBM, "bootstrap", table, *flags], check=True, capture_output=True)
        print_markdown(["MB: the learner's process", "a scorer's", "the directory"], [whole_processes(model)])
    header = ["values", "µs an event, scorer", "µs an event and label, learner", "MB", "MB changed by 5,120 events"]
    print_markdown(header, [measure(values) for values in (10_000, CAP, 2 * CAP)])


if __name__ == "__main__":
    main()
