"""Several learners beside one: their loss, and what the reducer costs. It needs no Kafka.

python -m benchmarks.several pairs flights.parquet ratings.parquet [--learners 2 4] [--round 1000 16384]

The learners take turns in one process, with the product's sessions, contributions, deltas and versions. A round is that
many events for each, and every second one has a delta. 16,384 is the round of a backlog.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.learner.monitoring.status import LearnerNote
from deepgbm.learner.settings import JoinSettings
from deepgbm.model.arrays import Array
from deepgbm.model.losses import loss_of
from deepgbm.model.scores import mean_loss
from deepgbm.online.distributed.contribution import Contribution
from deepgbm.online.distributed.mapper import MapperSession
from deepgbm.online.distributed.reducer import Reducer
from deepgbm.online.follower import Follower
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.records.record_batch import OFFSET, Received, RecordBatch, numbers_of
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore
from deepgbm.store.writer import VersionWriter

from . import fraud
from .pairs import pairs
from .tables import print_markdown

_NOTE = LearnerNote(name="", partitions={}, lag={}, staleness=0)
_VERSION_EVERY = 250_000


def _records(topic: str, rows: pl.DataFrame, time_column: str) -> list[Received]:
    """A record's offset is its row."""
    times = rows[time_column].dt.epoch("ms").to_list() if time_column else [0] * len(rows)
    values = map(msgspec.json.encode, rows.with_columns(pl.selectors.temporal().cast(pl.String)).iter_rows(named=True))
    return [Received(topic, 0, row, times[row], None, value, ()) for row, value in enumerate(values)]


class Stream:
    def __init__(self, table: pl.DataFrame, folder: Path, key: str | None, late: bool = False) -> None:
        """Events with the same `key` share a partition. Without one they are dealt out in turn."""
        offline = table[: len(table) // 5]
        rest = table[len(table) // 5 :]
        columns = dict[str, Any](label="label")
        columns |= {"task": "regression", "loss": "squared"} if table["label"].dtype.is_float() else {}
        self._keys = rest[key].hash().to_numpy() if key else np.arange(len(rest))
        self._labels = rest["label"].to_numpy()
        self.options = LearningOptions()
        events = rest.drop("label", "label_time") if late else rest
        self._records = _records("events", events, "event_time" if late else "")
        if late:
            columns = fraud.COLUMNS
            self.options = LearningOptions(join=JoinSettings(label_wait=1e6), inputs=InputSettings("labels"))
            self._records += _records("labels", rest.select("id", "label", "label_time"), "label_time")
            self._records.sort(key=lambda record: record.timestamp or 0)
        bootstrap(offline, out=folder / "first", **columns)
        self.folder = folder
        self.version = VersionStore(folder / "first").latest()
        self.spent = defaultdict[str, float](float)
        self.bytes = 0.0

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        began = time.process_time()
        yield
        self.spent[name] += 1e6 * (time.process_time() - began) / len(self._labels)

    def rounds(self, learners: int, size: int) -> list[list[RecordBatch]]:
        whole = RecordBatch.of(self._records)
        step = size * learners
        pieces = (whole[start : start + step] for start in range(0, len(whole), step))
        return [
            [piece[self._keys[piece.fields[:, OFFSET]] % learners == n] for n in range(learners)] for piece in pieces
        ]

    def take(self, session: Any, records: RecordBatch, predictions: Array, account: str) -> None:
        for batch in (records[start : start + 4096] for start in range(0, len(records), 4096)):
            with self.timed(account):
                answers = session.take(batch, 2e9)
            predictions[numbers_of(answers.records, "offset")] = answers.predictions

    def loss(self, predictions: Array) -> float:
        return mean_loss(loss_of(self.version.header.origin.schema), predictions, self._labels.astype(float))

    def apart(self, learners: int) -> float:
        """Learners that share nothing."""
        sessions = [LearningSession(self.version, self.options) for _ in range(learners)]
        predictions = np.empty((len(self._labels), 1))
        for shares in self.rounds(learners, 4096):
            for session, records in zip(sessions, shares, strict=True):
                self.take(session, records, predictions, f"{learners} apart")
        return self.loss(predictions)

    def together(self, learners: int, size: int) -> float:
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        store = VersionStore(shutil.copytree(self.folder / "first", self.folder / "model"))
        reducer = Reducer()
        session = LearningSession(self.version, self.options)
        predictions = np.empty((len(self._labels), 1))
        writer = VersionWriter(store, session.save_changes(self.version.header, 2, "start"), 1)
        writer.write_first()
        follower = Follower(store)
        versioned = 0
        for _ in range(2):  # only a second beat shows that the learner lives
            writer.write_delta(*reducer.described(session))
            follower.follow(0)
        served = follower.current
        mappers = [MapperSession(served.model, 2, served.operators, self.options.inputs) for _ in range(learners)]
        for number, mapper in enumerate(mappers):
            mapper.begin(str(number), follower.current, False)
        for number, shares in enumerate(self.rounds(learners, size), 1):
            for partition, (mapper, records) in enumerate(zip(mappers, shares, strict=True)):
                self.take(mapper, records, predictions, "mappers")
                with self.timed("mappers"):
                    place = {"starts": {"events": {partition: number - 1}}, "ends": {"events": {partition: number}}}
                    contribution, arrays = mapper.end_round(number, note=_NOTE, watermark=0, **place)
                    data = contribution.to_bytes(arrays)
                    self.bytes += len(data) / len(self._labels)
                    served = follower.current
                    mapper.use(served.model, 2, served.operators)
                    mapper.begin_round(served, False)
                with self.timed("reducer"):
                    reducer.merge(session, Contribution.from_bytes(data))
            with self.timed("reducer"):
                session.flush()
                versions_due = number * size * learners // _VERSION_EVERY
                if versions_due != versioned:
                    versioned = versions_due
                    version = session.save_changes(self.version.header, 2 + versioned, "events")
                    writer.note_version(version)
                    writer.write_manifest(version.header, writer.write_segments(version.header))
                if not number % 2:
                    writer.note_model(session.model_changes())
                    writer.write_delta(*reducer.described(session))
            with self.timed("following"):
                follower.follow(0)
        assert session.outcomes["learned"] + session.progress.waiting == len(self._labels)
        return self.loss(predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "tables", nargs="+", help="pairs, or a Parquet table with a column `label`; TABLE:KEY gives a key"
    )
    parser.add_argument("--learners", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--round", type=int, nargs="+", default=[1000, 16_384])
    parser.add_argument("--fraud", action="store_true", help="the table is as for benchmarks.fraud, with late labels")
    options = parser.parse_args()
    rows = []
    for name, _, key in (argument.partition(":") for argument in options.tables):
        table = pairs(200_000, 1000, 300, np.random.default_rng(0))[0] if name == "pairs" else pl.read_parquet(name)
        with tempfile.TemporaryDirectory() as folder:
            table = fraud.eight_weeks(table, fraud.HANDBOOK_WEEK) if options.fraud else table
            stream = Stream(table, Path(folder), key or None, options.fraud)
            LearningSession(stream.version).warm_up()
            alone = stream.apart(1)
            cost = stream.spent["1 apart"]
            for learners in options.learners:
                apart = stream.apart(learners)
                for size in options.round:
                    stream.spent = defaultdict(float)
                    stream.bytes = 0.0
                    loss = stream.together(learners, size)
                    spent = stream.spent
                    total = spent["mappers"] + spent["reducer"] + learners * spent["following"]
                    figures = (
                        f"{loss / alone:.3f}",
                        f"{apart / alone:.3f}",
                        f"{total / cost:.2f}",
                        f"{spent['reducer'] / cost:.2f}",
                    )
                    rows.append(
                        [
                            f"{Path(name).stem}, by {key}" if key else Path(name).stem,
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
