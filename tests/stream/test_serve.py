"""`deepgbm serve`, called over HTTP."""

import contextlib
import gzip
import http.client
import itertools
import json
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
import tritonclient.http as triton
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from deepgbm.online import Predictor
from deepgbm.online.requests import submit
from deepgbm.store.directory import VersionStore
from deepgbm.store.requests import new_request
from deepgbm.stream.http.inference_protocol import read_request
from scripts.harness import DEEPGBM, Broker, Process, get
from scripts.local_kafka import free_port
from support import ITEMS, answers, deepgbm, encoded, metrics, progress, refusal, table, trained


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    """Where an outbox is by default."""
    monkeypatch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
    return folder


class Caller:
    def __init__(self, spawn, model, *flags, token=None, program=DEEPGBM):
        self.port, self.model, self.headers = free_port(), model, {"Authorization": f"Bearer {token}"} if token else {}
        self.process = spawn(*program, "serve", model, "--port", self.port, *flags, env={"DEEPGBM_TOKEN": token or ""})
        self.process.wait_for_log("serving version")

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30))

    def post(self, body, route="/predict", headers=None):
        with self.connect() as connection:
            data = json.dumps(body) if isinstance(body, list | dict) else body
            connection.request("POST", route, data, self.headers if headers is None else headers)
            self.last = response = connection.getresponse()
            return response.status, json.load(response)

    def predict(self, body, route="/predict"):
        status, answer = self.post(body, route)
        assert status == 200, answer
        return answer

    @contextlib.contextmanager
    def half_sent(self, body=b'{"x": 1}'):
        """Gives the function that sends the rest."""
        with self.connect() as connection:
            connection.request("POST", "/predict", body[:3], self.headers | {"Content-Length": str(len(body))})
            get(self.port, "/livez")
            yield lambda: connection.send(body[3:]) or connection.getresponse().status


@pytest.fixture(scope="module")
def server(snapshot, tmp_path_factory):
    VersionStore(model := tmp_path_factory.mktemp("served")).write(snapshot)
    with contextlib.ExitStack() as stack:
        flags = "--threshold", 0.5, "--max-body-megabytes", 0.5, "--max-requests", 2
        yield Caller(
            lambda *command, env: stack.enter_context(Process(*command, env=env)), model, *flags, token="s3cret"
        )


def test_it_answers_as_predict_does_in_the_shape_that_it_is_asked(server):
    rows = table(600, seed=1).drop("label")
    expected = Predictor(server.model).predict(rows, explain=True)
    found = server.predict(rows.to_dicts())
    assert [answer["prediction"] for answer in found] == pytest.approx(expected["prediction"].to_list(), abs=1e-6)
    one = server.predict(rows.row(0, named=True), "/predict?explain=3")
    reasons = {f"contribution_{reason['column']}": reason["contribution"] for reason in one.pop("reasons")}
    assert reasons == pytest.approx(expected.select("^contribution_.*$").row(0, named=True), abs=1e-4)
    chance = pytest.approx(expected["prediction"][0], abs=1e-6)
    assert one == {
        "id": "e0",
        "prediction": chance,
        "model_version": 1,
        "decision": one["prediction"] >= 0.5,
        "threshold": 0.5,
    }
    assert server.predict([]) == []
    assert server.predict([{"x": float("nan"), "id": "\ud83d"}])[0]["id"] == "\ud83d"


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_gets_the_same_predictions(server, binary):
    rows, inputs = table(50, seed=1), []
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert (
            client.is_server_live()
            and client.is_server_ready()
            and client.is_model_ready("m", headers={**server.headers})
        )
        for column in client.get_model_metadata("m", headers={**server.headers})["inputs"]:
            inputs.append(triton.InferInput(column["name"], [50], column["datatype"]))
            inputs[-1].set_data_from_numpy(rows[column["name"]].to_numpy(), binary)
        compression = {"request_compression_algorithm": "gzip"} if binary else {}
        result = client.infer("m", inputs, headers={**server.headers}, parameters={"explain": 1}, **compression)
        with pytest.raises(triton.InferenceServerException, match="version 1 is served"):
            client.infer("m", inputs, "7", headers={**server.headers})
    expected = Predictor(server.model).predict(rows)["prediction"].to_numpy()
    assert result.as_numpy("prediction") == pytest.approx(expected, abs=1e-6)
    assert np.array_equal(result.as_numpy("decision"), expected >= 0.5)
    assert len(json.loads(result.as_numpy("reasons")[0])) == 1


def tensors(*inputs):
    return {"inputs": [dict(zip(("name", "shape", "datatype", "data"), tensor, strict=True)) for tensor in inputs]}


INFER = "/v2/models/m/infer"
REFUSED = {
    "field 'x' is not a number": ({"x": "cheap"}, "/predict", 422),
    "event 1: field 'city'": ([{"x": 1}, {"city": [1]}], "/predict", 422),
    "event 0: the JSON is not an object": ([None], "/predict", 422),
    "no key is a column": ({"z": 1}, "/predict", 422),
    "broken JSON": (b"[" * 100_000, "/predict", 400),
    "not UTF-8": (b'{"city": "\xff"}', "/predict", 422),
    "--max-body-megabytes": (b" " * 600_000, "/predict", 413),
    "up to 10,000 events": ([{}] * 10_001, "/predict", 413),
    "this one has 100,001": (b"[NaN" + b",1" * 100_000 + b"]", "/predict", 413),
    "event 9000: field 'x'": ([{"x": float("nan")}] * 9000 + [{"x": "cheap"}, {"y": "dear"}], "/predict", 422),
    "broken JSON: JSON is malformed": (b'[{"x": NaN}, {"x": nan}]', "/predict", 400),
    "count of reasons": ({"x": 1}, "/predict?explain=all", 400),
    "POST /predict": ({"x": 1}, "/score", 404),
    "no inference request": ({"x": 1}, INFER, 400),
    "'x': its shape is [2]": (tensors(("x", [2], "FP32", [1])), INFER, 400),
    "'y' has fewer rows": (tensors(("x", [2], "FP32", [1, 2]), ("y", [1], "FP32", [1])), INFER, 400),
    "has 2,000,000,000": (tensors(("x", [2_000_000_000, 0], "FP32", [])), INFER, 413),
    "once for each row": (tensors(("x" * 9000, [9000], "FP32", [1] * 9000)), INFER, 413),
    "a row takes up to": (tensors(("x", [1, 300_000], "INT8", [])), INFER, 413),
    "up to 10,000 inputs": (
        b'{"inputs":[%b]}' % b",".join([b'{"name":"","shape":[],"datatype":""}'] * 10_001),
        INFER,
        413,
    ),
    "names, once for each": (tensors(*[("x", [10_000, 0], "FP32", [])] * 5000), INFER, 413),
    "there is no output 'reasons'": (tensors(("x", [1], "FP32", [1])) | {"outputs": [{"name": "reasons"}]}, INFER, 400),
    "event 0: field 'x'": (tensors(("x", [1], "BYTES", ["cheap"])), INFER, 422),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_request_is_told_the_cause(server, cause):
    body, route, expected = REFUSED[cause]
    status, answer = server.post(body, route)
    assert status == expected and cause in answer["error"]


@pytest.mark.parametrize("binary", [True, False])
def test_nan_in_a_tensor_is_missing_and_in_a_text_is_text(server, binary):
    names, x = ['a "NaN" \\', "-Infinity", "NaN"], [np.nan, 1.5, np.nan]
    inputs = [triton.InferInput("id", [3], "BYTES"), triton.InferInput("x", [3, 1], "FP32")]
    inputs[0].set_data_from_numpy(np.array(names, object), binary)
    inputs[1].set_data_from_numpy(np.array(x, np.float32)[:, None], binary)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result = client.infer("m", inputs, headers={**server.headers})
    expected = [answer["prediction"] for answer in server.predict([{"x": None}, {"x": 1.5}, {"x": None}])]
    assert result.as_numpy("prediction") == pytest.approx(expected) and result.as_numpy("id").tolist() == names
    found = server.predict([{"id": name, "x": value} for name, value in zip(names, x, strict=True)])
    assert [(answer["id"], answer["prediction"]) for answer in found] == list(zip(names, expected, strict=True))


def test_an_init_score_may_be_missing_but_not_out_of_range(spawn, tmp_path):
    VersionStore(tmp_path).write(trained(table(400).with_columns(old=0.5), init_score="old").first_version())
    server = Caller(spawn, tmp_path)
    assert 0 < server.predict({"x": 1})["prediction"] < 1
    status, answer = server.post([{"x": 1, "old": 1}, {"x": 1, "old": 1.5}])
    assert status == 422 and "event 1: field 'old' is not an init score" in answer["error"]


def test_a_category_in_a_32_bit_tensor_is_the_one_that_was_typed(snapshot):
    body = json.dumps(tensors(*((name, [1], "FP32", [float(np.float32(0.1))]) for name in ("city", "x"))))
    _, [event] = read_request(body.encode(), None, snapshot.header.origin.schema)
    assert json.loads(event) == {"city": 0.1, "x": float(np.float32(0.1))}


def test_a_compressed_body_is_not_unpacked_beyond_the_limit(server):
    packed = gzip.compress(b" " * 2**24) * 20
    for route, expected in (("/predict", 413), ("/nowhere", 404)):
        assert server.post(packed, route, server.headers | {"Content-Encoding": "gzip"})[0] == expected
        assert server.last.getheader("Connection") == "close"


_IMPATIENT = """
from deepgbm.cli.main import main
from deepgbm.stream.http import connections, routes, server
from deepgbm.stream.monitoring import monitor

connections.HEADER_SECONDS = connections.READ_SECONDS = routes._BODY_SECONDS = monitor._CONNECTION_SECONDS = 1
server._FEWEST_CONNECTIONS = monitor._MOST_CONNECTIONS = 8
main()
"""


def test_stalled_connections_are_bounded_and_timed_out(spawn, model):
    ports = [free_port()]
    flags = "--metrics-port", ports[0], "--max-requests", 2
    server = Caller(spawn, model, *flags, program=(sys.executable, "-c", _IMPATIENT))
    ports.append(server.port)

    def still_open():
        return sum(bool(connection.raddr) for connection in psutil.Process(server.process.popen.pid).net_connections())

    with contextlib.ExitStack() as stack:

        def connected(port, data):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.connect(("127.0.0.1", port))
            connection.sendall(data)
            return connection

        dripping = [connected(port, b"GET /livez HTTP/1.1\r\nX: ") for port in ports for _ in range(40)]
        assert [get(port, "/livez")[0] for port in ports] == [200, 200]
        assert still_open() < 30
        dripping.append(connected(server.port, b"GET /livez HTTP/1.1\r\nHost: a\r\n\r\n"))  # its second request stalls
        dripping.append(connected(server.port, b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: 999999\r\n\r\n"))
        connected(server.port, b"")
        connected(server.port, b"GET /v2/models/%b HTTP/1.1\r\nHost: a\r\n\r\n" % (b"m" * 8000) * 5)
        body = json.dumps([{"x": 1, "id": "i" * 400}] * 9000).encode()  # an answer that no buffer holds
        connected(server.port, b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

        def closed():
            for connection in dripping:
                with contextlib.suppress(OSError):
                    connection.send(b"G")
            return still_open() <= 1  # the one whose answers all fit in the buffers is only idle

        server.process.wait_for(closed, "the connections to close", 20)
    assert server.predict({"x": 1}) and "Traceback" not in server.process.log


def test_the_token_guards_all_but_the_probes(server):
    for headers in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Basic s3cret"}):
        assert server.post({"x": 1}, headers=headers)[0] == 401
    assert [get(server.port, route)[0] for route in ("/metrics", "/v2", "/healthz", "/readyz")] == [401, 401, 200, 200]
    assert "s3cret" not in server.process.log


def test_a_request_beyond_the_limit_is_refused_at_once(server):
    with server.half_sent() as first, server.half_sent() as second:
        assert server.post({"x": 1})[0] == 503 and server.last.getheader("Retry-After")
        assert first() == second() == 200
    server.predict({"x": 1})


def test_sigterm_finishes_what_is_in_flight_and_keeps_the_threshold(spawn, model):
    server = Caller(spawn, model, "--alert-rate", 0.1)
    assert server.post({"x": 1}, headers={"Origin": "https://a-page.invalid"})[0] == 403
    found = server.predict(table(3000, seed=1).to_dicts())
    assert np.mean([answer["decision"] for answer in found]) == pytest.approx(0.1, abs=0.01)
    with server.half_sent() as finish:
        server.process.signal(signal.SIGTERM)
        server.process.wait_for(lambda: not get(server.port, "/readyz")[0], "the port to close")
        assert finish() == 200
    assert server.process.popen.wait(30) == 0, server.process.log
    threshold = Caller(spawn, model, "--alert-rate", 0.1).predict({"x": -3})["threshold"]
    assert threshold == pytest.approx(found[-1]["threshold"], abs=0.01)


def test_late_labels_join_its_events_and_it_follows_the_learner(spawn, pipeline, broker, tmp_path):
    def timed(frame, first):
        return frame.with_columns(at=1_700_000_000 + first + pl.int_range(len(frame)))

    VersionStore(tmp_path).write(trained(timed(table(1500), 0), time="at", entity="city").first_version())
    topics, labels, port = pipeline(2), broker.topic(), free_port()
    flags = "--labels", labels, "--delta-seconds", 0.2, "--threshold", 0.5, "--explain", 1, "--metrics-port", port
    learner = topics.start("run", tmp_path, *flags)
    server = Caller(spawn, tmp_path, "--broker", broker.address, "--events", topics.events)
    assert server.predict([]) == []
    rows = timed(table(600, seed=1), 1500)
    found = server.predict(rows[:300].drop("label").to_dicts()) + server.predict(
        rows[300:].drop("id", "label").to_dicts()
    )
    expected = Predictor(tmp_path, 1).predict(rows)["prediction"].to_list()
    assert [answer["prediction"] for answer in found[:300]] == pytest.approx(expected[:300], abs=1e-6)
    broker.send(labels, encoded(rows.select("label", id=pl.Series([answer["id"] for answer in found]))))
    learner.wait_for(lambda: metrics(port)["deepgbm_events_total learned"] == 600, "the labels")
    assert metrics(port)["deepgbm_rolling_precision live"] > 0.7
    server.process.wait_for(lambda: metrics(server.port)["deepgbm_live"], "the deltas")
    assert metrics(server.port)["deepgbm_outbox_events_total published"] == 600
    assert learner.stop() == server.process.stop() == 0
    assert progress(tmp_path).label_outcomes["joined"] == 600
    assert all(("reasons" in answer) == answer["decision"] for answer in answers(broker, topics.predictions))


def ids_in(broker, topic):
    return {event["id"] for event in answers(broker, topic)}


def test_no_answered_event_is_lost_to_sigkill_under_load(spawn, model, broker, state):
    flags = "--broker", broker.address, "--events", (topic := broker.topic(2))
    killed, survivor, numbers, answered = (
        Caller(spawn, model, *flags),
        Caller(spawn, model, *flags),
        itertools.count(),
        [],
    )

    def call():
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                answered.append(killed.predict({"id": next(numbers), "x": 1})["id"])

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(call) for _ in range(8)]
        try:
            killed.process.wait_for(lambda: len(answered) > 500 and sum(broker.ends(topic)), "the load")
        finally:
            killed.process.kill()
    assert [caller.result() for caller in callers] == [None] * 8
    answered.append(survivor.predict({"id": "own", "x": 1})["id"])
    survivor.process.wait_for(lambda: len(list(state.rglob("*.events"))) == 1, "the killed server's file to go", 30)
    assert survivor.process.stop() == 0
    assert ids_in(broker, topic) >= set(answered)
    assert len(answers(broker, topic)) < len(answered) + 400  # what was published is not all sent again
    assert not list(state.rglob("*.events"))


def test_with_kafka_away_events_wait_on_disk_and_one_without_room_is_refused_and_not_counted(
    spawn, local_kafka, tmp_path, state
):
    def timed(frame, first):
        return frame.with_columns(at=1_700_000_000 + first + pl.int_range(len(frame)))

    VersionStore(tmp_path).write(trained(timed(table(1500), 0), time="at", entity="city").first_version())
    port, rows = free_port(), timed(table(600, seed=1), 1500).drop("label")
    flags = "--broker", f"127.0.0.1:{port}", "--events", "served", "--outbox-megabytes", 1, "--stall-seconds", 1
    server, events = Caller(spawn, tmp_path, *flags), rows.with_columns(note=pl.lit("n" * 2000)).to_dicts()
    started = time.time()
    server.predict(events[:300])
    assert server.post(events[300:])[0] == 503 and server.last.getheader("Retry-After")
    assert server.post(events)[0] == 413
    assert server.post(tensors(("city", [1], "BYTES", ["c1"])) | {"outputs": [{"name": "odds"}]}, INFER)[0] == 400
    found, ended = server.predict(events[300:350]), time.time()
    expected = Predictor(tmp_path).predict(rows[:350])["prediction"].to_list()[300:]
    assert [answer["prediction"] for answer in found] == pytest.approx(expected, abs=1e-6)
    server.process.wait_for(lambda: "cannot be published" in get(server.port, "/healthz")[1], "the stall")
    assert get(server.port, "/readyz")[0] == 200
    server.process.kill()
    [file] = state.rglob("*.events")
    file.write_bytes((whole := file.read_bytes()) + whole[12:500])  # a write that a power cut tore

    server = Caller(spawn, tmp_path, *flags)
    assert metrics(server.port)["deepgbm_outbox_held"] == 350 and server.post(events[350:])[0] == 503
    with local_kafka(port=port) as kafka:
        server.process.wait_for(lambda: not metrics(server.port)["deepgbm_outbox_held"], "the outbox")
        records = list(Broker(kafka.address).read("served"))
        assert [json.loads(record.value()) for record in records] == events[:350]
        assert all(started - 0.001 <= record.timestamp()[1] / 1000 <= ended for record in records)
        assert get(server.port, "/healthz")[0] == 200 and server.predict(events[350:])


def test_a_full_disk_refuses_and_a_restart_with_the_right_broker_publishes_the_rest(spawn, model, broker):
    topic, large = broker.topic(max_message_bytes="20000"), {"id": "large", "x": 1, "note": "n" * 30_000}
    server = Caller(spawn, model, "--broker", f"127.0.0.1:{free_port()}", "--events", topic, "--stop-seconds", 0.2)
    server.predict([{"id": "first", "x": 1}, large])
    psutil.Process(server.process.popen.pid).rlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    for _ in range(2):  # at the end of a file, and in a new one
        status, answer = server.post([large | {"id": "refused"}] * 2)
        assert status == 503 and "cannot be written" in answer["error"]
    server.predict({"id": "second", "x": 1})
    assert server.process.stop() == 0 and "3 answered events stay in" in server.process.log

    server = Caller(spawn, model, "--broker", broker.address, "--events", topic, "--stall-seconds", 1)
    server.process.wait_for(lambda: "max.message.bytes" in get(server.port, "/healthz")[1], "the stall")
    assert ids_in(broker, topic) == {"first", "second"} and server.post(large)[0] == 413
    raised = ConfigEntry("max.message.bytes", "99999", incremental_operation=AlterConfigOpType.SET)
    broker.admin.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=[raised])])
    server.process.wait_for(lambda: get(server.port, "/healthz")[0] == 200, "the large event")
    assert sorted(event["id"] for event in answers(broker, topic)) == ["first", "large", "second"]


def test_a_flipped_symlink_gives_the_other_models_answers_and_a_threshold_of_its_own(spawn, model, tmp_path):
    VersionStore(other := tmp_path / "other").write(trained(table(500, "regression")).first_version())
    (link := tmp_path / "current").symlink_to(model)
    server, rows = Caller(spawn, link, "--alert-rate", 0.1, "--reload-seconds", 0.1), table(3000, seed=1).drop("label")
    server.predict(rows.to_dicts())
    (tmp_path / "next").symlink_to(other)
    (tmp_path / "next").replace(link)
    server.process.wait_for(lambda: server.predict({"x": 0})["prediction"] > 50, "the other model", 10)
    found = server.predict(rows[:100].to_dicts())
    expected = Predictor(other).predict(rows[:100])["prediction"].to_list()
    assert [answer["prediction"] for answer in found] == pytest.approx(expected, abs=1e-3)
    assert min(answer["threshold"] for answer in found) > 50


def test_after_a_replacement_reasons_have_the_new_columns_and_a_model_that_cannot_decide_is_refused(spawn, model):
    store, plain, deciding = VersionStore(model), Caller(spawn, model), Caller(spawn, model, "--threshold", 0.5)
    assert plain.predict({"x": 3}, "/predict?explain=1")["reasons"][0]["column"] == "x"
    other = trained(table(500, "multiclass").rename({"x": "z"}).drop("y")).first_version()
    submit(store, new_request("bootstrap"), other)
    plain.process.wait_for_log("scoring with version 2")
    assert plain.predict({"z": 3}, "/predict?explain=1")["reasons"][0]["column"] == "z"
    deciding.process.wait_for_log("going on with version 1")
    assert deciding.predict({"x": 3})["decision"]


@pytest.mark.integration
def test_bad_settings_are_refused(model, server):
    assert "--events needs --broker" in refusal("serve", model, "--port", free_port(), "--events", "e")
    unwritable = "--broker", f"127.0.0.1:{free_port()}", "--events", "e", "--outbox-dir", Path(__file__)
    assert "cannot keep events in" in refusal("serve", model, "--port", free_port(), *unwritable)
    assert "cannot listen" in refusal("serve", model, "--port", server.port)


def test_it_loads_no_library_that_it_does_not_need():
    code = "import sys, deepgbm.cli.serve; print(*{'torch', 'polars', 'lightgbm', 'kafka'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


def test_a_learner_a_scorer_and_a_server_give_quantiles(pipeline, spawn, snapshots, tmp_path):
    VersionStore(model := tmp_path / "model").write(snapshots("regression"))
    line, flags, port = pipeline(), ("--quantiles", "0.9,0.1"), free_port()
    wider = table(3000, "regression", 1).with_columns(label=pl.col("label") + np.tile([-40, 40], 1500))
    server, scorer = Caller(spawn, model, *flags), line.start("score", model, *flags)
    before = server.predict({"x": 0})["quantiles"]
    assert before == pytest.approx({"0.1": 90, "0.9": 110}, abs=12)
    learner = line.start("run", model, *flags, "--metrics-port", port, "--no-guard")
    line.broker.send(line.events, encoded(wider))
    line.catch_up(learner)
    assert metrics(port)["deepgbm_quantile_coverage 0.9"] == pytest.approx(0.9, abs=0.05)
    assert learner.stop() == 0
    scorer.wait_for(lambda: len(answers(line.broker, line.predictions)) == 6000, "the scorer's predictions")
    assert all(
        answer["quantiles"]["0.1"] <= answer["quantiles"]["0.9"] for answer in answers(line.broker, line.predictions)
    )
    server.process.wait_for(lambda: server.predict({"x": 0})["quantiles"]["0.9"] > before["0.9"] + 20, "wider bounds")
    request = {"inputs": [{"name": "x", "shape": [2], "datatype": "FP64", "data": [0, 1]}]}
    output = server.predict(request, "/v2/models/m/infer")["outputs"][1]
    assert (output["name"], output["shape"], output["parameters"]) == ("quantiles", [2, 2], {"levels": "[0.1,0.9]"})
    assert output["data"][:2] == pytest.approx(list(server.predict({"x": 0})["quantiles"].values()))


def test_it_chooses_and_logs_only_the_chosen(spawn, chooser, broker, tmp_path):
    VersionStore(tmp_path / "model").write(chooser)
    flags = "--top", 2, "--broker", broker.address, "--events", (topic := broker.topic())
    caller, asked = Caller(spawn, tmp_path / "model", *flags), {"segment": "s1", "candidates": ITEMS}
    assert caller.post(asked) == (422, {"error": "it has candidates, so POST it to /choose"})
    assert caller.post([asked, {}], "/choose") == (422, {"error": "request 1: field 'candidates' is missing"})
    assert caller.post(asked | {"candidates": [{}] * 10_001}, "/choose")[0] == 413
    assert caller.predict(asked | {"candidates": []}, "/choose")["chosen"] == []
    one, two = caller.predict([asked | {"id": "q"}, asked | {"top": 1}], "/choose?explain=1")
    assert (one["id"], one["chosen"][0]["id"], len(two["chosen"][0]["reasons"])) == ("q", "q/1", 1)
    assert caller.process.stop() == 0
    given = [(answer["id"], answer["prediction"], answer["propensity"]) for answer in one["chosen"] + two["chosen"]]
    assert [
        (answer["id"], answer["choice_prediction"], answer["propensity"]) for answer in answers(broker, topic)
    ] == given


def test_a_running_learner_changes_its_columns_and_the_server_follows(spawn, model, pipeline, broker):
    topics, caller = pipeline(), Caller(spawn, model)
    learner, frame = topics.start("run", model, "--no-publish"), table(3000, seed=1).rename({"x": "size"})
    broker.send(topics.events, encoded(frame.with_columns(coupon=pl.col("label").cast(pl.String) + "c")))
    topics.catch_up(learner)
    asked = {"size": 2, "city": "c7", "coupon": "0c"}
    assert caller.predict(asked)["ignored"] == ["coupon", "size"]
    learner.wait_for(lambda: "--rename x=size" in deepgbm("status", model).stdout, "the proposal")
    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(deepgbm, "columns", model, "--add", "coupon", "--rename", "x=size")
        while "ignored" in caller.predict(asked):
            assert not changing.done() or changing.result()
    assert "added as categorical" in changing.result().stdout
    assert caller.predict({"x": 2, "city": "c7"})["prediction"] > 0.7
    broker.send(topics.events, encoded(frame))
    topics.catch_up(learner)
    deepgbm("rollback", model, 1)
    learner.wait_for(lambda: "ignored" in caller.predict(asked), "the old columns")
    topics.finish(learner)
    assert progress(model).outcomes["learned"] == 6000
