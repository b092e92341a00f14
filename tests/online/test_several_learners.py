"""Several learners' sessions, with lists in the place of Kafka."""

import dataclasses
import itertools
import json
import math
import time
from collections import defaultdict

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.answer import Arrival
from deepgbm.learner.monitoring.status import LearnerNote
from deepgbm.learner.settings import JoinSettings
from deepgbm.learner.sources import Sources
from deepgbm.model.data.column_change import ColumnChange
from deepgbm.online.distributed.assignment import TO_ALL, Assignment
from deepgbm.online.distributed.changelog import Head, Restoration
from deepgbm.online.distributed.messages import Message
from deepgbm.online.distributed.pacing import LabelLead, Pacing
from deepgbm.online.distributed.partition_join import PartitionJoin
from deepgbm.online.distributed.sampling import Load, next_share, sampled
from deepgbm.online.distributed.session import JoinerSession, SharedSession
from deepgbm.online.distributed.splitting import merged, split
from deepgbm.online.forgetting import erasure_of
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.operations import carry_out
from deepgbm.online.records.record_batch import RecordBatch
from deepgbm.online.records.router import InputSettings
from deepgbm.store.log import Log
from deepgbm.store.log_files import tidied
from deepgbm.store.models import model_of
from deepgbm.store.requests import new_request
from deepgbm.store.version import Sharing
from support import Record, checksum, counts, rows_of, stored, table, trained

JOINS = 3
EPOCH = 7
INPUTS = [(topic, index) for topic in ("events", "labels") for index in range(JOINS)]
NOTE = LearnerNote(name="", partitions={}, lag={}, staleness=0)


class Group:
    """A learner for each partition, of which the first trains."""

    def __init__(self, version, share=1.0, **join):
        self.options = LearningOptions(join=JoinSettings(**{"label_wait": 100} | join), inputs=InputSettings("labels"))
        self.examples, self.repartition, self.changelog = [], defaultdict(list), defaultdict(list)
        first = SharedSession(version, self.options)
        for number, records in split(first.waiting_logs(), JOINS, EPOCH, 0):
            self.write_changelog(number, records)
        places = {"examples_offset": 0, "repartition_offsets": [0] * JOINS, "waiting": [0] * JOINS}
        first.begin_sharing(Sharing(epoch=EPOCH, group="", topic_ids={}, **places))
        first.sharing.sample_share = share
        self.version = stored(first.save(version.header, 2, "start"))
        self.sessions = [self.start(number) for number in range(JOINS)]

    def write_changelog(self, number, records):
        self.changelog[number] += [Record(value, key=key) for key, value in zip(*records, strict=True)]

    def restored(self, number):
        restoration = Restoration(EPOCH)
        restoration.read(RecordBatch.of(self.changelog[number]))
        return *restoration.logs(), restoration.head or Head()

    def start(self, number):
        """A learner that has only the latest version and the topics."""
        session = (JoinerSession if number else SharedSession)(self.version, self.options)
        self.read_examples(session)
        logs, lost, head = self.restored(number)
        assert not lost
        join = PartitionJoin(session.join_of, EPOCH, logs, head, session.sharing.repartition_offsets[number])
        session.work_on(Assignment({("events", number): 0, ("labels", number): 0}, {number: join}, INPUTS))
        return session

    def read_examples(self, session):
        for data in self.examples[session.sharing.examples_offset :]:
            session.take_message(Message.from_bytes(data))
        session.sharing.examples_offset = len(self.examples)

    def take(self, records, until, learners=range(JOINS)):
        for number in learners:
            session = self.sessions[number]
            session.take([record for record in records if record.partition == number], 2e9)
            session.assignment.read_until = session.assignment.labels_until = session.assignment.watermark = until
            self.end_round(session)

    def end_round(self, session):
        outgoing = session.end_round(NOTE, None, 20_000)
        for number, data in outgoing.messages:
            (self.examples if number == TO_ALL else self.repartition[number]).append(data)
        for number, records in outgoing.changelogs:
            self.write_changelog(number, records)

    def exchange(self):
        for number, session in enumerate(self.sessions):
            join = session.assignment.joins[number]
            unread = self.repartition[number][join.repartition_offset :]
            session.take_repartitioned(number, list(map(Message.from_bytes, unread)))
            join.repartition_offset += len(unread)
            session.run_joins(100)
            self.end_round(session)
        for session in self.sessions:
            self.read_examples(session)
            session.flush()
        return self.sessions[0].progress

    def ask(self, action, subject):
        """Have the trainer carry out a request, and the others go on from its version."""
        for session in self.sessions:
            self.end_round(session)
        current = self.sessions[0].save(self.version.header, self.version.header.version + 1, "request")
        self.version = stored(carry_out(new_request(action), current, subject))
        for number, earlier in enumerate(self.sessions):
            self.sessions[number] = type(earlier)(self.version, self.options)
            self.sessions[number].work_on(earlier.assignment)


def stream_of(frame, delays, recurring=10**9, seed=0):
    """An event each second and their labels, in time order and on random partitions. NaN is no label."""
    random, offsets, records = np.random.default_rng(seed), defaultdict(itertools.count), []
    timed = []
    for second, (row, delay) in enumerate(zip(frame.to_dicts(), np.broadcast_to(delays, len(frame)), strict=True)):
        name, label = f"e{second % recurring}", row.pop("label")
        timed.append((1000 + second, "events", row | {"id": name}))
        if not np.isnan(delay):
            timed.append((1000 + second + delay, "labels", {"id": name, "label": label}))
    for at, topic, fields in sorted(timed, key=lambda each: each[0]):
        partition = int(random.integers(JOINS))
        offset = next(offsets[topic, partition])
        records.append(Record(json.dumps(fields).encode(), offset, topic, int(1000 * at), partition))
    return records


def pieces(records, size):
    """With the time before which each has all the records."""
    for start in range(0, len(records), size):
        following = records[start + size : start + size + 1]
        yield records[start : start + size], following[0].timestamp / 1000 if following else 1e6


def alone(version, records, options):
    session = LearningSession(version, options)
    for piece, until in pieces(records, 20):
        session.take(piece, 2e9)
        session.advance(until)
    session.flush()
    return session.progress


def summary(progress):
    return counts(progress.outcomes), counts(progress.label_outcomes), progress.learned_checksum


@pytest.mark.parametrize("share", [1.0, 0.3])
@pytest.mark.parametrize("join", [{}, {"default_label": "0"}], ids=["plain", "default"])
def test_recurring_ids_on_any_partition_get_a_single_learners_pairs_through_restarts(snapshot, share, join):
    delays = np.where(np.arange(1500) % 7, 0.2, np.nan)
    records = stream_of(table(1500, seed=1), delays, recurring=30)
    group = Group(snapshot, share, lateness=0, label_wait=20, **join)
    for step, (piece, until) in enumerate(pieces(records, 200)):
        group.take(piece, until, learners=[step % JOINS])  # so that its labels come long before the others' events
        group.exchange()
        group.take(piece, until, learners=set(range(JOINS)) - {step % JOINS})
        if step % 2:
            group.version = stored(group.sessions[0].save(group.version.header, 3, "time"))
        group.sessions[step % JOINS] = group.start(step % JOINS)
    group.take([], 1e6)
    progress = group.exchange()
    assert summary(progress) == summary(alone(snapshot, records, group.options))
    assert progress.label_outcomes["joined"] == 1285 and not progress.waiting
    assert progress.unsampled == pytest.approx((1 - share) * progress.outcomes["learned"], abs=30)


def test_every_correction_counts_once_though_the_events_are_sampled(snapshot):
    records = stream_of(table(900, seed=1), 0.5)
    group = Group(snapshot, 0.3, label_wait=5000)
    group.take(records, 2000)
    group.exchange()
    flipped = stream_of(table(900, seed=1).with_columns(label=1 - pl.col("label")), 2000.5)
    group.take([record for record in flipped if record.topic == "labels"][:200], 5000)
    events = [(record.partition, record.offset) for record in records if record.topic == "events"]
    progress = group.exchange()
    assert (progress.learned_checksum, progress.corrected_checksum) == (checksum(events), checksum(events[:200]))


def test_waiting_events_go_from_one_learner_to_several_and_back(snapshot):
    records = stream_of(table(1200, seed=1), np.where(np.arange(1200) % 10, 400.5, np.nan))
    options = LearningOptions(join=JoinSettings(label_wait=500), inputs=InputSettings("labels"))
    (first, _), (second, until), (third, _) = pieces(records, len(records) // 3)
    single = LearningSession(snapshot, options)
    single.take(first, 2e9)
    group = Group(stored(single.save(snapshot.header, 2, "time")), label_wait=500)
    group.take(second, until)
    assert group.exchange().waiting > 400
    trainer = group.sessions[0]
    trainer.end_sharing(merged([group.restored(number)[0] for number in range(JOINS)]))
    single = LearningSession(stored(trainer.save(snapshot.header, 4, "start")), options)
    assert single.progress.waiting == group.sessions[0].progress.waiting
    single.take(third, 2e9)
    single.advance(1e6)
    single.flush()
    assert summary(single.progress) == summary(alone(snapshot, records, options))


def test_a_changelog_restores_the_same_after_compaction_and_shows_what_it_has_lost(snapshot):
    group = Group(snapshot, label_wait=20, grace=0)
    for piece, until in list(pieces(stream_of(table(900, seed=1), 10.5), 30))[:-2]:
        group.take(piece, until)
        group.exchange()
    whole = len(group.changelog[1])
    logs, _, _ = group.restored(1)
    latest = {record.key: record for record in group.changelog[1]}
    group.changelog[1] = [record for record in group.changelog[1] if latest[record.key] is record and record.value]
    compacted, lost, _ = group.restored(1)
    assert 5 < len(group.changelog[1]) < whole / 10 and not lost
    for name, log in logs.items():
        np.testing.assert_array_equal(log.alive.within(0, 10**4), compacted[name].alive.within(0, 10**4))
    del group.changelog[1][0]
    assert group.restored(1)[1] == 1


def test_an_erasure_and_new_columns_reach_the_events_that_wait_and_those_on_their_way(snapshot):
    frame = table(600, seed=1)
    records = stream_of(frame, 1000.5)
    group = Group(snapshot, label_wait=5000)
    group.take(records[:300], 1300)
    group.exchange()
    group.take(records[300:600], 1600)
    group.ask("forget", erasure_of({"city": ["c7"]}, [snapshot.header.origin.schema]))
    group.ask("columns", ColumnChange(drop=("y",)))
    group.take(records[600:], 3000)
    progress = group.exchange()
    erased = len(frame.filter(city="c7"))
    assert counts(progress.outcomes) == {"forgotten": erased, "learned": 600 - erased}
    group.sessions[0].drop_finished_erasures(INPUTS)
    assert not progress.sharing.erasures


def test_an_erasure_is_kept_until_the_trainer_has_read_the_earlier_messages(snapshot):
    group = Group(snapshot)
    group.ask("forget", erasure_of({"city": ["c7"]}, [snapshot.header.origin.schema]))
    group.exchange()
    trainer = SharedSession(group.version, group.options)
    trainer.work_on(Assignment(dict.fromkeys(INPUTS, 0), {}, INPUTS))
    group.end_round(trainer)
    trainer.drop_finished_erasures(INPUTS)
    assert trainer.sharing.erasures
    group.read_examples(trainer)
    trainer.drop_finished_erasures(INPUTS)
    assert not trainer.sharing.erasures


def test_a_burst_of_bad_records_is_counted_in_a_small_report(snapshot):
    group = Group(snapshot)
    group.take([Record(b"not JSON", offset, "events", 1000, 1) for offset in range(5000)], 1000)
    assert max(map(len, group.examples)) < 2000
    assert list(group.exchange().dead_letters.values()) == [5000]


def test_a_large_round_of_waiting_events_leaves_memory():
    log = Log("origin", None)
    log.append({"id": np.arange(300_000, dtype=np.uint64)})
    assert [type(chunk.words) for chunk in tidied(log.save()).chunks] == [np.memmap]


def test_the_joins_share_the_limit_on_waiting_events(snapshot):
    group = Group(snapshot, max_waiting=90, label_wait=5000)
    group.take(stream_of(table(600, seed=1), math.nan), 1600)
    assert group.exchange().waiting == 90


@pytest.mark.parametrize("share", [1.0, 0.2])
def test_every_learner_has_the_entities_of_all_events_and_labels(share):
    frame = table(2400).with_columns(at=1.7e9 + 60 * pl.int_range(2400))
    version = trained(frame[:1500], time="at", entity=["city"]).first_version()
    records = stream_of(frame[1500:], 30.5)
    group = Group(version, share)
    single = LearningSession(version, group.options)
    for piece, until in pieces(records, 100):
        group.take(piece, until)
        group.exchange()
        single.take(piece, 2e9)
    single.flush()
    question = rows_of(table(40, seed=5).with_columns(at=1.7e9 + 60 * 2400), version.header.origin.schema)

    def features(session):
        """But for those in seconds, which depend on the order of arrival."""
        found = session.observe(question, Arrival.CANDIDATE).remembered
        names = session.model.layout.features[-found.shape[1] :]
        return found[:, ["second" not in str(name.detail) for name in names]]

    for session in group.sessions:
        np.testing.assert_allclose(features(session), features(single), rtol=1e-3, atol=1e-4)


def test_a_label_is_not_used_before_a_learner_has_reached_its_time(snapshot):
    group = Group(snapshot)
    group.take(stream_of(table(300, seed=1), 0.5), 1400)
    for session in group.sessions:
        session.flush = lambda: None
    progress = group.exchange()
    group.sessions[0].learn_due(1100)
    assert progress.outcomes["learned"] + progress.pending == 100


def test_a_sample_keeps_the_rare_class_and_its_weights_keep_the_level(snapshot):
    model = model_of(snapshot)
    random = np.random.default_rng(0)
    chances = random.beta(0.2, 20, 200_000)
    logged = model.predict(rows_of(table(10), model.schema))[np.zeros(200_000, int)]
    logged = logged.replace(predictions=chances[:, None], labels=(random.random(200_000) < chances).astype(float))
    task = dataclasses.replace(model.task, rare_share=0.01, common_class=0)
    sample, kept = sampled(logged, Sources(np.arange(200_000) % 4, np.arange(200_000) // 4), task, 0.1)
    assert kept[logged.labels == 1].all() and 0.1 < kept.mean() < 0.14
    assert np.average(sample.labels, weights=sample.weights) == pytest.approx(logged.labels.mean(), rel=0.02)
    uniform, _ = sample.uniform_sample()
    assert len(uniform) == pytest.approx(20_000, rel=0.01)
    np.testing.assert_allclose(uniform.weights, 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("learned", "learners", "are_behind", "share"),
    [(10**6, 1, True, 1), (1000, 4, True, 1), (10**6, 4, False, 1), (10**6, 4, True, 0.5)],
)
def test_the_trainer_samples_only_where_it_holds_others_up(learned, learners, are_behind, share):
    assert next_share(1.0, Load(elapsed=1, working=1, training=0.5), learned, learners, are_behind) == share


def test_a_backlog_waits_for_the_slowest_learner_and_live_events_do_not():
    pacing = Pacing()
    pacing.slowest = 0
    for second in range(4):
        pacing.note_batch(600, second, lag=10**6)
    assert pacing.allowance() == 0
    pacing.slowest = 2
    assert pacing.allowance() > 0
    for _ in range(4):
        pacing.note_batch(600, time.time(), lag=1000)
    assert pacing.allowance() > 10**6


def test_labels_are_read_ahead_by_less_than_the_shortest_delay_and_never_live():
    lead = LabelLead()
    lead.note_delays(np.linspace(5000, 9000, 999))
    assert lead.seconds(0) == 0
    lead.note_delays(np.array([math.nan, 1000]))
    assert 0 < lead.seconds(0) < 1000 and lead.seconds(time.time()) == 0
