"""`deepgbm capture`: reads topics up to their present ends, as a learner would."""

import asyncio
import math
import tempfile
import time
from collections import Counter
from pathlib import Path

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError

from ..bootstrap.report import Observer
from ..learner.settings import JoinSettings
from ..model.errors import DeepGBMError
from ..online.capture.builder import TableBuilder
from ..online.records.router import InputSettings
from .kafka import positions, unpacking
from .kafka.cluster import BrokerError, Cluster, Partition
from .kafka.reader import BATCH_RECORDS, OrderedReader
from .monitoring.health import Health
from .schemas import Schemas
from .settings import CaptureSettings, KafkaSettings

_REGISTRY_SECONDS = 30.0  # someone is watching, and can run it again
Offsets = dict[Partition, int]


def capture(
    kafka: KafkaSettings, settings: CaptureSettings, inputs: InputSettings, join: JoinSettings, observer: Observer
) -> Counter[str]:
    """Returns what became of the records."""
    if (out := settings.out).suffix.lower() not in (".parquet", ".pq") or not out.parent.is_dir() or out.is_dir():
        raise DeepGBMError(f"cannot write {out}: give a .parquet file in a folder that exists")
    try:
        with tempfile.TemporaryDirectory(prefix=".capture-", dir=out.parent) as folder:
            builder = TableBuilder(inputs, settings.id, settings.label, join, Path(folder))
            with Cluster(kafka) as cluster:
                shapes = cluster.require({settings.events, inputs.label_topic or settings.events})
                first = positions.first_offsets(cluster, shapes, settings.start)
                ends = cluster.offsets(first, "latest")
            reached = asyncio.run(_read(kafka, first, ends, builder, inputs, settings.rows, join.lateness, observer))
            offsets = {topic: {index: at for (own, index), at in reached.items() if own == topic} for topic in shapes}
            builder.write(out, offsets, {topic: shape.id for topic, shape in shapes.items() if shape.id})
    except OSError as error:
        raise DeepGBMError(f"cannot write {out}: {error.strerror or error}") from None
    except KafkaError as error:
        raise BrokerError(f"Kafka at {kafka.broker} refused a request: {error}") from None
    return builder.counts


async def _read(
    kafka: KafkaSettings,
    first: Offsets,
    ends: Offsets,
    builder: TableBuilder,
    inputs: InputSettings,
    rows: int | None,
    lateness: float,
    observer: Observer,
) -> Offsets:
    """Returns the offsets that follow what was read."""
    unpacking.install()
    reader = OrderedReader(first, BATCH_RECORDS, lateness, -math.inf)
    health = Health(min(_REGISTRY_SECONDS, kafka.broker_timeout))
    reader.waits_for_stalled = True
    schemas, total = (
        Schemas(inputs.formats, health, lambda: bool(health.stalls())),
        sum(ends.values()) - sum(first.values()),
    )
    options = {"isolation_level": "read_committed", "auto_offset_reset": "none", "fetch_max_wait_ms": 50}
    async with AIOKafkaConsumer(**kafka.client_options() | options) as consumer:
        reader.assign(consumer)
        offsets, moved = first, time.monotonic()
        while True:
            batch = await reader.poll(consumer)
            await schemas.fetch_for(batch.records)
            left = batch.records[builder.add(batch.records, rows) :]
            moved = time.monotonic() if batch.offsets != offsets else moved
            offsets = batch.offsets | {(record.topic, record.partition): record.offset for record in reversed(left)}
            observer.advance("Records", min(total, sum(offsets.values()) - sum(first.values())), total)
            # An open transaction holds the end of what can be read below the topic's end.
            if left or all(offsets[p] >= min(end, batch.ends.get(p, end)) for p, end in ends.items()):
                return offsets
            if time.monotonic() - moved > kafka.broker_timeout:
                raise BrokerError(f"gave up after --broker-timeout: Kafka at {kafka.broker} gives no more records")
