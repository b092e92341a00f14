"""What `deepgbm forget` takes for one value and for thousands, beside `deepgbm status` on the same directory.

python -m benchmarks.erasure [--waiting 500000]

The simulated orders have 100,000 customers, who are entities too. The directory has a version for each 50,000 events.
"""

import argparse
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.learner.labels.stamps import Stamps
from deepgbm.learner.sources import Sources
from deepgbm.online.learning_session import LearningSession
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM

from .tables import print_markdown

CUSTOMERS = 100_000
TABLE_ROWS = 20_000
PER_VERSION = 50_000
BLOCK = 1000


def orders(count: int) -> pl.DataFrame:
    random = np.random.default_rng(0)
    customers = (CUSTOMERS * random.random(count) ** 3).astype(int)
    price = random.normal(size=count)
    columns = {"at": 1_700_000_000 + np.arange(count), "customer": customers, "shop": random.integers(50, size=count)}
    return pl.DataFrame(columns | {"price": price, "label": price + customers % 2 + random.normal(size=count) > 1})


def fill(store: VersionStore, stream: pl.DataFrame) -> None:
    """Have all of `stream` wait for its labels."""
    header = store.latest().header
    session = LearningSession(store.latest())
    rows = read_table(stream.drop("label"), TableSettings()).rows(session.schema, labelled=False)
    for stop in range(BLOCK, len(rows) + 1, BLOCK):
        numbers = np.arange(stop - BLOCK, stop)
        session.take_block(rows[numbers], Sources(0 * numbers, numbers), Stamps.numbered(numbers, rows.times[numbers]))
        if stop % PER_VERSION == 0:
            version = session.save(header, header.version + 1, "events")
            session.note_written(version, store.write(version))
            header = version.header


def cpu_seconds(*arguments: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*DEEPGBM, *map(str, arguments)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=500_000)
    table = orders(TABLE_ROWS + parser.parse_args().waiting)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = folder / "model"
        keys = {"categorical": ["customer", "shop"], "entity": ["customer", "customer+shop"]}
        bootstrap(table[:TABLE_ROWS], label="label", time="at", out=model, **keys)
        fill(VersionStore(model), table[TABLE_ROWS:])
        cpu_seconds("forget", shutil.copytree(model, folder / "first"), "customer=1")  # it may have to compile
        floor = cpu_seconds("status", model)
        lines = []
        for count in (1, 5000):
            pl.DataFrame({"customer": 20 * np.arange(count) + 10}).write_csv(folder / "gone.csv")
            copy = shutil.copytree(model, folder / f"copy-{count}")
            seconds = cpu_seconds("forget", copy, "--file", folder / "gone.csv")
            forgotten = VersionStore(copy).latest().header.progress.outcomes["forgotten"]
            lines.append([f"{count:,}", f"{forgotten:,}", f"{seconds:.1f}", f"{seconds / floor:.1f}"])
        print_markdown(["Values", "Waiting events forgotten", "CPU seconds", "Over those of `status`"], lines)


if __name__ == "__main__":
    main()
