"""The CPU of `OnlineModel.predict` and then `learn` on dictionaries, beside that of River's forest.

python -m benchmarks.python_calls flights.parquet

The table has a 0/1 column `label`. Both learn its first rows untimed, and then take turns on the same rows.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl
from river import forest

from deepgbm.bootstrap import bootstrap
from deepgbm.online import OnlineModel
from deepgbm.store.directory import VersionStore

from .peers import river_events
from .tables import print_markdown

_TURN_ROWS = 2000
_TURNS = 5
_BATCH_SIZES = 1, 10, 100


def cpu_seconds(work: Callable[[range], None], places: range) -> float:
    began = time.process_time()
    work(places)
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--offline-rows", type=int, default=20_000)
    options = parser.parse_args()
    offline_rows = options.offline_rows
    table = pl.read_parquet(options.table).drop("event_time", "label_time", strict=False)
    table = table[: offline_rows + (_TURNS + 1) * _TURN_ROWS]
    labels = table["label"].to_list()
    labelled = table.to_dicts()
    unlabelled = table.drop("label").to_dicts()

    def ours(model: OnlineModel, size: int) -> Callable[[range], None]:
        def work(places: range) -> None:
            for place in places[::size]:
                taken = place if size == 1 else slice(place, place + size)
                model.predict(unlabelled[taken])
                model.learn(labelled[taken])

        return work

    with tempfile.TemporaryDirectory() as folder:
        bootstrap(table[:offline_rows], label="label", out=folder)
        schema = VersionStore(folder).header(1).origin.schema
        works = {f"`OnlineModel`, {size} at a time": ours(OnlineModel(folder), size) for size in _BATCH_SIZES}
        events, _ = river_events(table, schema)
        peer: Any = forest.ARFClassifier(seed=0)  # told which columns are categories, it is many times as slow

        def theirs(places: range) -> None:
            for place in places:
                peer.predict_proba_one(events[place])
                peer.learn_one(events[place], labels[place])

        theirs(range(offline_rows))
        works["River's `ARFClassifier`"] = theirs
        turns = [range(start, start + _TURN_ROWS) for start in range(offline_rows, len(table), _TURN_ROWS)]
        spent = [{name: cpu_seconds(work, places) for name, work in works.items()} for places in turns]
    # The first turn loads the compiled loops.
    *_, river = microseconds = [1e6 * sum(turn[name] for turn in spent[1:]) / (_TURNS * _TURN_ROWS) for name in works]
    rows = [[name, f"{each:.0f}", f"{each / river:.2f}"] for name, each in zip(works, microseconds, strict=True)]
    print_markdown(["", "CPU µs a row", "Over River's"], rows)


if __name__ == "__main__":
    main()
