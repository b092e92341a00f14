"""Keeps the server's events on disk from before their answers leave until Kafka has acknowledged them."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
_GATHER_SECONDS = 0.05
_RETRY_SECONDS = 1.0
_LOOK_SECONDS = 5.0  # between two looks for files that other servers have left


def _default_directory() -> Path:
    """Not the model directory, which may be remote or read-only, or be replaced with events in it."""
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "deepgbm", "outbox")
    except RuntimeError:
        raise DeepGBMError("this user has no home folder to keep events in; give --outbox-dir") from None


class Outbox:
    def __init__(self, kafka: KafkaSettings, topic: str, settings: ServeSettings, model: str, health: Health) -> None:
        """`model` is the model directory."""
        self._kafka, self._topic, self._health = kafka, topic, health
        self._capacity, self._rules = settings.outbox_megabytes * 2**20, {topic: TopicRules()}
        path = (settings.outbox_dir or _default_directory()).absolute() / topic
        self._folder = OutboxFolder(path, kafka.broker, model if "://" in model else str(Path(model).absolute()))
        self._files: list[OutboxFile] = []  # oldest first
        self._group: list[tuple[bytes, int, asyncio.Future[None]]] = []  # entries and counts that wait for a commit
        self._committing: asyncio.Task[None] | None = None
        self._writer = ThreadPoolExecutor(1, "outbox")  # its own, so that a hung model directory cannot occupy it
        self.held = self._bytes = 0
        self._outcomes = {"published": 0, "refused": 0}
        self._filled, self._refusing, self._topic_too_small = asyncio.Event(), False, False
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
        """Returns once all of the events are synced to disk. If it raises `RefusalError`, none is kept."""
        now, largest = int(time.time() * 1000), self._rules[self._topic].largest_record
        events = [Event(now, key, value) for key, value in zip(keys, values, strict=True)]
        if max(map(_size, events)) > largest:
            raise RefusalError(413, f"an event is larger than the {largest:,} bytes that {self._topic!r} takes")
        if len(data := entry(events)) > self._capacity:
            raise RefusalError(413, "the events are larger than the whole outbox; see --outbox-megabytes")
        if self._bytes + len(data) > self._capacity:
            raise self._refusal(len(events), "the outbox is full until Kafka takes events; see --outbox-megabytes")
        self._bytes += len(data)
        self._group.append((data, len(events), synced := asyncio.get_running_loop().create_future()))
        self._committing = self._committing or asyncio.create_task(self._commit())
        await asyncio.shield(synced)

    def _refusal(self, events: int, reason: str) -> RefusalError:
        if not self._refusing:
            log.error("refusing requests: %s (%s)", reason, self.path)
        self._refusing = True
        self._outcomes["refused"] += events
        return RefusalError(503, reason)

    async def _commit(self) -> None:
        """The requests that come during one sync share the next."""
        while group := self._group:
            self._group, data = [], b"".join(data for data, _, _ in group)
            try:
                with self._health.attempt("store", f"the outbox {self.path} does not take events"):
                    file = await asyncio.get_running_loop().run_in_executor(self._writer, self._write, data)
            except OSError as error:
                self._bytes -= len(data)
                for _, count, synced in group:
                    synced.set_exception(self._refusal(count, f"the outbox cannot be written: {error.strerror}"))
            else:
                if file is not self._newest:
                    self._files.append(file)
                    self._newest = file
                for _, count, synced in group:
                    self.held += count
                    synced.set_result(None)
            self._filled.set()
        self._committing = None

    def _write(self, entries: bytes) -> OutboxFile:
        if self._newest.sealed:
            return self._folder.create(entries)
        self._newest.append(entries)
        return self._newest

    def _adopt(self, left: list[tuple[OutboxFile, int]]) -> None:
        self._files[:0] = [file for file, _ in left]
        self._bytes += sum(file.end - file.start for file, _ in left)
        self.held += (count := sum(count for _, count in left))
        if count and not self._topic_too_small:
            log.info("publishing %d events that were left in %s", count, self.path)
        if left:
            self._filled.set()

    async def adopt_left_files(self) -> None:
        """A server that is killed may never be started again."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                self._adopt(await asyncio.to_thread(self._folder.take_left, starting=False))
            except OSError as error:
                log.warning("cannot read %s: %s", self.path, error.strerror)
            if not self.held:  # another server may have published those that were too large
                self._health.note("publish", None, self._topic)

    async def publish(self) -> None:
        """It never gives up, since the answers must go on."""
        complaint, silence = "", f"events cannot be published to {self._topic!r}"
        while True:
            publisher = None
            try:
                with self._health.attempt("broker", silence):
                    await asyncio.to_thread(self._read_rules)
                    publisher = Publisher(self._kafka, self._rules, self._health)
                    await publisher.start()
                log.info("publishing events to %r", self._topic)
                while True:
                    if file := next((f for f in self._files if f.sealed or f.start < f.end), None):
                        await self._publish_some(publisher, file)
                        complaint = ""
                    else:
                        self._filled.clear()
                        await self._filled.wait()
                    if self._bytes < 2**16:
                        await asyncio.sleep(_GATHER_SECONDS)
            except (DeepGBMError, KafkaError, OSError) as error:
                self._health.note("broker", f"{silence}: {error}", silence)
                if str(error) != complaint:
                    log.warning("%s: %s; holding them", silence, complaint := str(error))
                if publisher:
                    await publisher.abandon()
            await asyncio.sleep(_RETRY_SECONDS)

    def _read_rules(self) -> None:
        with Cluster(self._kafka, patience=_RETRY_SECONDS) as cluster:
            cluster.ensure(self._topic)
            self._rules[self._topic] = cluster.rules(self._topic)

    async def _publish_some(self, publisher: Publisher, file: OutboxFile) -> None:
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
        if doubted := max(map(_size, events)) > self._rules[self._topic].largest_record:
            await asyncio.to_thread(self._read_rules)  # the limit may have been raised
        times, keys, values = map(list, zip(*events, strict=True))
        messages = Outgoing(key_hashes(keys).tolist(), keys, values)
        too_large = (await publisher.send(self._topic, messages, times)).too_large
        await publisher.acknowledged()
        if too_large:  # answered before the topic's limit was known; left in a file, they are tried again
            (await asyncio.to_thread(self._folder.create, entry([events[place] for place in too_large]))).close()
        if doubted:
            text = f"events in {self.path} wait until max.message.bytes of {self._topic!r} is raised"
            self._topic_too_small = bool(too_large)
            self._health.note("publish", text if too_large else None, self._topic)
        self._outcomes["published"] += len(events) - len(too_large)

    async def drain(self) -> None:
        """When no more requests come."""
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
