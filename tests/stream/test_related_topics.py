"""Related topics, with real Kafka: the features are those of a table's replay, whatever reads them and however."""

import functools
import itertools
import json
import time

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import TableReader
from deepgbm.learner.monitoring.status import status_of
from deepgbm.model.features.related.related_features import RelatedFeatures
from deepgbm.online.requests import submit
from deepgbm.store.directory import VersionStore
from deepgbm.store.models import model_of
from deepgbm.store.requests import new_request
from scripts.harness import DEEPGBM, get, post
from scripts.local_kafka import free_port
from scripts.serializers import schema_of, serializer
from support import answers, counts, deepgbm, metrics, progress, refusal, rows_of, trained

START = 1_700_000_000
END_OF_TABLES = START + 3000


def shop(seed=0):
    """Times are whole seconds, so that many are equal. A user buys what is cheap, and after a view."""
    random = np.random.default_rng(seed)

    def table(count, **columns):
        return pl.DataFrame({"at": START + np.sort(random.integers(1, 4000, count))} | columns)

    views = table(24_000, user=random.integers(300, size=24_000), seconds=random.integers(50, size=24_000))
    snapshot = pl.DataFrame({"at": START, "item": range(40), "price": random.integers(100, size=40)})
    prices = table(200, item=random.integers(40, size=200), price=random.integers(100, size=200))
    products = pl.concat([snapshot, prices], how="vertical_relaxed").unique(["at", "item"], maintain_order=True)
    events = table(4000, user=random.integers(300, size=4000), item=random.integers(40, size=4000))
    joined = events.join_asof(products, on="at", by="item", check_sortedness=False)
    joined = joined.join_asof(views, on="at", by="user", check_sortedness=False)
    label = (joined["price"] / 100 - joined["seconds"].fill_null(0) / 50 + random.normal(0, 0.1, 4000) < 0).cast(int)
    return events.with_columns(id=pl.int_range(4000), label=label), {"views": views, "products": products}


EVENTS, RELATED = shop()
LATER = EVENTS.filter(pl.col("at") > END_OF_TABLES).drop("label")  # so that the model stays as it is
SETTINGS = {"time": "at", "categorical": ["user", "item"], "memory": False}


@functools.cache
def first_version():
    tables = {name: table.filter(pl.col("at") <= END_OF_TABLES) for name, table in RELATED.items()}
    version = trained(EVENTS.filter(pl.col("at") <= END_OF_TABLES), related=tables, **SETTINGS).first_version()
    assert {source.name: source.is_lookup for source in version.header.origin.schema.related} == {
        "products": True,
        "views": False,
    }
    return version


@functools.cache
def replayed():
    """The later events' rows, with the features that the whole tables give them."""
    schema = first_version().header.origin.schema
    features = RelatedFeatures.restore(schema, {})
    for source in schema.related:
        features.sources[source.name].add(rows_of(RELATED[source.name], source.schema))
    return features.observe(rows_of(LATER, schema))


def expected_predictions():
    return model_of(first_version()).for_serving().predictions(replayed())[:, 0]


class Shop:
    """A model, and its three topics. The related ones hold the bootstrap's rows too."""

    def __init__(self, broker, topics, directory):
        self.broker, self.topics, self.model = broker, topics, str(directory)
        VersionStore(directory).write(first_version())
        self.names = {"views": broker.topic(3), "products": broker.topic(2, cleanup_policy="compact")}
        self.flags = [part for name, topic in self.names.items() for part in ("--related", f"{name}={topic}")]
        self._producer = broker.producer()

    def send(self, topic, row, key=None, at=None):
        value = row if row is None or isinstance(row, bytes) else json.dumps(row).encode()
        self._producer.produce(
            topic, value, None if key is None else str(key), timestamp=int(1000 * (at or time.time()))
        )

    def send_related(self, after=0, until=np.inf):
        for row in RELATED["views"].filter(pl.col("at").is_between(after, until, "right")).to_dicts():
            self.send(self.names["views"], row, row["user"], row["at"])
        for row in RELATED["products"].filter(pl.col("at").is_between(after, until, "right")).to_dicts():
            self.send(self.names["products"], {"before": None, "after": row, "op": "u"}, row["item"], row["at"])
        self.flush()

    def send_events(self, after=0, until=np.inf, events=LATER, key=None):
        """With one `key` they come in order, also to a learner that reads each at once."""
        for row in events.filter(pl.col("at").is_between(after, until, "right")).to_dicts():
            self.send(self.topics.events, row, key or row["id"], row["at"])
        self.flush()

    def flush(self):
        assert not self._producer.flush(60)

    def start(self, command, *flags):
        return self.topics.start(command, self.model, *self.flags, *flags)

    def predictions(self, process, count=LATER.height):
        process.wait_for(lambda: len(answers(self.broker, self.topics.predictions)) >= count, "the predictions")
        by_id = {answer["id"]: answer["prediction"] for answer in answers(self.broker, self.topics.predictions)}
        return [by_id[name] for name in sorted(by_id)]


@pytest.fixture
def topics(broker, pipeline, tmp_path):
    return Shop(broker, pipeline(2), tmp_path / "model")


def pin(directory):
    """A learner's own predictions then are the first version's."""
    submit(VersionStore(directory), new_request("pin", 1))


@pytest.mark.parametrize("command", ["run", pytest.param("score", marks=pytest.mark.slow)])
def test_a_backlog_gives_the_predictions_of_the_tables_replay(topics, command):
    pin(topics.model)
    topics.send_related()
    topics.send_events()
    assert np.std(expected_predictions()) > 0.2
    np.testing.assert_allclose(topics.predictions(topics.start(command)), expected_predictions(), atol=1e-5)


@pytest.mark.slow
def test_so_do_two_learners(topics):
    pin(topics.model)
    trainer = topics.start("run", "--distributed", "--version-every-seconds", 1)
    topics.start("run", "--distributed").wait_for_log("learning partitions")
    topics.send(topics.names["views"], b"{", at=START)
    topics.send_related()
    time.sleep(3)  # live, an event sees the records that have come
    topics.send_events()
    np.testing.assert_allclose(topics.predictions(trainer), expected_predictions(), atol=1e-5)
    trainer.wait_for(lambda: progress(topics.model).dead_letters, "the dead letter")
    assert len(list(topics.broker.read(f"{topics.topics.events}.dead-letters"))) == 1


@pytest.mark.slow
def test_so_does_a_live_run_that_is_killed_and_no_record_counts_twice(topics, broker):
    pin(topics.model)
    flags = "--exactly-once", "--version-every-events", 150, "--lease-seconds", 1
    learner = topics.start("run", *flags)
    topics.send(topics.names["views"], b"{", at=START)
    edges = [0, *range(END_OF_TABLES + 100, START + 4001, 100)]
    for step, (after, until) in enumerate(itertools.pairwise(edges)):
        topics.send_related(after, until)
        time.sleep(0.3)  # live, an event sees the records that have come
        topics.send_events(after, until, key="one")
        topics.predictions(learner, len(LATER.filter(pl.col("at") <= until)))
        if step == 4:
            learner.kill()
            learner = topics.start("run", *flags)
    np.testing.assert_allclose(topics.predictions(learner), expected_predictions(), atol=1e-5)
    assert learner.stop() == 0, learner.log

    earlier = len(RELATED["views"].filter(pl.col("at") <= END_OF_TABLES))
    outcomes = {"counted": len(RELATED["views"]) - earlier, "skipped": earlier, "unusable": 1}
    assert counts(progress(topics.model).related["views"].outcomes) == outcomes
    [letter] = broker.read(f"{topics.topics.events}.dead-letters")
    assert dict(letter.headers())["deepgbm-reason"].startswith(b"in 'views', broken JSON")


def test_a_server_gives_the_same_and_follows_a_delete(topics, spawn, broker):
    last = LATER["at"].max()
    topics.send_related(until=last - 1)
    port = free_port()
    server = spawn(*DEEPGBM, "serve", topics.model, "--port", port, "--broker", broker.address, *topics.flags)
    server.wait_for_log("serving version")
    event = LATER.row(-1, named=True)

    def prediction():
        return json.loads(post(port, "/predict", json.dumps(event).encode())[1])["prediction"]

    assert prediction() == pytest.approx(expected_predictions()[-1], abs=1e-5)
    before = prediction()
    topics.send(topics.names["products"], None, event["item"])
    topics.flush()
    server.wait_for(lambda: prediction() != before, "the delete")
    assert metrics(port)["deepgbm_related_records_total deleted products"] == 1


@pytest.mark.slow
def test_predictions_go_on_while_a_topic_is_silent_and_status_says_so(topics):
    port = free_port()
    topics.send_related(until=END_OF_TABLES + 200)
    topics.send_events()
    learner = topics.start("run", "--metrics-port", port, "--stall-seconds", 2, "--lease-seconds", 1)
    topics.predictions(learner)

    def states():
        return {each["name"]: each["state"] for each in status_of(VersionStore(topics.model)).get("related_topics", ())}

    learner.wait_for(lambda: states() == {"products": "current", "views": "silent"}, "the silence")
    assert metrics(port)["deepgbm_related_state views current"] == 0
    assert metrics(port)["deepgbm_related_delay_seconds views"] == pytest.approx(800, abs=5)
    assert "silent, 13.3m behind the events" in " ".join(deepgbm("status", topics.model).stdout.split())
    topics.send_related(after=END_OF_TABLES + 200)
    learner.wait_for(lambda: states()["views"] == "current", "the late records")


@pytest.mark.slow
def test_live_events_overtake_a_topic_that_cannot_be_read_and_nothing_of_it_is_lost(topics, registry):
    port = free_port()
    write = serializer("avro", registry.url, "views", schema_of("avro", RELATED["views"]))
    view = write({"at": START + 5000, "user": 1, "seconds": 1})
    registry.status = 503
    learner = topics.start("run", "--metrics-port", port, "--schema-registry", registry.url)
    topics.send(topics.names["views"], view)
    topics.flush()
    learner.wait_for_log("waiting for it")
    time.sleep(1)
    for count, event in enumerate(LATER.head(3).to_dicts(), 1):
        topics.send(topics.topics.events, event)
        topics.flush()
        topics.predictions(learner, count)
    assert learner.log.count("lags; going on") == 1
    assert metrics(port)["deepgbm_related_state views lagging"] == 1 and get(port, "/healthz")[0] == 200
    registry.status = None
    learner.wait_for(lambda: metrics(port)["deepgbm_related_state views current"], "the topic")
    assert metrics(port)["deepgbm_related_records_total counted views"] == 1


@pytest.mark.slow
def test_a_source_that_is_added_is_read_by_the_running_learner_and_scorers(topics, broker, tmp_path):
    carts = broker.topic()
    table = RELATED["views"].rename({"seconds": "amount"})
    table[:1000].write_parquet(tmp_path / "carts.parquet")
    for row in table[:1500].to_dicts():
        topics.send(carts, row, at=row["at"])
    topics.send_related()
    ports = [free_port() for _ in range(3)]
    flags = "--related", f"carts={carts}", "--metrics-port"
    agents = [topics.start("run", "--no-publish", *flags, ports[0])]
    agents += [topics.start("score", *flags, port) for port in ports[1:]]
    assert "has no features of the related source 'carts'" in agents[0].log
    refused = refusal("columns", topics.model, "--related", f"other={tmp_path}/carts.parquet")
    assert "refused" in refused and "give --related other=TOPIC" in agents[0].log
    deepgbm("columns", topics.model, "--related", f"carts={tmp_path}/carts.parquet")
    later = len(table[:1500].filter(pl.col("at") > table["at"][999]))
    for agent, port in zip(agents, ports, strict=True):
        agent.wait_for(
            lambda port=port: metrics(port).get("deepgbm_related_records_total counted carts") == later, "all"
        )
    topics.send_events()
    assert len(topics.predictions(agents[1])) == len(LATER)
    assert [agent.stop() for agent in agents] == [0, 0, 0]


@pytest.mark.slow
def test_a_server_starts_from_a_version_with_a_long_queue(topics, spawn, broker, tmp_path):
    version = trained(EVENTS[:1000], related=RELATED, **SETTINGS).first_version()
    assert len(version.arrays["related.views.queue.known"]) > 2**14
    VersionStore(tmp_path / "early").write(version)
    server = spawn(
        *DEEPGBM, "serve", tmp_path / "early", "--port", free_port(), "--broker", broker.address, *topics.flags
    )
    server.wait_for_log("serving version")
    assert "lags" not in server.log


@pytest.mark.slow
def test_a_rollback_keeps_the_related_rows_and_their_offsets(topics):
    pin(topics.model)
    topics.send_related()
    topics.send_events(until=START + 3500)
    learner = topics.start("run")
    topics.predictions(learner, len(LATER.filter(pl.col("at") <= START + 3500)))
    submit(VersionStore(topics.model), new_request("rollback", 1))
    topics.send_events(after=START + 3500, key="one")
    np.testing.assert_allclose(topics.predictions(learner), expected_predictions(), atol=1e-5)


@pytest.mark.slow
def test_a_capture_ends_its_related_tables_with_the_events(topics, tmp_path, broker):
    topics.send_related()
    topics.send(topics.names["products"], None, 7, START + 4001)
    topics.send_events(events=EVENTS)
    flags = "--broker", broker.address, "--events", topics.topics.events, *topics.flags
    deepgbm("capture", *flags, "--out", tmp_path / "all.parquet")
    assert pl.read_parquet(tmp_path / "all.products.parquet").drop("record_time").row(-1) == (7, None, None)
    deepgbm("capture", *flags, "--out", tmp_path / "shop.parquet", "--rows", 3000)
    tables = {name: tmp_path / f"shop.{name}.parquet" for name in RELATED}
    views = pl.read_parquet(tables["views"])
    assert len(views) == len(RELATED["views"].filter(pl.col("at") < EVENTS["at"][3000]))
    assert TableReader(tables["products"], TableSettings()).captured.is_changelog
    captured = trained(tmp_path / "shop.parquet", related=tables, **SETTINGS)
    times = {source.name: (source.is_lookup, source.schema.time) for source in captured.model.schema.related}
    assert times == {"products": (True, "record_time"), "views": (False, "at")}
    place = captured.progress.related["views"]
    assert (place.topic, sum(place.offsets.values()), place.counts_after) == (topics.names["views"], len(views), None)


@pytest.mark.slow
def test_a_source_that_is_needed_and_not_given_is_named(topics):
    flags = *topics.topics.flags, *topics.flags[2:]
    for command in (["run", *flags], ["score", *flags], ["serve", "--port", free_port()]):
        assert "the model needs the related source" in refusal(command[0], topics.model, *command[1:])
    assert "there is no topic 'none'" in refusal("run", topics.model, *flags, "--related", "views=none")


@pytest.mark.slow
def test_a_servers_own_copy_of_a_source_follows_an_erasure(topics, spawn):
    def predictions():
        events = [{"at": START + 4001, "user": user, "item": 3} for user in (7, "stranger", 8)]
        return [answer["prediction"] for answer in json.loads(post(port, "/predict", json.dumps(events).encode())[1])]

    pin(topics.model)
    topics.send_related()
    topics.send_events()
    learner, port = topics.start("run"), free_port()
    topics.topics.catch_up(learner)
    server = spawn(*DEEPGBM, "serve", topics.model, "--port", port, "--broker", topics.broker.address, *topics.flags)
    server.wait_for_log("serving version")
    ours, stranger, other = predictions()
    assert abs(ours - stranger) > 0.1
    deepgbm("forget", topics.model, "user=7")
    server.wait_for(lambda: abs(predictions()[0] - predictions()[1]) < 0.03, "the server to forget")
    server.wait_for(lambda: predictions()[2] == pytest.approx(other), "another user's prediction", 30)
    assert learner.stop() == 0


def test_an_erased_keys_earlier_records_are_skipped_and_its_later_ones_count(topics):
    topics.send_related(after=END_OF_TABLES)
    deepgbm("forget", topics.model, "user=7")
    topics.send(topics.names["views"], {"at": time.time(), "user": 7, "seconds": 1}, key=7)
    topics.flush()
    topics.send_events()
    learner = topics.start("run", "--version-every-seconds", 0.2)
    earlier = RELATED["views"].filter(pl.col("at") > END_OF_TABLES)
    erased = (earlier["user"] == 7).sum()

    def outcomes():
        views = progress(topics.model).related.get("views")
        return views.outcomes if views else {}

    learner.wait_for(lambda: sum(outcomes().values()) == earlier.height + 1, "all the views")
    assert erased and (outcomes()["skipped"], outcomes()["counted"]) == (erased, earlier.height - erased + 1)


def test_a_scorer_skips_them_too(topics):
    topics.send_related(after=END_OF_TABLES)
    deepgbm("forget", topics.model, "user=7")
    topics.send_events()
    port = free_port()
    scorer = topics.start("score", "--metrics-port", port)
    erased = len(RELATED["views"].filter(pl.col("at") > END_OF_TABLES, user=7))
    topics.predictions(scorer)
    scorer.wait_for(lambda: metrics(port).get("deepgbm_related_records_total skipped views") == erased, "skips", 10)
