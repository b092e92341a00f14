"""Settings of the commands that talk to Kafka."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SecretStr, field_validator, model_validator

from ..model.durations import Duration
from ..model.settings import ONE_ON_EACH_LINE, Settings
from ..model.tls import client_context
from ..online.records.settings import Pairs, TokenUrl


def check_topic_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise ValueError("a topic's name is 1 to 249 letters, digits, dots, hyphens and underscores")
    return name


def _check_start(start: str) -> str:
    from ..model.data.values import epoch_seconds  # NumPy is too slow an import for --help

    if re.fullmatch(r"\d{8}", start):
        raise ValueError("write a date as 2027-01-31")
    if start not in ("earliest", "latest") and not epoch_seconds(start) >= 0:
        raise ValueError("give earliest, latest or a time since 1970")
    return start


def _check_format(name: str) -> str:
    from ..online.records.codecs import codec_named  # too slow an import for --help

    return codec_named(name).name


def _check_related(pairs: tuple[str, ...]) -> tuple[str, ...]:
    for pair in pairs:
        name, _, topic = pair.partition("=")
        if not (re.fullmatch(r"[\w-]+", name) and topic):
            raise ValueError("give NAME=TOPIC, where NAME is the related source's")
        check_topic_name(topic)
    topics = topics_by_name(pairs)
    if len(set(topics.values())) < len(pairs):
        raise ValueError("each related source has one name and one topic of its own")
    return pairs


def _as_pairs(given: Any) -> Any:
    """Also take one text, or a table of topics by name, as a settings file may have."""
    if isinstance(given, dict):
        return tuple(f"{name}={topic}" for name, topic in given.items())
    return (given,) if isinstance(given, str) else given


def topics_by_name(pairs: tuple[str, ...]) -> dict[str, str]:
    parts = (pair.partition("=") for pair in pairs)
    return {name: topic for name, _, topic in parts}


NamedTopics = Annotated[tuple[str, ...], BeforeValidator(_as_pairs), AfterValidator(_check_related), ONE_ON_EACH_LINE]
Topic = Annotated[str, AfterValidator(check_topic_name)]
Port = Annotated[int, Field(ge=1, le=65535)]
Start = Annotated[str, AfterValidator(_check_start)]


class KafkaSettings(Settings):
    """Kafka"""

    broker: str
    """HOST:PORT, or several separated by commas."""
    broker_timeout: Annotated[Duration, Field(gt=0)] = 300.0
    """How long a broker that was reached may be away before the command gives up."""
    broker_version: Annotated[str, Field(pattern=r"^\d+\.\d+$")] | None = None
    """Such as 2.3: speak that version's protocol, to a broker that cannot negotiate one."""
    replication_factor: PositiveInt | None = None
    """Of a topic that has to be created. By default that of the events' topic, or else the brokers' default."""
    tls: bool = False
    """Connect with TLS. Any of the next three settings implies it."""
    tls_ca: Path | None = None
    """PEM file of the authorities to trust, instead of the system's."""
    tls_certificate: Path | None = None
    """PEM file of this client's certificate."""
    tls_key: Path | None = None
    """PEM file of this client's key, if it is not in the certificate's file."""
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] | None = None
    """Log in with SASL. AWS_MSK_IAM uses AWS's own credentials, and implies --tls."""
    sasl_username: str | None = None
    """The SASL user, or the OAuth client's id."""
    sasl_password: SecretStr | None = None
    """Or the OAuth client's secret. Better given as DEEPGBM_SASL_PASSWORD: other users can see a command line."""
    sasl_token_url: TokenUrl | None = None
    """With OAUTHBEARER: the OAuth server's token endpoint."""
    sasl_scope: str | None = None
    """With OAUTHBEARER: the scope to ask for."""
    sasl_extensions: Pairs | None = None
    """With OAUTHBEARER: NAME=VALUE,NAME=VALUE for the brokers, such as Confluent Cloud's logicalCluster."""

    @field_validator("broker")
    @classmethod
    def _hosts_and_ports(cls, broker: str) -> str:
        addresses = [address.strip().removeprefix("kafka://") for address in broker.split(",")]
        for address in addresses:
            match = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address)
            if not match or int(match[2]) > 65535:
                raise ValueError("give HOST:PORT, or several separated by commas")
        return ",".join(addresses)

    @model_validator(mode="after")
    def _whole_login(self) -> Self:
        """Refuse settings for TLS and SASL that are incomplete, or that contradict each other."""
        login = (self.sasl_mechanism, self.sasl_username, self.sasl_password)
        if self.sasl_mechanism == "AWS_MSK_IAM":
            if self.sasl_username or self.sasl_password:
                raise ValueError("AWS_MSK_IAM takes AWS's credentials, and no --sasl-username or --sasl-password")
        elif any(login) and not all(login):
            raise ValueError("--sasl-mechanism, --sasl-username and --sasl-password go together")
        if self.sasl_mechanism == "OAUTHBEARER":
            if not self.sasl_token_url:
                raise ValueError("OAUTHBEARER needs --sasl-token-url")
        elif self.sasl_token_url or self.sasl_scope or self.sasl_extensions:
            raise ValueError("--sasl-token-url, --sasl-scope and --sasl-extensions need --sasl-mechanism OAUTHBEARER")
        if self.tls_key and not self.tls_certificate:
            raise ValueError("--tls-key needs --tls-certificate")
        implies_tls = self.tls_ca or self.tls_certificate or self.sasl_mechanism == "AWS_MSK_IAM"
        if implies_tls and "tls" in self.model_fields_set and not self.tls:
            raise ValueError("--no-tls contradicts --tls-ca, --tls-certificate and AWS_MSK_IAM; leave one side out")
        return self

    def client_options(self, blocking: bool = False) -> dict[str, Any]:
        """The options that connect and log in: for aiokafka, or with `blocking` for kafka-python."""
        tls = self.tls or self.tls_ca or self.tls_certificate or self.sasl_mechanism == "AWS_MSK_IAM"
        options: dict[str, Any] = {
            "bootstrap_servers": self.broker.split(","),
            "client_id": "deepgbm",
            "security_protocol": ("SASL_" if self.sasl_mechanism else "") + ("SSL" if tls else "PLAINTEXT"),
        }
        if tls:
            options["ssl_context"] = client_context(self.tls_ca, self.tls_certificate, self.tls_key)
        if self.sasl_mechanism in ("OAUTHBEARER", "AWS_MSK_IAM"):
            from .kafka.tokens import AsyncProvider, BlockingProvider, tokens_for  # too slow an import for --help

            options["sasl_mechanism"] = "OAUTHBEARER"
            provider = BlockingProvider if blocking else AsyncProvider
            options["sasl_oauth_token_provider"] = provider(tokens_for(self))
        elif self.sasl_password:
            options["sasl_mechanism"] = self.sasl_mechanism
            options["sasl_plain_username"] = self.sasl_username
            options["sasl_plain_password"] = self.sasl_password.get_secret_value()
        return options


class ProcessSettings(Settings):
    """What every command that runs until it is stopped shares."""

    metrics_port: Port | None = None
    """Serve /metrics, /healthz, /readyz and /livez on this port."""
    metrics_host: str = "127.0.0.1"
    """The address that those routes listen on."""
    model_name: Annotated[str, Field(min_length=1)] | None = None
    """Give every metric this as its label `model_name`, to tell several models apart."""
    stall_seconds: Annotated[Duration, Field(ge=1)] = 30.0
    """How long Kafka or the model directory may hold up the work before /healthz answers 503."""
    stop_seconds: Annotated[Duration, Field(gt=0)] = 25.0
    """How long it may take to finish after SIGTERM. Keep it below the deployment's grace period."""
    log_format: Literal["text", "json"] = "text"
    """json writes one object on each line."""
    related: NamedTopics = ()
    """NAME=TOPIC: the topic of a related source that the model was bootstrapped with. Repeatable."""

    @property
    def related_topics(self) -> dict[str, str]:
        """By their sources' names."""
        return topics_by_name(self.related)


class ServiceSettings(ProcessSettings):
    """What a learner and a scorer share."""

    events: Topic
    """The topic of events."""
    labels: Topic | None = None
    """The topic of late labels, which a learner joins to events by the model's id column."""
    predictions: Topic | None = None
    """The topic for predictions. It is created if it is missing."""
    predictions_format: Annotated[str, AfterValidator(_check_format)] = "json"
    """json; or avro, protobuf or json-schema, which need --schema-registry."""
    dead_letters: Topic | None = None
    """The topic for unusable records. By default EVENTS.dead-letters, or EVENTS.scorer-dead-letters for a scorer."""
    start: Start = "earliest"
    """Where a first run begins: earliest, latest, or an ISO 8601 or Unix time."""
    group: str | None = None
    """The consumer group that records what has been published. By default it comes from the model's id."""
    accept_gap: bool = False
    """Go on if retention has deleted unread records, a topic was made anew, or records are damaged on disk."""

    _DEAD_LETTER_SUFFIX: ClassVar[str] = "dead-letters"

    @property
    def dead_letter_topic(self) -> str:
        stem = self.events[:229]  # with the longest suffix, it fills the 249 characters that a topic's name may have
        return self.dead_letters or f"{stem}.{self._DEAD_LETTER_SUFFIX}"

    @property
    def input_topics(self) -> list[str]:
        return [self.events]

    @property
    def output_topics(self) -> list[str]:
        return [*filter(None, [self.predictions]), self.dead_letter_topic]

    @model_validator(mode="after")
    def _distinct_topics(self) -> Self:
        topics = [*self.input_topics, *self.related_topics.values(), *self.output_topics]
        if len(set(topics)) < len(topics):
            raise ValueError(
                "events, labels, related sources, predictions and dead letters each need a topic of their own"
            )
        return self


class RunSettings(ServiceSettings):
    """Topics, monitoring and versions"""

    publish: bool = True
    """--no-publish only learns, and leaves the predictions to scorers."""
    distributed: bool = False
    """Share the partitions with every other learner that has this flag. Without it, a second learner is a standby."""
    exactly_once: bool = False
    """Publish predictions, dead letters and offsets in Kafka transactions."""
    version_every_events: PositiveInt = 250_000
    """Write a version after this many records. For one learner, 5000 with --no-publish or 50,000 with --labels."""
    version_every_seconds: Annotated[Duration, Field(gt=0)] = 60.0
    """Write a version after this long, if anything has happened."""
    delta_seconds: Annotated[Duration, Field(ge=0)] = 0.0
    """Pass what was learned on to scorers this often, between versions. 0 is never. With several processes it is 1."""
    keep_versions: Annotated[int, Field(ge=2)] = 10
    """How many of the latest versions pruning leaves, beside the first, the pinned, the promoted and a replaced one."""
    lease_seconds: Annotated[Duration, Field(ge=1)] = 10.0
    """How long this learner may be silent before a standby takes over."""

    @property
    def input_topics(self) -> list[str]:
        return list(dict.fromkeys([self.events, self.labels or self.events]))

    @model_validator(mode="before")
    @classmethod
    def _somewhere_to_publish(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Require a topic for predictions unless none are published, and fill in each mode's defaults."""
        if values.get("distributed"):
            values = {"version_every_events": 250_000, "delta_seconds": 1.0} | values
        if values.get("publish") is False:
            # One settings file may also serve the scorers, and name their topic.
            return {"version_every_events": 5000, "delta_seconds": 1.0} | values | {"predictions": None}
        if "events" in values and not values.get("predictions"):
            raise ValueError("--predictions is required, unless --no-publish is given")
        if values.get("labels"):  # waiting events leave memory with a version
            return {"version_every_events": 50_000} | values
        return values

    @model_validator(mode="after")
    def _learners_share_a_model(self) -> Self:
        if self.distributed and not self.delta_seconds:
            raise ValueError("--distributed needs deltas, so --delta-seconds cannot be 0")
        return self


class CaptureSettings(Settings):
    """Capturing"""

    events: Topic
    """The topic of events."""
    labels: Topic | None = None
    """The topic of late labels. It needs --id and --label."""
    out: Path
    """The Parquet file to write."""
    rows: PositiveInt | None = None
    """Stop after this many events. By default at the topic's present end."""
    start: Start = "earliest"
    """earliest, or an ISO 8601 or Unix time."""
    id: str | None = None
    """The column that names an event. A record without it has its key there."""
    label: str | None = None
    """The label's column."""
    related: NamedTopics = ()
    """NAME=TOPIC: also save a related topic, beside --out with NAME before its suffix. Repeatable."""


class ScoreSettings(ServiceSettings):
    """Topics and monitoring"""

    predictions: Topic  # pyright: ignore[reportIncompatibleVariableOverride, reportGeneralTypeIssues]
    """The topic for predictions. It is created if it is missing."""
    reload_seconds: Annotated[Duration, Field(gt=0)] = 1.0
    """How often to look for a newly promoted version."""

    _DEAD_LETTER_SUFFIX: ClassVar[str] = "scorer-dead-letters"
