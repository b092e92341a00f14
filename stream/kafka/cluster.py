"""Questions to the cluster, through kafka-python's admin client, with one-line errors."""

import logging
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from kafka import KafkaAdminClient, errors
from kafka.protocol.consumer.offsets import OffsetSpec
from kafka.structs import OffsetAndMetadata, TopicPartition

from ...model.errors import DeepGBMError
from ..settings import KafkaSettings

log = logging.getLogger(__name__)
CONNECT_SECONDS = 8.0
_TIMEOUTS = errors.KafkaTimeoutError, errors.RequestTimedOutError
Partition = tuple[str, int]
T = TypeVar("T")


class BrokerError(DeepGBMError):
    """The cluster could not be reached, or refused a request."""


@dataclass(frozen=True)
class TopicShape:
    id: str | None  # None from brokers before Kafka 2.8
    partitions: int


@contextmanager
def one_line_errors(settings: KafkaSettings, action: str) -> Iterator[None]:
    try:
        yield
    except errors.KafkaError as error:
        raise BrokerError(f"cannot {action} at {settings.broker}: {error}") from None


def connect(client: Any, settings: KafkaSettings, **options: Any) -> Any:
    """A kafka-python client, or the reason why there is none."""
    if settings.broker_version:
        options["api_version"] = tuple(map(int, settings.broker_version.split(".")))
    with _logged_failures() as failures:
        try:
            timeout = 1000 * min(CONNECT_SECONDS, settings.broker_timeout)
            return client(**settings.client_options(), bootstrap_timeout_ms=timeout, **options)
        except errors.KafkaError as error:
            cause = _telling(failures or [error], settings)
            raise BrokerError(
                f"cannot reach Kafka at {settings.broker} ({cause}); check --broker and the TLS and SASL settings"
            ) from None


def _telling(failures: Sequence[object], settings: KafkaSettings) -> object:
    """A broker hangs up after it refuses a login, and kafka-python drops a refusal that it reads with the hang-up."""
    if reasons := [failure for failure in failures if "socket disconnected" not in str(failure)]:
        return reasons[-1]
    return "it hung up" + (", as it does when authentication fails" if settings.sasl_mechanism else "")


@contextmanager
def _logged_failures() -> Iterator[list[object]]:
    """kafka-python raises only a timeout. Why each attempt failed is in its log."""
    failures: list[object] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            raised = (argument for argument in record.args or () if isinstance(argument, Exception))
            failures.extend(error for error in raised if not isinstance(error, _TIMEOUTS))

    listener = Listener()
    logging.getLogger("kafka").addHandler(listener)
    try:
        yield failures
    finally:
        logging.getLogger("kafka").removeHandler(listener)


class Cluster:
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._admin = connect(KafkaAdminClient, settings, request_timeout_ms=int(1000 * CONNECT_SECONDS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._admin.close()

    def shapes(self, topics: Collection[str]) -> dict[str, TopicShape]:
        """Those of `topics` that exist. Asking never creates one."""
        with one_line_errors(self._settings, "describe topics"):
            described = self._admin.describe_topics(list(topics))
        found = {}
        for topic in described:
            error = errors.for_code(topic["error_code"])
            if error is errors.NoError:
                identity = str(topic.get("topic_id") or uuid.UUID(int=0))
                found[topic["name"]] = TopicShape(identity if identity.strip("0-") else None, len(topic["partitions"]))
            elif error is not errors.UnknownTopicOrPartitionError:
                raise BrokerError(f"cannot use the topic {topic['name']!r}: {error.__name__}")
        return found

    def require(self, topics: Collection[str]) -> dict[str, TopicShape]:
        shapes = self.shapes(topics)
        for topic in topics:
            if topic not in shapes:
                raise DeepGBMError(f"there is no topic {topic!r} at {self._settings.broker}")
        return shapes

    def ensure(self, topic: str, partitions: int = -1, configs: Mapping[str, str] | None = None) -> TopicShape:
        """Create the topic if it is missing. -1 partitions is the broker's default."""
        if shape := self.shapes([topic]).get(topic):
            return shape
        with one_line_errors(self._settings, f"create the missing topic {topic!r}"):
            try:
                options = {"num_partitions": partitions, "configs": dict(configs or {})}
                self._admin.create_topics({topic: options})
                log.info("created the topic %r", topic)
            except errors.TopicAlreadyExistsError:
                pass
            self._admin.wait_for_topics([topic])
        return self.require([topic])[topic]

    def offsets(self, partitions: Collection[Partition], where: str | float) -> dict[Partition, int]:
        """The `earliest` or `latest` offsets, or the first at or after a time in seconds."""
        spec = OffsetSpec[where.upper()] if isinstance(where, str) else int(where * 1000)
        with one_line_errors(self._settings, "read offsets"):
            asked = {TopicPartition(*partition): spec for partition in partitions}
            found = _patiently(lambda: self._admin.list_partition_offsets(asked))
        offsets = {(p.topic, p.partition): answer.offset for p, answer in found.items()}
        nothing_since = [partition for partition, offset in offsets.items() if offset < 0]
        return offsets | (self.offsets(nothing_since, "latest") if nothing_since else {})

    def committed(self, group: str, partitions: Collection[Partition]) -> dict[Partition, int]:
        with one_line_errors(self._settings, f"read the offsets of the group {group!r}"):
            asked = {group: [TopicPartition(*partition) for partition in partitions]}
            found = _patiently(lambda: self._admin.list_group_offsets(asked))[group]
        return {(p.topic, p.partition): answer.offset for p, answer in found.items() if answer.offset >= 0}

    def rewind(self, group: str, offsets: Mapping[Partition, int]) -> None:
        with one_line_errors(self._settings, f"reset the offsets of the group {group!r}"):
            wanted = {
                TopicPartition(*partition): OffsetAndMetadata(offset, "", -1) for partition, offset in offsets.items()
            }
            for error in _patiently(lambda: self._admin.alter_group_offsets(group, wanted)).values():
                if error is not errors.NoError:
                    raise error


def _patiently(request: Callable[[], T]) -> T:
    """A broker that has just started refuses requests for a while, with errors that it marks as passing."""
    deadline = time.monotonic() + 4 * CONNECT_SECONDS
    while True:
        try:
            return request()
        except errors.KafkaError as error:
            if not error.retriable or time.monotonic() > deadline:
                raise
            time.sleep(0.2)
