"""The producer and the subscriber, and every command on a secured cluster."""

import base64
import itertools
import json
import re
import subprocess
import time
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from deepgbm.model.errors import DeepGBMError
from deepgbm.store.directory import VersionStore
from deepgbm.stream import Producer, Subscriber
from deepgbm.stream.kafka.tokens import tokens_for
from deepgbm.stream.settings import KafkaSettings
from scripts.harness import DEEPGBM, Broker
from scripts.local_kafka import free_port
from scripts.local_oauth import LocalOAuth
from support import answers, deepgbm, encoded, refusal, require, table

PASSWORD = "open-sesame"
INNER = "examples", "repartition", "waiting"
ENDINGS = "-out", ".dead-letters", ".scorer-dead-letters"


@pytest.fixture
def in_tokyo(monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def test_what_a_producer_sends_a_subscriber_reads(broker, in_tokyo):
    topic = broker.topic(2)
    with Producer(broker.address, topic) as producer:
        producer.send({"city": "São Paulo"}, key="a", time=1_700_000_000)
        producer.send("raw", key=17, time=datetime(2023, 11, 14, 22, 15))  # UTC, as in a table
    with Subscriber(broker.address, topic) as subscriber:
        first = next(message for message in subscriber if message.key != b"17")
    assert (first.key, first.json(), first.time) == (b"a", {"city": "São Paulo"}, 1_700_000_000)
    with Subscriber(broker.address, topic, start="1700000050") as subscriber:
        assert next(iter(subscriber)).time == 1_700_000_100


def test_feed_replays_labels_at_their_own_times(broker, tmp_path):
    events, labels = broker.topic(), broker.topic()
    frame = pl.DataFrame({"id": ["007", "b", "c"], "at": [20, 10, 30], "known": [25, 90, None], "label": [1, 0, 1]})
    frame.write_csv(tmp_path / "t.csv")
    late = "--labels", labels, "--label", "label", "--label-time", "known", "--id", "id", "--time", "at"
    deepgbm("feed", tmp_path / "t.csv", "--broker", broker.address, "--topic", events, *late)

    def sent(topic):
        return [(record.timestamp()[1] // 1000, json.loads(record.value())) for record in broker.read(topic)]

    assert sent(events) == [(10, {"id": "b", "at": 10}), (20, {"id": "007", "at": 20}), (30, {"id": "c", "at": 30})]
    assert sent(labels) == [(25, {"id": "007", "label": 1}), (90, {"id": "b", "label": 0})]


@pytest.fixture(scope="module")
def secured(local_kafka, tmp_path_factory):
    require("openssl")
    folder = tmp_path_factory.mktemp("tls")
    certificate, key, both = folder / "certificate.pem", folder / "key.pem", folder / "both.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    both.write_text(key.read_text() + certificate.read_text())
    ports = {protocol: free_port() for protocol in ("SSL", "SASL_SSL", "SASL_PLAINTEXT")}
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": both,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificate,
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:CN=test;User:tester",
    }
    modules = "org.apache.kafka.common.security"
    for listener in ("listener.name.sasl_ssl", "listener.name.sasl_plaintext"):
        settings[f"{listener}.plain.sasl.jaas.config"] = (
            f'{modules}.plain.PlainLoginModule required user_tester="{PASSWORD}" user_limited="{PASSWORD}";'
        )
        settings[f"{listener}.oauthbearer.sasl.jaas.config"] = (
            f'{modules}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
        )
        settings[f"{listener}.oauthbearer.connections.max.reauth.ms"] = (
            3_600_000  # so that a session ends with its token
        )
        for bits in (256, 512):
            settings[f"{listener}.scram-sha-{bits}.sasl.jaas.config"] = f"{modules}.scram.ScramLoginModule required;"
    with local_kafka(secured=ports, **settings) as kafka:
        broker = Broker(kafka.address)
        for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
            user = UserScramCredentialUpsertion("tester", ScramCredentialInfo(mechanism, 4096), PASSWORD.encode())
            broker.admin.alter_user_scram_credentials([user])["tester"].result()

        def variables(protocol, mechanism):
            given = {"BROKER": f"127.0.0.1:{ports[protocol]}"}
            given |= {"TLS_CA": certificate} if "SSL" in protocol else {}
            login = {"SASL_MECHANISM": mechanism, "SASL_USERNAME": "tester", "SASL_PASSWORD": PASSWORD}
            given |= login if mechanism else {"TLS_CERTIFICATE": certificate, "TLS_KEY": key}
            return {f"DEEPGBM_{name}": str(value) for name, value in given.items()}

        variables.broker = broker
        yield variables


@pytest.mark.parametrize(
    ("protocol", "mechanism"),
    [("SSL", None), ("SASL_SSL", "PLAIN"), ("SASL_SSL", "SCRAM-SHA-512"), ("SASL_PLAINTEXT", "SCRAM-SHA-256")],
)
@pytest.mark.slow
def test_every_command_works_on_a_secured_cluster(secured, spawn, model, tmp_path, protocol, mechanism):
    env, topic = secured(protocol, mechanism), f"{protocol}-{mechanism}"
    table(5).write_csv(tmp_path / "t.csv")
    deepgbm("feed", tmp_path / "t.csv", "--topic", topic, env=env)
    flags = model, "--events", topic, "--predictions", f"{topic}-out"
    agents = spawn(*DEEPGBM, "run", *flags, "--exactly-once", env=env), spawn(*DEEPGBM, "score", *flags, env=env)
    agents[0].wait_for_log("learning from")
    lines = deepgbm("tail", "--topic", f"{topic}-out", "--count", 10, "--idle-seconds", 60, env=env).stdout.splitlines()
    assert sorted(json.loads(line)["id"] for line in lines) == sorted([f"e{n}" for n in range(5)] * 2)
    assert all(agent.stop() == 0 and PASSWORD not in agent.log for agent in agents)
    assert not any(PASSWORD.encode() in path.read_bytes() for path in (tmp_path / "model").rglob("*") if path.is_file())


def test_every_client_logs_in_with_tokens_and_outlives_them_and_an_outage_of_their_server(
    secured, spawn, model, tmp_path
):
    broker, topic = secured.broker, secured.broker.topic()
    with LocalOAuth("tester", PASSWORD, 4) as oauth:
        env = secured("SASL_SSL", "OAUTHBEARER") | {"DEEPGBM_SASL_TOKEN_URL": oauth.url}
        env |= {"DEEPGBM_SASL_SCOPE": "kafka", "DEEPGBM_SASL_EXTENSIONS": "logicalCluster=lkc-1"}
        flags = model, "--events", topic, "--predictions", f"{topic}-out"
        agents = spawn(*DEEPGBM, "run", *flags, "--exactly-once", env=env), spawn(*DEEPGBM, "score", *flags, env=env)
        table(5).write_csv(tmp_path / "t.csv")
        deepgbm("feed", tmp_path / "t.csv", "--topic", topic, env=env)
        agents[0].wait_for_log("learning from")
        agents[1].wait_for_log("scoring partitions")
        settings = {name.removeprefix("DEEPGBM_").lower(): value for name, value in env.items()}
        with Producer(topic=topic, **settings) as producer, Subscriber(topic=topic, **settings) as subscriber:
            for number, event in enumerate(encoded(table(12, first=5))):
                oauth.status = 503 if 3 <= number < 9 else 200
                producer.send(event)
                time.sleep(0.8)
            producer.flush()
            assert len({message.offset for message in itertools.islice(subscriber, 17)}) == 17

        def answered():
            assert all(agent.running for agent in agents), [agent.log for agent in agents]
            return len(answers(broker, f"{topic}-out")) >= 2 * 17

        agents[0].wait_for(answered, "every prediction")
        assert [agent.stop() for agent in agents] == [0, 0], [agent.log for agent in agents]
    assert oauth.forms[0] == {"grant_type": "client_credentials", "scope": "kafka"}
    assert not any(secret in agent.log for agent in agents for secret in (PASSWORD, *oauth.tokens))


def oauth_settings(oauth, secret):
    login = {"sasl_mechanism": "OAUTHBEARER", "sasl_username": "tester", "sasl_password": secret}
    return login | {"broker": oauth.url.split("/")[2], "sasl_token_url": oauth.url}


def test_a_token_is_renewed_at_half_its_life_and_serves_on_while_that_fails(monkeypatch):
    with LocalOAuth("tester", "a:b +%", 100) as oauth:
        tokens, start = tokens_for(KafkaSettings(**oauth_settings(oauth, "a:b +%"))), time.time()

        def after(seconds):
            monkeypatch.setattr(time, "time", lambda: start + seconds)
            return oauth.tokens.index(tokens.current())

        assert [after(0), after(49), after(51)] == [0, 0, 1]
        oauth.status = 503
        assert after(150) == 1
        with pytest.raises(DeepGBMError, match="answers 503"):
            after(152)


@pytest.mark.parametrize(
    ("secret", "status", "cause"), [("not-sesame", 200, "401, invalid_client"), (PASSWORD, 302, "302")]
)
def test_a_refusal_of_the_token_server_is_named_without_the_secret(secret, status, cause):
    with LocalOAuth("tester", PASSWORD, 100) as oauth, pytest.raises(DeepGBMError, match=cause) as raised:
        oauth.status = status
        Producer(topic="any", **oauth_settings(oauth, secret))
    assert "sesame" not in str(raised.value) and len(oauth.forms) == 1


def test_msk_gets_a_token_that_is_signed_for_the_brokers_region(monkeypatch):
    """The signer works offline. No cluster is asked."""
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name, value in {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    settings = KafkaSettings(broker="b-1.example.c2.kafka.eu-west-1.amazonaws.com:9098", sasl_mechanism="AWS_MSK_IAM")
    options = settings.client_options(blocking=True)
    assert (options["security_protocol"], options["sasl_mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    signed = base64.urlsafe_b64decode(options["sasl_oauth_token_provider"].token() + "==").decode()
    assert "eu-west-1%2Fkafka-cluster" in signed


def test_a_wrong_password_is_named_and_not_shown(secured):
    env = secured("SASL_SSL", "PLAIN") | {"DEEPGBM_SASL_PASSWORD": "not-sesame"}
    line = refusal("tail", "--topic", "any", env=env)
    assert "uthentication" in line and "sesame" not in line


@pytest.mark.parametrize("command", ["run", "run --exactly-once", "run --distributed", "score"])
@pytest.mark.slow
def test_the_documented_acls_are_enough(secured, spawn, model, tmp_path, command):
    admin, topic = secured.broker.admin, secured.broker.topic()
    env = secured("SASL_PLAINTEXT", "PLAIN") | {"DEEPGBM_SASL_USERNAME": "limited"}
    manual = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    transactions = f"deepgbm-{VersionStore(model).header(1).model_id}-learner-{topic}"
    resources = {
        "Events and labels": [("topic", topic)],
        "Predictions and dead letters": [("topic", f"{topic}{end}") for end in ENDINGS],
        "The group": [("group", topic)],
        "The transactional id": [("transactional_id", transactions)],
        "The topics between learners": [("topic", f"{topic}.{end}") for end in INNER],
        "The transactional ids": [("transactional_id", f"{transactions}-")],
        "Its topic": [("topic", topic)],
    }

    def pattern(name):
        return "prefixed" if name.endswith("-") else "literal"

    def allow(command, on=None):
        rows = re.findall(r"^\| (`.+`) \| ([\w ]+) \| ([A-Z]\w+(?:, \w+)*) \|$", manual, re.MULTILINE)
        bindings = [
            AclBinding(kind, name, pattern(name), "User:limited", "*", right.replace("eConfigs", "e_configs"), "allow")
            for commands, resource, rights in rows
            if f"`{command}`" in commands or f"`{command.split()[0]}`" in commands
            for kind, name in on or resources[resource]
            for right in rights.split(", ")
        ]
        for done in admin.create_acls(bindings).values():
            done.result(60)

    table(5).write_csv(tmp_path / "t.csv")
    assert "Authorization" in refusal("feed", tmp_path / "t.csv", "--topic", topic, env=env)
    allow("feed")
    deepgbm("feed", tmp_path / "t.csv", "--topic", topic, env=env)
    [deleted] = admin.delete_acls([AclBindingFilter("any", None, "any", "User:limited", None, "any", "any")]).values()
    deleted.result(60)
    for ending in ENDINGS:
        secured.broker.topic(name=topic + ending)
    name, *flags = *command.split(), model, "--events", topic, "--predictions", f"{topic}-out", "--group", topic
    if "--distributed" in flags:
        allow("run")
        assert f"cannot use the topic '{topic}.examples'" in refusal(name, *flags, env=env)
    allow(command)
    agent = spawn(*DEEPGBM, name, *flags, env=env)
    agent.wait_for(lambda: secured.broker.committed(topic, topic) == [5], "the offsets")
    assert agent.stop() == 0 and "WARNING" not in agent.log, agent.log
    allow("tail", on=[("topic", f"{topic}-out")])
    assert len(deepgbm("tail", "--topic", f"{topic}-out", "--count", 5, env=env).stdout.splitlines()) == 5


def test_feed_puts_a_key_where_other_producers_do_and_names_an_event_that_is_too_large(broker, tmp_path):
    fed, produced = broker.topic(5, max_message_bytes="5000"), broker.topic(5)
    frame = table(3000).with_columns(id=pl.col("id") + pl.lit("é").repeat_by(pl.int_range(3000) % 7).list.join(""))
    frame.write_parquet(data := tmp_path / "t.parquet")
    deepgbm("feed", data, "--broker", broker.address, "--topic", fed, "--id", "id")
    with Producer(broker.address, produced) as producer:
        for event in frame.iter_rows(named=True):
            producer.send(event, event["id"])
    ours, theirs = ({(r.partition(), r.offset(), r.key(), r.value()) for r in broker.read(t)} for t in (fed, produced))
    assert ours == theirs and len(ours) == 3000
    frame.with_columns(city=pl.lit("x" * 6000)).write_parquet(data)
    assert "max.message.bytes" in refusal("feed", data, "--broker", broker.address, "--topic", fed)
