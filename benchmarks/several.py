"""Several learners beside one: their loss, and what the reducer costs. It needs no Kafka.

python -m benchmarks.several pairs flights.parquet ratings.parquet [--learners 2 4] [--round 1000 16384]

The learners take turns in one process, with the product's sessions, contributions, deltas and versions. A round is that
many events for each, and a learner gets the reducer's model a round late. 16,384 is the round of a backlog.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.learner.monitoring.status import LearnerNote
from deepgbm.model.arrays import Array
from deepgbm.model.losses import loss_of
from deepgbm.model.scores import mean_loss
from deepgbm.online.distributed.contribution import Contribution
from deepgbm.online.distributed.mapper import MapperSession
from deepgbm.online.distributed.reducer import Reducer
from deepgbm.online.follower import Follower
from deepgbm.online.learning_session import LearningSession
from deepgbm.online.records.record_batch import OFFSET, Received, RecordBatch
from deepgbm.store.directory import VersionStore
from deepgbm.store.writer import VersionWriter

from .pairs import pairs
from .tables import print_markdown

_NOTE = LearnerNote(name="", partitions={}, lag={}, staleness=0)
_VERSION_EVERY = 250_000


class Stream:
    def __init__(self, table: pl.DataFrame, folder: Path, key: str | None) -> None:
        """Events with the same `key` share a partition. Without one they are dealt out in turn."""
        columns: dict[str, Any] = {"id": "id", "time": "event_time"} if "terminal" in table.columns else {}
        table, first = table.with_columns(pl.selectors.temporal().cast(pl.String)), len(table) // 5
        bootstrap(table[:first], label="label", out=folder / "first", **columns)
        self.folder, self.version, rest = folder, VersionStore(folder / "first").latest(), table[first:]
        self._values, self._labels = [*map(msgspec.json.encode, rest.iter_rows(named=True))], rest["label"].to_numpy()
        self._keys = rest[key].hash().to_numpy() if key else np.arange(len(rest))
        self.spent, self.bytes = Counter[str](), 0

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        began = time.process_time()
        yield
        self.spent[name] += 1e6 * (time.process_time() - began) / len(self._values)

    def rounds(self, learners: int, size: int) -> list[list[RecordBatch]]:
        """A record's offset is its place in the whole stream."""
        records = [Received("events", 0, place, 0, None, value, ()) for place, value in enumerate(self._values)]
        whole, step = RecordBatch.of(records), size * learners
        spans = [slice(start, start + step) for start in range(0, len(whole), step)]
        return [[whole[span][self._keys[span] % learners == own] for own in range(learners)] for span in spans]

    def take(self, session: Any, records: RecordBatch, predictions: Array, account: str) -> None:
        for own in (records[start : start + 4096] for start in range(0, len(records), 4096)):
            with self.timed(account):
                predictions[own.fields[:, OFFSET]] = session.take(own, 2e9).predictions

    def loss(self, predictions: Array) -> float:
        return mean_loss(loss_of(self.version.header.origin.schema), predictions, self._labels.astype(float))

    def apart(self, learners: int) -> float:
        """Learners that share nothing."""
        sessions, predictions = (
            [LearningSession(self.version) for _ in range(learners)],
            np.empty((len(self._values), 1)),
        )
        for shares in self.rounds(learners, 4096):
            for session, records in zip(sessions, shares, strict=True):
                self.take(session, records, predictions, f"{learners} apart")
        return self.loss(predictions)

    def together(self, learners: int, size: int) -> float:
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        store, reducer = VersionStore(shutil.copytree(self.folder / "first", self.folder / "model")), Reducer()
        session, predictions = LearningSession(self.version), np.empty((len(self._values), 1))
        (writer := VersionWriter(store, session.save_changes(self.version.header, 2, "start"), 1)).write_first()
        follower, versioned = Follower(store), 0
        for _ in range(2):  # only a second beat shows that the learner lives
            writer.write_delta(*reducer.described(session))
            follower.follow(0)
        mappers = [MapperSession((served := follower.current).model, 2, served.entities) for _ in range(learners)]
        for number, mapper in enumerate(mappers):
            mapper.begin(str(number), follower.current, False)
        for number, shares in enumerate(self.rounds(learners, size), 1):
            for own, (mapper, records) in enumerate(zip(mappers, shares, strict=True)):
                self.take(mapper, records, predictions, "mappers")
                with self.timed("mappers"):
                    place = {"starts": {"events": {own: number - 1}}, "ends": {"events": {own: number}}}
                    contribution, arrays = mapper.end_round(number, note=_NOTE, watermark=0, **place)
                    self.bytes += len(data := contribution.to_bytes(arrays)) / len(self._values)
                    mapper.use((served := follower.current).model, 2, served.entities)
                    mapper.begin_round(served, False)
                with self.timed("reducer"):
                    reducer.merge(session, Contribution.from_bytes(data))
            with self.timed("reducer"):
                session.flush()
                if versioned != (versioned := number * size * learners // _VERSION_EVERY):
                    writer.note_version(version := session.save_changes(self.version.header, 2 + versioned, "events"))
                    writer.write_manifest(version.header, writer.write_segments(version.header))
                writer.note_model(session.model_changes())
                writer.write_delta(*reducer.described(session))
            with self.timed("following"):
                follower.follow(0)
        assert session.outcomes["learned"] == len(self._values)
        return self.loss(predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "tables", nargs="+", help="pairs, or a Parquet table with a column `label`; TABLE:KEY gives a key"
    )
    parser.add_argument("--learners", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--round", type=int, nargs="+", default=[1000, 16_384])
    parser.add_argument("--rows", type=int, help="of each table; by default all")
    options, rows = parser.parse_args(), []
    for name, _, key in (own.partition(":") for own in options.tables):
        table = pairs(200_000, 1000, 300, np.random.default_rng(0))[0] if name == "pairs" else pl.read_parquet(name)
        with tempfile.TemporaryDirectory() as folder:
            stream = Stream(table[: options.rows], Path(folder), key or None)
            LearningSession(stream.version).warm_up()
            alone, cost = stream.apart(1), stream.spent["1 apart"]
            for learners in options.learners:
                apart = stream.apart(learners)
                for size in options.round:
                    stream.spent, stream.bytes = Counter(), 0
                    loss, spent = stream.together(learners, size), stream.spent
                    total = spent["mappers"] + spent["reducer"] + learners * spent["following"]
                    figures = (
                        f"{loss / alone:.3f}",
                        f"{apart / alone:.3f}",
                        f"{total / cost:.2f}",
                        f"{spent['reducer'] / cost:.2f}",
                    )
                    rows.append(
                        [
                            Path(name).stem,
                            str(learners),
                            f"{size:,}",
                            *figures,
                            f"{spent['reducer']:.1f}",
                            f"{stream.bytes:.0f}",
                        ]
                    )
                    print(*rows[-1], file=sys.stderr)
    titles = "Stream", "Learners", "Round", "Loss over one's", "Sharing nothing", "CPU over one's", "The reducer's"
    print_markdown([*titles, "Its µs an event", "Bytes to it an event"], rows)


if __name__ == "__main__":
    main()
