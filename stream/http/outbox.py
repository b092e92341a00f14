"""Keeps the server's events on disk from before their answers leave until Kafka has acknowledged them.

Each request's events are one entry, which is appended to the newest file and synced. A task publishes the files, oldest
first. A sealed file takes no more entries, and is deleted once it is published. Files that an ended server left are
adopted. `held` counts the events that are on disk and not yet acknowledged.
"""

import asyncio
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from aiokafka.errors import KafkaError
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...model.errors import DeepGBMError
from ..kafka.cluster import Cluster, TopicRules
from ..kafka.partitioning import key_hashes
from ..kafka.publisher import Publisher
from ..messages import Outgoing
from ..monitoring.health import Health
from ..monitoring.metrics import by_label
from ..settings import KafkaSettings
from .outbox_files import Event, OutboxFile, OutboxFolder, entry
from .refusal import RefusalError
from .settings import ServeSettings

log = logging.getLogger(__name__)
_GATHER_SECONDS = 0.05  # between publishes: longer makes fewer and larger batches, and delays the events
_GATHER_BYTES = 2**16  # with this much to publish, it does not wait for more
_RETRY_SECONDS = 1.0  # shorter goes on sooner after an outage, and loads a failing broker
_LOOK_SECONDS = 5.0  # between two looks for files that other servers have left


class _Unsynced(NamedTuple):
    """A request's events, on their way to the disk."""

    entry: bytes
    events: int
    synced: asyncio.Future[None]


def _default_directory() -> Path:
    """The user's state folder. The model directory may be remote or read-only, or be replaced with events in it."""
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "deepgbm", "outbox")
    except RuntimeError:
        raise DeepGBMError("this user has no home folder to keep events in; give --outbox-dir") from None


class Outbox:
    def __init__(self, kafka: KafkaSettings, topic: str, settings: ServeSettings, model: str, health: Health) -> None:
        """`model` is the model directory."""
        self._kafka = kafka
        self._topic = topic
        self._health = health
        self._capacity = settings.outbox_megabytes * 2**20
        self._rules = {topic: TopicRules()}
        path = (settings.outbox_dir or _default_directory()).absolute() / topic
        self._folder = OutboxFolder(path, kafka.broker, model if "://" in model else str(Path(model).absolute()))
        self._files: list[OutboxFile] = []  # oldest first
        self._unsynced: list[_Unsynced] = []
        self._committing: asyncio.Task[None] | None = None
        self._writer = ThreadPoolExecutor(1, "outbox")  # its own, so that a hung model directory cannot occupy it
        self.held = self._bytes = 0
        self._outcomes = {"published": 0, "refused": 0}
        self._filled = asyncio.Event()
        self._refusing = False
        self._topic_too_small = False
        try:
            self._newest = self._folder.create()
            self._files.append(self._newest)
            self._adopt(self._folder.take_left(starting=True))
        except OSError as error:
            raise DeepGBMError(
                f"cannot keep events in {path}: {error.strerror}; give --outbox-dir a folder that outlasts the server"
            ) from None
        key_hashes([b""])  # compiled now, rather than while a caller waits

    @property
    def path(self) -> Path:
        return self._folder.path

    async def add(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        """Keep events, and return once all are synced to disk. If it raises `RefusalError`, none is kept."""
        now = int(time.time() * 1000)
        largest = self._rules[self._topic].largest_record
        events = [Event(now, key, value) for key, value in zip(keys, values, strict=True)]
        if max(map(_size, events)) > largest:
            raise RefusalError(413, f"an event is larger than the {largest:,} bytes that {self._topic!r} takes")
        data = entry(events)
        if len(data) > self._capacity:
            raise RefusalError(413, "the events are larger than the whole outbox; see --outbox-megabytes")
        if self._bytes + len(data) > self._capacity:
            raise self._refusal(len(events), "the outbox is full until Kafka takes events; see --outbox-megabytes")
        self._bytes += len(data)
        synced = asyncio.get_running_loop().create_future()
        self._unsynced.append(_Unsynced(data, len(events), synced))
        if not self._committing:
            self._committing = asyncio.create_task(self._commit())
        await asyncio.shield(synced)

    def _refusal(self, events: int, reason: str) -> RefusalError:
        """Count `events` as refused, and return the error for their request. Only the first in a row is logged."""
        if not self._refusing:
            log.error("refusing requests: %s (%s)", reason, self.path)
        self._refusing = True
        self._outcomes["refused"] += events
        return RefusalError(503, reason)

    async def _commit(self) -> None:
        """Write and sync the waiting entries, until none is left. Those that come during one sync share the next."""
        while self._unsynced:
            group = self._unsynced
            self._unsynced = []
            data = b"".join(request.entry for request in group)
            try:
                with self._health.attempt("store", f"the outbox {self.path} does not take events"):
                    file = await asyncio.get_running_loop().run_in_executor(self._writer, self._write, data)
            except OSError as error:
                self._bytes -= len(data)
                reason = f"the outbox cannot be written: {error.strerror}"
                for request in group:
                    request.synced.set_exception(self._refusal(request.events, reason))
            else:
                if file is not self._newest:
                    self._files.append(file)
                    self._newest = file
                for request in group:
                    self.held += request.events
                    request.synced.set_result(None)
            self._filled.set()
        self._committing = None

    def _write(self, entries: bytes) -> OutboxFile:
        """Append to the newest file, or start another if that is sealed. Returns the file that was written."""
        if self._newest.sealed:
            return self._folder.create(entries)
        self._newest.append(entries)
        return self._newest

    def _adopt(self, left: list[tuple[OutboxFile, int]]) -> None:
        """Put files that another server left, each with its count of events, first in line to be published."""
        self._files[:0] = [file for file, _ in left]
        self._bytes += sum(file.end - file.start for file, _ in left)
        count = sum(events for _, events in left)
        self.held += count
        if count and not self._topic_too_small:
            log.info("publishing %d events that were left in %s", count, self.path)
        if left:
            self._filled.set()

    async def adopt_left_files(self) -> None:
        """Keep looking for files that other servers have left, since one that is killed may never be started again."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                self._adopt(await asyncio.to_thread(self._folder.take_left, starting=False))
            except OSError as error:
                log.warning("cannot read %s: %s", self.path, error.strerror)
            if not self.held:  # another server may have published those that were too large
                self._health.note("publish", None, self._topic)

    async def publish(self) -> None:
        """Publish the files for ever, connecting anew after any failure.

        It never gives up, since the answers must go on.
        """
        complaint = ""
        silence = f"events cannot be published to {self._topic!r}"
        while True:
            publisher = None
            try:
                with self._health.attempt("broker", silence):
                    await asyncio.to_thread(self._read_rules)
                    publisher = Publisher(self._kafka, self._rules, self._health)
                    await publisher.start()
                log.info("publishing events to %r", self._topic)
                while True:
                    if file := self._next_file():
                        await self._publish_some(publisher, file)
                        complaint = ""
                    else:
                        self._filled.clear()
                        await self._filled.wait()
                    if self._bytes < _GATHER_BYTES:
                        await asyncio.sleep(_GATHER_SECONDS)
            except (DeepGBMError, KafkaError, OSError) as error:
                self._health.note("broker", f"{silence}: {error}", silence)
                if str(error) != complaint:
                    complaint = str(error)
                    log.warning("%s: %s; holding them", silence, complaint)
                if publisher:
                    await publisher.abandon()
            await asyncio.sleep(_RETRY_SECONDS)

    def _next_file(self) -> OutboxFile | None:
        """The oldest file that has events to publish, or that is sealed and so is to be deleted."""
        return next((file for file in self._files if file.sealed or file.start < file.end), None)

    def _read_rules(self) -> None:
        """Create the topic if it is missing, and read how large a record it takes."""
        with Cluster(self._kafka, patience=_RETRY_SECONDS) as cluster:
            cluster.ensure(self._topic)
            self._rules[self._topic] = cluster.rules(self._topic)

    async def _publish_some(self, publisher: Publisher, file: OutboxFile) -> None:
        """Publish the oldest events of `file`, and only then mark them as published.

        Delete the file when it is done.
        """
        events, offset = await asyncio.to_thread(file.read)
        if events:
            await self._send(publisher, events)
        self._bytes -= offset - file.start
        self.held -= len(events)
        self._refusing = False
        await asyncio.to_thread(file.mark_published, offset)
        if file.sealed and file.start == file.end:
            self._files.remove(file)
            await asyncio.to_thread(file.delete)

    async def _send(self, publisher: Publisher, events: list[Event]) -> None:
        """Publish `events` and wait for the acknowledgement.

        Any that are too large for the topic go to a new, unlocked file, which a server will adopt and try again.
        """
        over_known_limit = max(map(_size, events)) > self._rules[self._topic].largest_record
        if over_known_limit:
            await asyncio.to_thread(self._read_rules)  # the limit may have been raised
        times, keys, values = map(list, zip(*events, strict=True))
        messages = Outgoing(key_hashes(keys).tolist(), keys, values)
        sent = await publisher.send(self._topic, messages, times)
        too_large = sent.too_large
        await publisher.acknowledged()
        if too_large:  # answered before the topic's limit was known; left in a file, they are tried again
            left_file = await asyncio.to_thread(self._folder.create, entry([events[place] for place in too_large]))
            left_file.close()
        if over_known_limit:
            text = f"events in {self.path} wait until max.message.bytes of {self._topic!r} is raised"
            self._topic_too_small = bool(too_large)
            self._health.note("publish", text if too_large else None, self._topic)
        self._outcomes["published"] += len(events) - len(too_large)

    async def drain(self) -> None:
        """Wait until all is published, and delete the file that was being filled.

        Call it when no more requests come.
        """
        while self.held:
            await asyncio.sleep(_GATHER_SECONDS / 5)
        if not self._newest.sealed:
            self._newest.path.unlink(missing_ok=True)

    def collect(self) -> Iterator[Metric]:
        about = "Events that were published, or refused for lack of room."
        yield by_label(CounterMetricFamily, "deepgbm_outbox_events", about, "outcome", self._outcomes)
        yield GaugeMetricFamily(
            "deepgbm_outbox_held", "Answered events that Kafka has not yet acknowledged.", self.held
        )


def _size(event: Event) -> int:
    return len(event.key) + len(event.value)
