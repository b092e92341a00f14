"""Compiles the loops of the installed package into its folder `model/precompiled`, as the image's build does.

python scripts/precompile.py

It uses a small model of each kind, on made-up rows. A loop that none of them needs is still compiled on its first use.
"""

import importlib.resources
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["NUMBA_CACHE_DIR"] = str(importlib.resources.files("deepgbm.model") / "precompiled")  # before numba reads it

import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.learner.settings import PolicySettings
from deepgbm.online import OnlineModel, Predictor
from deepgbm.online.learning_session import LearningOptions
from deepgbm.online.records.byte_column import ByteColumn
from deepgbm.online.records.codecs import Avro, Protobuf, cells, json_predictions
from deepgbm.online.records.codecs.registry import Registered
from deepgbm.online.records.related import RelatedDecoder
from deepgbm.online.records.router import InputSettings
from deepgbm.online.records.timestamps import compile_timekeeper
from deepgbm.online.resume import open_session
from deepgbm.store.directory import VersionStore
from deepgbm.stream.kafka.batch_writer import compile_writer
from deepgbm.stream.kafka.partitioning import key_hashes
from deepgbm.stream.kafka.record_scan import scanned

_ROWS = 6000
_FEW_ROWS = 300
_NOW = 1_767_225_600  # seconds since 1970
_SCHEMAS = {
    Avro: '{"type": "record", "name": "Event", "fields": [{"name": "price", "type": "double"}]}',
    Protobuf: 'syntax = "proto3"; message Event { double price = 1; }',
}


@dataclass
class Record:
    topic: str
    offset: int
    value: bytes | None
    partition: int = 0
    timestamp: int | None = 1000 * _NOW
    key: bytes | None = None
    headers: Any = ()
    dropped_bytes: int = 0


def records(topic: str, rows: pl.DataFrame) -> list[Record]:
    lines = rows.write_ndjson().encode().splitlines()
    return [Record(topic, offset, line) for offset, line in enumerate(lines)]


def made_up_rows() -> pl.DataFrame:
    random = np.random.default_rng(0)
    user = random.integers(200, size=_ROWS)
    price = random.uniform(1, 9, _ROWS)
    word = random.integers(50, size=_ROWS)
    amount = price + user % 5 + word % 3 + random.normal(size=_ROWS)
    at = _NOW + 60 * np.arange(-_ROWS, 0)
    columns = {
        "id": np.arange(_ROWS),
        "at": at,
        "known_at": at + random.integers(1, 3600, _ROWS),
        "user": [f"user{number}" for number in user],
        "shop": [f"shop{number}" for number in random.integers(10, size=_ROWS)],
        "price": price,
        "title": [f"an offer of kind{number}" for number in word],
        "amount": amount,
    }
    return pl.DataFrame(columns)


def use_model(model: Path, table: pl.DataFrame, policy: PolicySettings, **settings: Any) -> None:
    """Bootstrap a model, and run what its learners, scorers and servers would."""
    bootstrap(table, label="label", id="id", out=model, **settings)
    store = VersionStore(model)
    options = LearningOptions(inputs=InputSettings("labels"), policy=policy)
    latest = store.latest()
    session = open_session(store, latest, options)
    session.warm_up()
    for source in session.schema.related:
        RelatedDecoder(source, options.inputs.formats).warm_up()
    few = table[:_FEW_ROWS].drop("known_at", strict=False)
    session.take(records("events", table.drop("label", "known_at", strict=False)), _NOW)
    session.take(records("labels", few.select("id", "label")), _NOW)
    session.flush()
    open_session(store, session.save(latest.header, 2, "time"), options)  # a restart, while events wait
    if "related" not in settings:
        Predictor(model).predict(few)
        OnlineModel(model).learn(few)


def use_models(folder: Path) -> None:
    rows = made_up_rows()
    amount = pl.col("amount")
    late = rows.with_columns(label=amount > 9).drop("amount")
    binary = late.drop("known_at", "title")
    plain = rows.drop("at", "known_at", "title")
    views = rows.select("user", "at", seconds=amount)
    usual = PolicySettings()
    deciding = PolicySettings(alert_rate=0.1, explain=1)
    use_model(folder / "late", late, deciding, time="at", label_time="known_at", entity=["user"], text=["title"])
    use_model(folder / "related", binary, usual, time="at", related={"views": views})
    use_model(folder / "choices", binary.drop("at"), usual, candidate=["shop"])
    use_model(folder / "regression", plain.rename({"amount": "label"}), PolicySettings(quantiles=(0.9,)))
    classes = plain.with_columns(label=(amount // 6).clip(0, 2)).drop("amount")
    use_model(folder / "classes", classes, usual, task="multiclass")


def use_kafka_formats() -> None:
    scanned(b"", 0, "", 0)
    key_hashes([b"key"])
    ByteColumn.of([b"value"]).lines()
    compile_timekeeper()
    compile_writer()
    json_predictions.compile_now()
    for codec, text in _SCHEMAS.items():
        cells.compile_now(codec.scanner(Registered(str(codec.schema_type), text)))


if __name__ == "__main__":
    use_kafka_formats()
    with tempfile.TemporaryDirectory() as temporary:
        use_models(Path(temporary))
