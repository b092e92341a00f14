"""The peers of the speed benchmark. Each reads JSON events from Kafka and publishes a JSON prediction for each.

python -m benchmarks.pipelines floor|vw|faust BROKER EVENTS PREDICTIONS MODEL TABLE LABELS

LABELS is the topic of late labels, or empty if the events bring their own.
"""

import bisect
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import msgspec
from confluent_kafka import Consumer, Producer, TopicPartition


class Source(msgspec.Struct, gc=False):
    topic: str
    partition: int
    offset: int


class Prediction(msgspec.Struct, gc=False):
    id: str | None
    prediction: float
    model_version: int
    source: Source


class Label(msgspec.Struct, gc=False):
    id: Any
    label: float


class LabelReader:
    """Gives a topic's late labels to `take`, once the events have reached their time."""

    def __init__(self, broker: str, topic: str, take: Callable[[bytes], object]) -> None:
        self._consumer = Consumer({"bootstrap.servers": broker, "group.id": topic, "fetch.queue.backoff.ms": 10})
        self._consumer.assign([TopicPartition(topic, 0, 0)])
        self._take = take
        self._fetched: list[Any] = []

    def read_until(self, milliseconds: int) -> None:
        while records := self._fetched or self._consumer.consume(1024, 0):
            due = bisect.bisect(records, milliseconds, key=lambda record: record.timestamp()[1])
            for record in records[:due]:
                self._take(record.value() or b"")
            self._fetched = records[due:]
            if self._fetched:
                return


def confluent_loop(
    broker: str, events: str, predictions: str, predict: Callable[[bytes], float], labels: LabelReader | None = None
) -> None:
    consumer = Consumer({"bootstrap.servers": broker, "group.id": predictions, "fetch.queue.backoff.ms": 10})
    consumer.assign([TopicPartition(events, 0, 0)])
    producer = Producer(
        {"bootstrap.servers": broker, "enable.idempotence": True, "linger.ms": 1, "queue.buffering.max.messages": 0}
    )
    encode = msgspec.json.Encoder().encode
    produce = producer.produce
    reached = 0
    while True:
        first = consumer.poll(0.1)
        if first is not None:
            records: list[Any] = [first, *consumer.consume(4096, 0)]
            for record in records:
                source = Source(events, 0, record.offset())
                produce(predictions, encode(Prediction(None, predict(record.value()), 1, source)), record.key())
            producer.poll(0)
            reached = records[-1].timestamp()[1]
        if labels:
            labels.read_until(reached)


def floor(broker: str, events: str, predictions: str, model: str, table: str, labels: str) -> None:
    decode = msgspec.json.Decoder().decode
    reader = LabelReader(broker, labels, decode) if labels else None
    confluent_loop(broker, events, predictions, lambda value: 0.25 if decode(value) else 0.5, reader)


def vw(broker: str, events: str, predictions: str, model: str, table: str, labels: str) -> None:
    """A struct for each event, each value's text cached, and one call that both predicts and learns.

    With late labels, an event's features wait in a dictionary.
    """
    import polars as pl

    from .vowpal import Vowpal

    frame = pl.read_parquet(table).drop("id", strict=False)
    learner = Vowpal(frame, "label", True, "--sgd --power_t 0 -l 0.005")
    for row in frame.select(*learner.columns, "label").iter_rows():
        learner.learn(learner.features(row), row[-1])
    keys = *learner.columns, "id" if labels else "label"
    renamed = {f"field_{place}": key for place, key in enumerate(keys)}  # a column's name may be no identifier
    fields: Any = [(name, Any, None) for name in renamed]
    decode = msgspec.json.Decoder(msgspec.defstruct("Event", fields, rename=renamed, gc=False)).decode
    decode_label = msgspec.json.Decoder(Label).decode
    as_tuple = msgspec.structs.astuple
    waiting: dict[Any, str] = {}

    def predict_and_learn(value: bytes) -> float:
        row = as_tuple(decode(value))
        return learner.learn(learner.features(row), row[-1])

    def predict(value: bytes) -> float:
        row = as_tuple(decode(value))
        features = waiting[row[-1]] = learner.features(row)
        return learner.predict(features)

    def learn(value: bytes) -> None:
        late = decode_label(value)
        if features := waiting.pop(late.id, None):
            learner.learn(features, late.label)

    if labels:
        confluent_loop(broker, events, predictions, predict, LabelReader(broker, labels, learn))
    else:
        confluent_loop(broker, events, predictions, predict_and_learn)


def faust(broker: str, events: str, predictions: str, model: str, table: str, labels: str) -> None:
    """The usual recipe around this product's learner: `take`, the JSON codec and a send for each event."""
    import faust
    import numpy as np

    from deepgbm.learner.learner import Learner
    from deepgbm.learner.sources import Sources
    from deepgbm.model.features.decoding import RowDecoder
    from deepgbm.model.threads import one_blas_thread
    from deepgbm.store.directory import VersionStore

    learner = Learner(VersionStore(model).latest())
    learner.model.warm_up()
    decoder = RowDecoder(learner.model.schema)
    with tempfile.TemporaryDirectory() as directory, one_blas_thread():
        app: Any = faust.App(
            predictions, broker=f"kafka://{broker}", web_enabled=False, datadir=directory, topic_disable_leader=True
        )
        answers = app.topic(predictions)

        @app.agent(app.topic(events))
        async def learn(stream: Any) -> None:
            offset = 0
            async for batch in stream.take(256, within=0.01):
                rows, _ = decoder.decode(len(batch), lambda name, batch=batch: [event.get(name) for event in batch])
                predicted = learner.process(rows, Sources(np.zeros(len(rows), int), offset + np.arange(len(rows))))
                for value in predicted[:, 0].tolist():
                    source = {"topic": events, "partition": 0, "offset": offset}
                    await answers.send(value={"id": None, "prediction": value, "model_version": 1, "source": source})
                    offset += 1

        faust.Worker(app, loglevel="error", quiet=True).execute_from_commandline()


if __name__ == "__main__":
    {"floor": floor, "vw": vw, "faust": faust}[sys.argv[1]](*sys.argv[2:])
