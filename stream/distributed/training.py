"""The half of a distributed learner that waits for the lease, and then trains the model and writes its versions."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable

from ...learner.monitoring.status import LearnerNote
from ...online.distributed.messages import TrainerNote
from ...online.distributed.peers import Peers
from ...online.distributed.sampling import Load, next_share
from ...online.distributed.session import SharedSession
from ...store.version import Sharing
from ..kafka.cluster import Cluster, TopicShape
from ..writing import WritingAgent
from .fencing import fence_off
from .handover import hand_over
from .topics import InnerTopics, delete_before

log = logging.getLogger(__name__)
_SHARE_SECONDS = 1.0  # over which the time for training is measured, before the sample's share changes
_DELETE_SECONDS = 60.0  # between deletions of the records that have been learned


class TrainingAgent(WritingAgent):
    session_class = SharedSession
    _topics: InnerTopics
    _peers: Peers
    _has_claimed = False  # then `_session` is the trainer's, and its version is shared

    @property
    def _trainer(self) -> SharedSession:
        assert isinstance(self._session, SharedSession)
        return self._session

    def _settle(self) -> Awaitable[None]:
        """End the open round. Done when every round that the trainer has learned has committed."""
        raise NotImplementedError

    def _goes_on_with(self, sharing: Sharing) -> bool:
        """Whether an epoch is for this learner's group and topics."""
        shapes = {**self.inputs, **self.inner_topics}
        return sharing.group == self.group and sharing.topic_ids == {topic: shape.id for topic, shape in shapes.items()}

    def _group_to_outwait(self, sharing: Sharing | None) -> str | None:
        """Before the first epoch, the group's members can only be learners of an older release."""
        return super()._group_to_outwait(sharing) if sharing else self.group

    async def _become_trainer(self) -> None:
        """Wait for the lease. If a single learner had the model, hand its waiting events over to the joins."""
        await self._claim()
        session = self._trainer
        is_new_epoch = session.progress.sharing is None
        if is_new_epoch:
            if self._settings.exactly_once:  # a single learner may have left a transaction open
                await fence_off(self.kafka, self.health, [self._transactions])
            joins = self.inputs[self._settings.events].partitions
            self._topics.require_partitions(self.inner_topics, joins)
            handing_over = hand_over(session, self.kafka, self.group, {**self.inputs, **self.inner_topics}, joins)
            await asyncio.to_thread(asyncio.run, handing_over)
        self._begin_writing(self._settle)
        while self._fence.saved.progress.sharing is None:
            await asyncio.sleep(1 if self._checkpointer.failed_writes else 0)
            self._checkpointer.start("start", time.monotonic())
            await self._checkpointer.wait()
        self._measured_from = time.monotonic(), time.thread_time()
        self._has_claimed = True
        self.spawn(self._delete_what_is_learned())
        log.info("this learner is the trainer")

    def _trainer_note(self) -> TrainerNote:
        session = self._trainer
        saved = self._fence.saved
        writer, step = self._writer.delta_position
        return TrainerNote(
            version=session.version,
            delta_writer=writer,
            delta_step=step,
            sample_share=session.sharing.sample_share,
            rollbacks=saved.progress.rollbacks,
            stand_in=saved.last_promoted if session.prefers_last_good else None,
            only_class=session.progress.join.only_class,
        )

    async def _train(self, now: float) -> None:
        """After some work: adapt the sample, attend to a request, and start what is due to be recorded."""
        session = self._trainer
        if now - self._measured_from[0] >= _SHARE_SECONDS:
            self._adapt_sample(now)
        session.drop_finished_erasures(session.assignment.inputs)
        examples = session.examples_taken
        session.examples_taken = 0
        if self._subject and self._fence.request:  # it may be carried out now, and its session begins a new round
            await self._settle()
        await self._after_records(examples, now)
        if self._session is not session:
            await self._checkpointer.wait()  # the others must find the version before they hear of it
        elif session.progress.rollbacks > self._fence.saved.progress.rollbacks and self._checkpointer.is_ready(now):
            self._checkpointer.start("time", now)  # from which the others take their entities' labels again

    def _adapt_sample(self, now: float) -> None:
        session = self._trainer
        began, worked = self._measured_from
        self._measured_from = now, time.thread_time()
        load = Load(now - began, time.thread_time() - worked, session.training_seconds)
        session.training_seconds = 0.0
        learners = max(len(self._peers.learners), 1)
        learned = session.progress.outcomes["learned"]
        sharing = session.sharing
        sharing.sample_share = next_share(sharing.sample_share, load, learned, learners, self._peers.are_behind)

    async def _delete_what_is_learned(self) -> None:
        """Delete the records that no kept version needs, for as long as the brokers allow it."""
        saved: deque[Sharing] = deque(maxlen=self._settings.keep_versions)

        def delete(oldest: Sharing, latest: Sharing) -> bool:
            offsets = {(self._topics.repartition, number): at for number, at in enumerate(latest.repartition_offsets)}
            with Cluster(self.kafka) as cluster:
                return delete_before(cluster, offsets | {(self._topics.examples, 0): oldest.examples_offset})

        while True:
            sharing = self._fence.saved.progress.sharing
            if sharing and not (saved and saved[-1] is sharing):
                saved.append(sharing)
                if len(saved) > 1 and not await asyncio.to_thread(delete, saved[0], sharing):
                    return
            await asyncio.sleep(_DELETE_SECONDS)

    def note_growth(self, shapes: dict[str, TopicShape]) -> None:
        self.inputs = {topic: shapes[topic] for topic in self.inputs}  # the group gives out new partitions by itself

    def _lags(self) -> tuple[dict[str, int], list[LearnerNote]]:
        """Each topic's lag, summed over all learners, and the learners' latest notes."""
        learners = self._peers.learners
        return {topic: sum(learner.lag.get(topic, 0) for learner in learners) for topic in self.inputs}, learners
