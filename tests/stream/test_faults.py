import random
import signal
import time

import pytest

from benchmarks.chaos import chaos
from support import answers, checksum, encoded, places, progress, sources, table


def test_sigkill_loses_nothing_and_learns_nothing_twice(pipeline, broker, store):
    topics, pauses = pipeline(4), random.Random(0)
    flags = "--version-every-events", 2500
    for part in range(3):
        learner = topics.start("run", store.directory, *flags)
        before = sum(broker.ends(topics.predictions))
        broker.send(topics.events, encoded(table(12_000, seed=part)), partitions=4)
        learner.wait_for(lambda goal=before + 4000: sum(broker.ends(topics.predictions)) > goal, "predictions")
        time.sleep(pauses.uniform(0, 0.2))
        learner.kill()
    # Without new events, the last learner might seem to have caught up before it had begun to read.
    broker.send(topics.events, encoded(table(100, seed=3)), partitions=4)
    topics.finish(topics.start("run", store.directory, *flags))
    sent, saved = places(broker, topics.events), progress(store.directory)
    assert (saved.outcomes["learned"], saved.learned_checksum) == (36_100, checksum(sent))
    assert set(sources(answers(broker, topics.predictions))) == set(sent)


@pytest.mark.slow
def test_a_standby_takes_over_and_the_woken_learner_can_do_nothing(pipeline, broker, store):
    topics, flags = pipeline(2), ("--exactly-once", "--lease-seconds", 4)
    first = topics.start("run", store.directory, *flags)
    second = topics.start("run", store.directory, *flags, wait=False)
    second.wait_for_log("standby")
    broker.send(topics.events, encoded(table(5000)), partitions=2)
    first.signal(signal.SIGSTOP)
    second.wait_for_log("learning from")
    broker.send(topics.events, encoded(table(5000)), partitions=2)
    first.signal(signal.SIGCONT)
    assert first.popen.wait(60) == 1 and "Traceback" not in first.log
    topics.finish(second)
    sent = places(broker, topics.events)
    assert progress(store.directory).learned_checksum == checksum(sent)
    assert sorted(sources(answers(broker, topics.predictions))) == sorted(sent)


def test_chaos_with_every_kind_of_fault(own_kafka):
    verdict, kept = chaos(own_kafka, "--events=30000", "--faults=7")
    assert kept and verdict.events == 30_000, verdict


@pytest.mark.slow
def test_the_checker_catches_a_broken_learner(own_kafka):
    verdict, kept = chaos(own_kafka, "--events=20000", "--faults=2", "--kinds=kill_in_write", "--broken")
    assert not kept and verdict.lost and not verdict.checksum_matches and verdict.related_miscounted
