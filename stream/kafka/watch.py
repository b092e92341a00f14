"""Watches the cluster from a thread. The clients would wait for an absent broker for ever, in silence."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from ...model.errors import DeepGBMError
from ..monitoring.health import Health
from ..settings import KafkaSettings
from .cluster import BrokerError, Cluster, TopicShape
from .positions import made_anew

log = logging.getLogger(__name__)
_EVERY_SECONDS = 2.0  # between looks: shorter notices a fault sooner, and asks the brokers more often
_MISSES_UNTIL_DELETED = 5  # a broker that has just started may not know of a topic yet
Shapes = Mapping[str, TopicShape]


class Watch:
    def __init__(
        self,
        kafka: KafkaSettings,
        health: Health,
        inputs: Shapes,
        outputs: Shapes,
        on_growth: Callable[[dict[str, TopicShape]], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """`on_growth` is given the shapes of the inputs."""
        self._kafka = kafka
        self._health = health
        self._inputs = inputs.keys()
        self._shapes = {**inputs, **outputs}
        self._on_growth = on_growth
        self._on_error = on_error
        self._misses = 0
        self.reachable = True

    def start(self) -> None:
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:
            self._on_error(error)

    def _watch(self) -> None:
        """Look at the topics again and again, connecting anew after a failure.

        It raises after --broker-timeout of failures.
        """
        last_contact = time.monotonic()
        silence = f"Kafka at {self._kafka.broker} does not answer"
        while True:
            try:
                with Cluster(self._kafka, patience=_EVERY_SECONDS) as cluster:
                    while True:
                        with self._health.attempt("broker", silence):
                            shapes = cluster.shapes(self._shapes)
                        self._compare(shapes)
                        if not self.reachable:
                            log.info("Kafka at %s is back", self._kafka.broker)
                        self.reachable = True
                        last_contact = time.monotonic()
                        time.sleep(_EVERY_SECONDS)
            except BrokerError as error:
                self._health.note("broker", str(error), silence)
                if time.monotonic() - last_contact > self._kafka.broker_timeout:
                    raise BrokerError(f"gave up after --broker-timeout: {error}") from None
                if self.reachable:
                    log.warning("%s; waiting up to %g s for it", error, self._kafka.broker_timeout)
                self.reachable = False
                time.sleep(0.5)

    def _compare(self, shapes: Shapes) -> None:
        """Compare the topics' `shapes` with the known ones: raise if one is gone, and report lost leaders and new
        partitions.
        """
        missing = self._shapes.keys() - shapes.keys()
        self._misses = self._misses + 1 if missing else 0
        if self._misses >= _MISSES_UNTIL_DELETED:
            raise self._made_anew(min(missing))
        leaderless = [f"{topic}[{index}]" for topic, shape in shapes.items() for index in shape.leaderless]
        self._health.note("leader", f"there is no leader for {', '.join(leaderless[:8])}" if leaderless else None)
        for topic, shape in shapes.items():
            if shape.id != self._shapes[topic].id:
                raise self._made_anew(topic)
            if shape.partitions > self._shapes[topic].partitions:
                log.info("the topic %r now has %d partitions", topic, shape.partitions)
                self._shapes[topic] = shape
                self._on_growth({name: self._shapes[name] for name in self._inputs})

    def _made_anew(self, topic: str) -> DeepGBMError:
        """The error for a topic that was deleted or made anew, which differs for an input and an output."""
        if topic in self._inputs:
            return made_anew(topic)
        return DeepGBMError(
            f"the topic {topic!r} was deleted or made anew, with all that was published to it. The next run goes on"
        )
