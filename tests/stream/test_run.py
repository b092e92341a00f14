"""`deepgbm run` on Apache Kafka."""

import json
import time

import numpy as np
import pytest
from confluent_kafka.admin import NewPartitions
from confluent_kafka.cimpl import TopicPartition

from deepgbm.learner.learner import Learner
from deepgbm.learner.monitoring.status import status_of
from deepgbm.model.settings import OnlineSettings
from deepgbm.online import Predictor
from deepgbm.online.records.record import MAX_RECORD_BYTES
from deepgbm.store.directory import VersionStore
from scripts.harness import get, wait_until
from scripts.local_kafka import free_port
from support import answers, checksum, encoded, metrics, places, process, progress, refusal, sources, table


def test_a_backlog_gives_the_predictions_of_the_plain_learner(pipeline, broker, model, snapshot):
    topics, stream = pipeline(), table(10_000, seed=1)
    broker.send(topics.events, encoded(stream))
    flags = "--refit-every", 0, "--replay", 0, "--version-every-events", 3000, "--keep-versions", 2
    topics.finish(topics.start("run", model, *flags))
    learner = Learner(snapshot, changes=OnlineSettings(refit_every=0, replay=0))
    published = [answer["prediction"] for answer in answers(broker, topics.predictions)]
    np.testing.assert_allclose(published, process(learner, stream)[:, 0], atol=1e-4)
    store = VersionStore(model)
    assert [store.header(number).reason for number in store.numbers()] == ["bootstrap", "events", "shutdown"]


def test_replay_waits_for_the_end_of_a_backlog_and_is_reported(pipeline, broker, model):
    topics, port, count = pipeline(), free_port(), 24_576
    broker.send(topics.events, encoded(table(count, seed=1)))
    learner = topics.start("run", model, "--replay", 2, "--refit-every", 0, "--metrics-port", port)
    made_up_for = 2 * 2048
    learner.wait_for(lambda: metrics(port).get("deepgbm_replayed_rows_total", 0) >= made_up_for, "the replay")
    topics.finish(learner)
    done = progress(model)
    assert (done.replayed, done.outcomes["learned"]) == (made_up_for, count)
    assert status_of(VersionStore(model))["replay"]["text"].startswith("4,096 old rows, 0.2 for each learned event")


def test_a_quiet_topic_is_predicted_learned_versioned_and_measured(pipeline, broker, model):
    topics, port = pipeline(), free_port()
    flags = "--batch-wait", 0.1, "--version-every-seconds", 0.5, "--metrics-port", port, "--log-format", "json"
    learner = topics.start("run", model, *flags)
    producer = broker.producer()
    producer.produce(
        topics.events, b'{"x": 3, "label": 1, "new": 0}', b"k", headers={"traceparent": "t", "cookie": "c"}
    )
    producer.produce(topics.events, b'{"id": 17, "x": -3}')
    producer.flush()
    learner.wait_for(lambda: progress(model).outcomes.get("learned") == 1, "a timed version")
    first, second = broker.read(topics.predictions)
    assert (first.key(), first.headers()) == (b"k", [("traceparent", b"t")])
    source = {"topic": topics.events, "partition": 0, "offset": 0}
    assert json.loads(first.value()) == {
        "id": "k",
        "prediction": pytest.approx(1, abs=0.2),
        "model_version": 2,
        "source": source,
    }
    assert json.loads(second.value())["id"] == 17

    found = metrics(port)
    ones = "events_total learned", "events_total unlabelled", "updates_total", "unknown_keys_total", "ready"
    assert [found[f"deepgbm_{name}"] for name in ones] == [1] * 5
    assert found["deepgbm_rolling_log_loss live"] == pytest.approx(-np.log(json.loads(first.value())["prediction"]))
    frozen = Predictor(model, 1).predict([{"x": 3}])["prediction"][0]
    assert found["deepgbm_rolling_log_loss frozen"] == pytest.approx(-np.log(frozen))
    assert "deepgbm_rolling_auc live" not in found
    assert (found["deepgbm_prediction_latency_seconds_count"], found[f"deepgbm_lag_records {topics.events}"]) == (2, 0)
    assert [get(port, route)[0] for route in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    assert learner.stop() == 0
    [warning] = (entry for entry in map(json.loads, learner.log.splitlines()) if entry["level"] != "info")
    assert "the key 'new' is no column" in warning["message"]


def test_bad_records_go_to_dead_letters_and_all_good_ones_are_learned(pipeline, broker, model):
    kinds = {
        b'{"x": ': "broken JSON",
        b'{"city": "\xff"}': "UTF-8",
        b"[]": "not an object",
        b'{"x": "cheap"}': "'x'",
        b'{"city": [1]}': "'city'",
        b'{"z": 1}': "no key",
        b'{"x": 1, "label": "maybe"}': "'label'",
        b'{"x":' + b"[" * 5000 + b"]" * 5000 + b"}": "nested",
        b'{"city": "' + b"a" * 900_000 + b'"}': "larger than",
    }
    topics, values = pipeline(), encoded(table(400, seed=1))
    for index, bad in enumerate([*kinds, None] * 2):
        values.insert(index * 21, bad)
    broker.send(topics.events, values)
    topics.finish(topics.start("run", model))
    letters = list(broker.read(f"{topics.events}.dead-letters"))
    assert len(letters) == 2 * len(kinds)
    for letter in letters:
        notes = dict(letter.headers())
        original = values[int(notes["deepgbm-offset"])]
        assert letter.value() == original[:MAX_RECORD_BYTES] and kinds[original] in notes["deepgbm-reason"].decode()
        assert ("deepgbm-truncated-from-bytes" in notes) == (len(original) > MAX_RECORD_BYTES)
    outcomes = progress(model).outcomes
    assert [outcomes[name] for name in ("learned", "bad_label", "unusable", "tombstone")] == [400, 2, 16, 2]
    assert len(answers(broker, topics.predictions)) == 402


def test_compressed_and_transactional_records_are_read_and_aborted_ones_are_not(pipeline, broker, model):
    topics = pipeline()
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        broker.send(topics.events, encoded(table(100)), **{"compression.type": codec, "linger.ms": 100})
    producer = broker.producer(**{"transactional.id": topics.events})
    producer.init_transactions()
    for end in (producer.commit_transaction, producer.abort_transaction):
        producer.begin_transaction()
        producer.produce(topics.events, b'{"x": 1, "label": 1}')
        producer.flush()
        end()
    wait_until(lambda: broker.ends(topics.events) == [404], "the transactions' markers")
    topics.finish(topics.start("run", model))
    assert progress(model).learned_checksum == checksum((0, offset) for offset in range(401))


def test_start_applies_to_the_first_run_only_and_new_partitions_are_picked_up(pipeline, broker, model):
    topics = pipeline()
    broker.send(topics.events, encoded(table(10)))
    topics.start("run", model, "--start", "latest").kill()
    broker.send(topics.events, encoded(table(5)))
    learner = topics.start("run", model, "--start", "latest")
    broker.admin.create_partitions([NewPartitions(topics.events, 2)])[topics.events].result()
    wait_until(lambda: len(broker.ends(topics.events)) == 2, "the new partition")
    broker.send(topics.events, encoded(table(6)), partitions=2)
    topics.finish(learner)
    assert progress(model).learned_checksum == checksum([*((0, n) for n in range(10, 18)), (1, 0), (1, 1), (1, 2)])


@pytest.mark.slow
def test_lost_offsets_and_a_topic_made_anew_stop_it_until_the_gap_is_accepted(pipeline, broker, model):
    topics = pipeline()
    broker.send(topics.events, encoded(table(10)))
    topics.finish(topics.start("run", model))
    broker.send(topics.events, encoded(table(10)))
    [deletion] = broker.admin.delete_records([TopicPartition(topics.events, 0, 14)]).values()
    deletion.result()
    assert "deleted 4 unread offsets" in refusal("run", model, *topics.flags)

    learner = topics.start("run", model, "--accept-gap")
    topics.catch_up(learner)
    assert learner.stop() == 0 and progress(model).outcomes["learned"] == 16

    learner = topics.start("run", model)
    broker.admin.delete_topics([topics.events])[topics.events].result()
    wait_until(lambda: not broker.ends(topics.events), "the deletion")
    broker.topic(name=topics.events)
    broker.send(topics.events, encoded(table(30)))
    assert learner.popen.wait(60) == 1 and "--accept-gap" in learner.log.splitlines()[-1]
    topics.finish(topics.start("run", model, "--accept-gap"))
    assert progress(model).outcomes["learned"] == 46
    assert sources(answers(broker, topics.predictions))[-30:] == places(broker, topics.events)


def test_what_is_missing_is_named_in_one_line(pipeline, broker, model, tmp_path):
    flags = "--events", "absent", "--predictions", "unused"
    assert "no topic 'absent'" in refusal("run", model, "--broker", broker.address, *flags)
    assert "no model in" in refusal("run", tmp_path / "absent", "--broker", broker.address, *flags)
    unreachable = "--broker", f"127.0.0.1:{free_port()}", "--broker-timeout", 1
    assert "cannot reach Kafka" in refusal("run", model, *unreachable, *flags)


@pytest.mark.parametrize("backlog", [True, False], ids=["backlog", "live"])
def test_late_labels_join_the_same_pairs_from_a_backlog_as_live(pipeline, broker, model, backlog):
    topics, labels, producer = pipeline(3), broker.topic(2), broker.producer()
    flags = "--labels", labels, "--label-wait", 100, "--lateness", 2, "--version-every-seconds", 0.5
    learner = None if backlog else topics.start("run", model, *flags)
    for second in range(3000):
        at = 1_700_000_000_000 + second * 1000
        producer.produce(topics.events, b'{"id": %d, "x": 1}' % second, partition=second % 3, timestamp=at)
        for delay in (50, 150):  # an even event's label is in time, and an odd one's is not
            if second >= delay and (second - delay) % 2 == (delay == 150):
                producer.produce(
                    labels, b'{"id": %d, "label": 1}' % (second - delay), partition=second // 2 % 2, timestamp=at
                )
        if second % 500 == 0:
            producer.flush()
            time.sleep(0 if backlog else 0.2)
    producer.flush()
    learner = learner or topics.start("run", model, *flags)
    learner.wait_for(lambda: progress(model).outcomes.get("expired", 0) >= 1200, "the waits to end")
    topics.catch_up(learner, labels)
    topics.finish(learner)
    assert progress(model).learned_checksum == checksum((n % 3, n // 3) for n in range(0, 2950, 2))
    assert sorted(sources(answers(broker, topics.predictions))) == sorted(places(broker, topics.events))


def test_on_a_quiet_topic_the_wait_ends_in_the_default_label(pipeline, broker, model):
    topics = pipeline(2)
    flags = "--label-wait", 0.5, "--lateness", 0.2, "--default-label", "no", "--version-every-seconds", 0.5
    learner = topics.start("run", model, "--labels", broker.topic(), *flags)
    broker.send(topics.events, encoded(table(5).drop("label")))
    learner.wait_for(lambda: progress(model).label_outcomes["defaulted"] == 5, "the default labels")
    topics.finish(learner)
    assert progress(model).outcomes["learned"] == 5
