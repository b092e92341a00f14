"""Questions to the cluster, through kafka-python's admin client, with one-line errors."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from kafka import KafkaAdminClient, errors
from kafka.admin import ConfigResource
from kafka.protocol.consumer.offsets import OffsetSpec
from kafka.structs import OffsetAndMetadata, TopicPartition

from ...model.errors import DeepGBMError
from ..settings import KafkaSettings

log = logging.getLogger(__name__)
CONNECT_SECONDS = 8.0  # for a connection or a request: shorter reports a wrong address sooner, and fails a slow broker
_TIMEOUTS = errors.KafkaTimeoutError, errors.RequestTimedOutError
_DEFAULT_MESSAGE_BYTES = 2**20  # about a broker's default for max.message.bytes
_FEWEST_MESSAGE_BYTES = 2048  # a dead letter needs room for its notes, its reason and some of its record
Partition = tuple[str, int]
T = TypeVar("T")


class BrokerError(DeepGBMError):
    """The cluster could not be reached, or refused a request."""


@dataclass(frozen=True)
class TopicShape:
    id: str | None  # None from brokers before Kafka 2.8
    partitions: int
    replicas: int = -1
    leaderless: tuple[int, ...] = ()


@dataclass(frozen=True)
class TopicRules:
    """What a topic takes."""

    message_bytes: int = _DEFAULT_MESSAGE_BYTES
    compacted: bool = False

    @property
    def largest_batch(self) -> int:
        """In bytes. It leaves a margin, since a broker that compresses a batch may make it a little larger."""
        return self.message_bytes - self.message_bytes // 128 - 64

    @property
    def largest_record(self) -> int:
        """The most bytes in a record's key, value and headers together. It leaves room for the batch's header."""
        return self.largest_batch - 128


@contextmanager
def one_line_errors(settings: KafkaSettings, action: str) -> Iterator[None]:
    """Turn kafka-python's errors within the block into a `BrokerError` that says "cannot `action`"."""
    try:
        yield
    except errors.KafkaError as error:
        raise BrokerError(f"cannot {action} at {settings.broker}: {error}") from None


def connect(client: Any, settings: KafkaSettings, **options: Any) -> Any:
    """Make a kafka-python client of the class `client`, or raise a `BrokerError` that says why it cannot connect."""
    if settings.broker_version:
        options["api_version"] = tuple(map(int, settings.broker_version.split(".")))
    options |= settings.client_options(blocking=True)
    with _logged_failures() as failures:
        try:
            if provider := options.get("sasl_oauth_token_provider"):
                provider.token()  # the client would try again until its timeout
            timeout = 1000 * min(CONNECT_SECONDS, settings.broker_timeout)
            return client(bootstrap_timeout_ms=timeout, **options)
        except errors.KafkaError as error:
            cause = _likeliest_cause(failures or [error], settings)
            raise BrokerError(
                f"cannot reach Kafka at {settings.broker} ({cause}); check --broker and the TLS and SASL settings"
            ) from None


def _likeliest_cause(failures: Sequence[object], settings: KafkaSettings) -> object:
    """The last failure to connect that says more than that the broker hung up.

    A broker hangs up after it refuses a login, and kafka-python drops a refusal that it reads with the hang-up.
    """
    reasons = [failure for failure in failures if "socket disconnected" not in str(failure)]
    if reasons:
        return reasons[-1]
    if settings.sasl_mechanism:
        return "it hung up, as it does when authentication fails"
    return "it hung up"


@contextmanager
def _logged_failures() -> Iterator[list[object]]:
    """Gather the errors that kafka-python logs within the block.

    It raises only a timeout, and not why each try failed.
    """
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


def _shape_of(described: dict[str, Any]) -> TopicShape:
    """The shape in the brokers' description of a topic."""
    identity = str(described.get("topic_id") or "")
    partitions = described["partitions"]
    leaderless = [partition["partition_index"] for partition in partitions if partition["leader_id"] < 0]
    return TopicShape(
        id=identity if identity.strip("0-") else None,  # the UUID of all zeros stands for none
        partitions=len(partitions),
        replicas=min((len(partition["replica_nodes"]) for partition in partitions), default=-1),
        leaderless=tuple(sorted(leaderless)),
    )


class Cluster:
    def __init__(self, settings: KafkaSettings, patience: float | None = None) -> None:
        """`patience` is for how many seconds a request is tried again, by default --broker-timeout."""
        self._settings = settings
        self._patience = settings.broker_timeout if patience is None else patience
        self._admin = connect(KafkaAdminClient, settings, request_timeout_ms=int(1000 * CONNECT_SECONDS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._admin.close()

    def shapes(self, topics: Collection[str]) -> dict[str, TopicShape]:
        """Those of `topics` that exist. Asking never creates one."""
        with one_line_errors(self._settings, "describe topics"):
            described = self._patiently(lambda: self._described(topics))
        found = {}
        for topic in described:
            error = errors.for_code(topic["error_code"])
            if error is errors.NoError:
                found[topic["name"]] = _shape_of(topic)
            elif error is not errors.UnknownTopicOrPartitionError:
                raise BrokerError(f"cannot use the topic {topic['name']!r}: {error.__name__}")
        return found

    def _described(self, topics: Collection[str]) -> list[Any]:
        """The brokers' description of `topics`. It raises if one of them has an error that is worth another try."""
        described = self._admin.describe_topics(list(topics))
        for topic in described:
            error = errors.for_code(topic["error_code"])
            if error.retriable and error is not errors.UnknownTopicOrPartitionError:
                raise error(topic["name"])
        return described

    def require(self, topics: Collection[str]) -> dict[str, TopicShape]:
        """The shapes of `topics`. It raises if one is missing."""
        if not topics:  # the brokers would describe all
            return {}
        shapes = self.shapes(topics)
        for topic in topics:
            if topic not in shapes:
                raise DeepGBMError(f"there is no topic {topic!r} at {self._settings.broker}")
        return shapes

    def ensure(
        self, topic: str, like: TopicShape | None = None, configs: Mapping[str, str] | None = None
    ) -> TopicShape:
        """Create the topic if it is missing, in the shape of `like` or else by the brokers' defaults."""
        if shape := self.shapes([topic]).get(topic):
            return shape
        with one_line_errors(self._settings, f"create the missing topic {topic!r}"):
            try:
                partitions = like.partitions if like else -1  # -1 asks for the brokers' default
                replicas = like.replicas if like else -1
                replicas = self._settings.replication_factor or replicas
                options = {"num_partitions": partitions, "replication_factor": replicas, "configs": dict(configs or {})}
                self._admin.create_topics({topic: options})
                shape = self._patiently(lambda: self._appeared(topic))
                log.info("created the topic %r: %d partitions, %d replicas", topic, shape.partitions, shape.replicas)
                return shape
            except errors.TopicAlreadyExistsError:
                return self._patiently(lambda: self._appeared(topic))

    def _appeared(self, topic: str) -> TopicShape:
        """A new topic's shape. It raises a retriable error until the topic and all its leaders are known."""
        shape = self.shapes([topic]).get(topic)
        if not shape or shape.leaderless:
            raise errors.LeaderNotAvailableError()
        return shape

    def rules(self, topic: str) -> TopicRules:
        """What `topic` takes, by its configuration. If the brokers do not say, their defaults are assumed."""
        asked = [ConfigResource("topic", topic, ["max.message.bytes", "cleanup.policy"])]  # pyright: ignore[reportArgumentType]
        for _ in range(3):  # the broker that is asked may not have heard of a new topic
            with suppress(errors.KafkaError, KeyError):
                found = self._admin.describe_configs(asked, config_filter="all")["topic"][topic]
                limit = int(found["max.message.bytes"]["value"])
                policy = found["cleanup.policy"]["value"]
                if limit < _FEWEST_MESSAGE_BYTES:
                    raise DeepGBMError(f"max.message.bytes of {topic!r} is {limit}; it needs {_FEWEST_MESSAGE_BYTES}")
                return TopicRules(limit, "compact" in policy)
            time.sleep(0.1)
        if not self._settings.broker_version:
            log.warning("the brokers do not describe the configuration of %r; taking its limit to be 1 MiB", topic)
        return TopicRules()

    def offsets(self, partitions: Collection[Partition], where: str | float) -> dict[Partition, int]:
        """The `earliest` or `latest` offsets, or the first at or after a time in seconds."""
        spec = OffsetSpec[where.upper()] if isinstance(where, str) else int(where * 1000)
        with one_line_errors(self._settings, "read offsets"):
            asked = {TopicPartition(*partition): spec for partition in partitions}
            found = self._patiently(lambda: self._admin.list_partition_offsets(asked))
        offsets = {(partition.topic, partition.partition): answer.offset for partition, answer in found.items()}
        nothing_since = [partition for partition, offset in offsets.items() if offset < 0]
        if nothing_since:
            offsets |= self.offsets(nothing_since, "latest")
        return offsets

    def delete_records(self, offsets: Mapping[Partition, int]) -> None:
        """Delete each partition's records before its offset."""
        topics = ", ".join(sorted({repr(topic) for topic, _ in offsets}))
        with one_line_errors(self._settings, f"delete the records that have been read from {topics}"):
            before = {TopicPartition(*partition): offset for partition, offset in offsets.items()}
            self._patiently(lambda: self._admin.delete_records(before))

    def has_members(self, group: str) -> bool:
        with one_line_errors(self._settings, f"describe the group {group!r}"), suppress(errors.GroupIdNotFoundError):
            return bool(self._patiently(lambda: self._admin.describe_groups([group]))[group]["members"])
        return False

    def committed(self, group: str, partitions: Collection[Partition]) -> dict[Partition, int]:
        """The group's offset in each of `partitions` that has one."""
        return {partition: commit.offset for partition, commit in self.commits(group, partitions).items()}

    def commits(self, group: str, partitions: Collection[Partition]) -> dict[Partition, OffsetAndMetadata]:
        """As `committed`, with each commit's metadata."""
        with one_line_errors(self._settings, f"read the offsets of the group {group!r}"):
            asked = {group: [TopicPartition(*partition) for partition in partitions]}
            found = self._patiently(lambda: self._admin.list_group_offsets(asked))[group]
        return {
            (partition.topic, partition.partition): answer for partition, answer in found.items() if answer.offset >= 0
        }

    def rewind(self, group: str, offsets: Mapping[Partition, int]) -> None:
        """Set the group's offsets, also to earlier ones."""
        with one_line_errors(self._settings, f"reset the offsets of the group {group!r}"):
            wanted = {
                TopicPartition(*partition): OffsetAndMetadata(offset, "", -1) for partition, offset in offsets.items()
            }
            self._patiently(lambda: self._alter_offsets(group, wanted))

    def _alter_offsets(self, group: str, wanted: dict[TopicPartition, OffsetAndMetadata]) -> None:
        for error in self._admin.alter_group_offsets(group, wanted).values():
            if error is not errors.NoError:
                raise error

    def _patiently(self, request: Callable[[], T]) -> T:
        """Call `request`, and again after a timeout or a retriable error until the patience is over.

        A broker that has just started refuses requests for a while.
        """
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return request()
            except errors.KafkaError as error:
                if not (error.retriable or isinstance(error, _TIMEOUTS)) or time.monotonic() >= deadline:
                    raise
                time.sleep(0.2)
