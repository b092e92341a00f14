"""`deepgbm capture`: reads topics up to their present ends, as a learner would."""

import asyncio
import logging
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError

from ..bootstrap.report import Observer
from ..learner.settings import JoinSettings
from ..model.errors import DeepGBMError
from ..online.capture.builder import TableBuilder
from ..online.capture.related import RelatedTableBuilder
from ..online.records.record import record_times
from ..online.records.router import InputSettings
from .kafka import positions, unpacking
from .kafka.cluster import BrokerError, Cluster, Partition, TopicShape
from .kafka.reader import BATCH_RECORDS, Joining, OrderedReader
from .monitoring.health import Health
from .schemas import Schemas
from .settings import CaptureSettings, KafkaSettings, topics_by_name

log = logging.getLogger(__name__)
_REGISTRY_SECONDS = 30.0  # someone is watching, and can run it again
Offsets = dict[Partition, int]


class _Span(NamedTuple):
    """What is to be read of some topics."""

    shapes: dict[str, TopicShape]
    first: Offsets
    ends: Offsets

    @classmethod
    def of(cls, cluster: Cluster, topics: Collection[str], start: str) -> "_Span":
        """From `start` to their present ends."""
        shapes = cluster.require(topics)
        first = positions.first_offsets(cluster, shapes, start)
        return cls(shapes, first, cluster.offsets(first, "latest"))

    def write(self, builder: TableBuilder, out: Path, reached: Offsets, held_at: float) -> None:
        """Write the table of what was read, with the offsets that were `reached`."""
        offsets: dict[str, dict[int, int]] = {topic: {} for topic in self.shapes}
        for (topic, index), offset in reached.items():
            offsets[topic][index] = offset
        builder.write(out, offsets, {topic: shape.id for topic, shape in self.shapes.items() if shape.id}, held_at)


def related_path(out: Path, name: str) -> Path:
    """Where the related source `name` is written, beside the events in `out`."""
    return out.with_suffix(f".{name}{out.suffix}")


def capture(
    kafka: KafkaSettings, settings: CaptureSettings, inputs: InputSettings, join: JoinSettings, observer: Observer
) -> Counter[str]:
    """Writes the topics' records as a Parquet table. Returns what became of them."""
    out = settings.out
    if out.suffix.lower() not in (".parquet", ".pq") or not out.parent.is_dir() or out.is_dir():
        raise DeepGBMError(f"cannot write {out}: give a .parquet file in a folder that exists")
    related_topics = topics_by_name(settings.related)
    try:
        with tempfile.TemporaryDirectory(prefix=".capture-", dir=out.parent) as folder:
            builder = TableBuilder(inputs, settings.id, settings.label, join, Path(folder))
            with Cluster(kafka) as cluster:
                span = _Span.of(cluster, {settings.events, inputs.label_topic or settings.events}, settings.start)
                related_spans = {name: _Span.of(cluster, [topic], "earliest") for name, topic in related_topics.items()}
                compacted = {name for name, topic in related_topics.items() if cluster.rules(topic).compacted}
            joining = Joining(settings.events, join.grace_seconds) if inputs.label_topic else None
            reader = OrderedReader(span.first, BATCH_RECORDS, join.lateness, -math.inf, joining=joining)
            progress = partial(observer.advance, "Records")
            reached, held_at = asyncio.run(_read(kafka, span, reader, builder, inputs, settings.rows, progress))
            span.write(builder, out, reached, held_at)
            counts = builder.counts
            for name, span in related_spans.items():
                its_folder = Path(tempfile.mkdtemp(dir=folder))
                # As far in time as the events, so that the model's next event sees no later row.
                related = RelatedTableBuilder(inputs.formats, name in compacted, held_at, its_folder)
                reader = OrderedReader(span.first, BATCH_RECORDS, join.lateness, -math.inf)
                progress = partial(observer.advance, f"Records of {name}")
                reached, _ = asyncio.run(_read(kafka, span, reader, related, inputs, None, progress))
                if not related.counts["events"]:
                    raise DeepGBMError(f"the related topic {related_topics[name]!r} has no row up to the events' end")
                span.write(related, related_path(out, name), reached, held_at)
                counts[f"rows of {name}"] = related.counts["events"]
    except OSError as error:
        raise DeepGBMError(f"cannot write {out}: {error.strerror or error}") from None
    except KafkaError as error:
        raise BrokerError(f"Kafka at {kafka.broker} refused a request: {error}") from None
    return counts


async def _read(
    kafka: KafkaSettings,
    span: _Span,
    reader: OrderedReader,
    builder: TableBuilder,
    inputs: InputSettings,
    most_rows: int | None,
    progress: Callable[[int, int], None],
) -> tuple[Offsets, float]:
    """Returns the offsets that follow what was read, and the time from which the topics have records that were not."""
    unpacking.install()
    _, first, ends = span
    health = Health(min(_REGISTRY_SECONDS, kafka.broker_timeout))
    reader.waits_for_stalled = True
    schemas = Schemas(inputs.formats, health, lambda: bool(health.stalls()))
    total = sum(ends.values()) - sum(first.values())
    options = {"isolation_level": "read_committed", "auto_offset_reset": "none", "fetch_max_wait_ms": 50}
    async with AIOKafkaConsumer(**kafka.client_options() | options) as consumer:
        reader.assign(consumer)
        offsets, moved = first, time.monotonic()
        while True:
            batch = await reader.poll(consumer)
            await schemas.fetch_for(batch.records)
            left = batch.records[builder.add(batch.records, most_rows) :]
            moved = time.monotonic() if batch.offsets != offsets else moved
            offsets = batch.offsets | {(record.topic, record.partition): record.offset for record in reversed(left)}
            progress(min(total, sum(offsets.values()) - sum(first.values())), total)
            if left:
                return offsets, min(batch.unread_from, float(record_times(left, time.time()).min()))
            readable = ends | batch.open_transactions
            if all(offsets[p] >= min(end, readable[p]) or p in batch.held_back for p, end in ends.items()):
                for topic, index in batch.open_transactions:
                    log.info("%s[%d] is read as far as a producer's open transaction", topic, index)
                return offsets, batch.unread_from
            if time.monotonic() - moved > kafka.broker_timeout:
                raise BrokerError(f"gave up after --broker-timeout: Kafka at {kafka.broker} gives no more records")
