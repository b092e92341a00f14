"""`deepgbm serve`, called over HTTP."""

import contextlib
import http.client
import json
import signal
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import tritonclient.http as triton

from deepgbm.model.store.directory import VersionStore
from deepgbm.model.store.requests import new_request
from deepgbm.online import Predictor
from deepgbm.online.claim import submit
from scripts.harness import DEEPGBM, Broker, Process, get
from scripts.local_kafka import free_port
from support import answers, encoded, metrics, progress, refusal, table, trained


class Caller:
    def __init__(self, spawn, model, *flags, token=None):
        self.port, self.model, self.headers = free_port(), model, {"Authorization": f"Bearer {token}"} if token else {}
        self.process = spawn(*DEEPGBM, "serve", model, "--port", self.port, *flags, env={"DEEPGBM_TOKEN": token or ""})
        self.process.wait_for_log("serving version")

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30))

    def post(self, body, route="/predict", headers=None):
        with self.connect() as connection:
            data = json.dumps(body) if isinstance(body, list | dict) else body
            connection.request("POST", route, data, self.headers if headers is None else headers)
            self.last = connection.getresponse()
            return self.last.status, json.load(self.last)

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
    return {"inputs": [dict(zip(("name", "shape", "datatype", "data"), own, strict=True)) for own in inputs]}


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
    "count of reasons": ({"x": 1}, "/predict?explain=all", 400),
    "POST /predict": ({"x": 1}, "/score", 404),
    "no inference request": ({"x": 1}, INFER, 400),
    "'x': its shape is [2]": (tensors(("x", [2], "FP32", [1])), INFER, 400),
    "'y' has fewer rows": (tensors(("x", [2], "FP32", [1, 2]), ("y", [1], "FP32", [1])), INFER, 400),
    "has 2,000,000,000": (tensors(("x", [2_000_000_000, 0], "FP32", [])), INFER, 413),
    "once for each row": (tensors(("x" * 9000, [9000], "FP32", [1] * 9000)), INFER, 413),
    "event 0: field 'x'": (tensors(("x", [1], "BYTES", ["cheap"])), INFER, 422),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_request_is_told_the_cause(server, cause):
    body, route, expected = REFUSED[cause]
    status, answer = server.post(body, route)
    assert status == expected and cause in answer["error"]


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


def test_it_answers_while_kafka_is_away_and_publishes_when_it_is_there(spawn, model, local_kafka):
    port = free_port()
    flags = "--broker", f"127.0.0.1:{port}", "--events", "served", "--outbox-megabytes", 1, "--stall-seconds", 1
    server, rows = Caller(spawn, model, *flags), table(2000, seed=1).to_dicts()
    server.predict(rows)
    assert not server.last.getheader("Deepgbm-Events")
    server.predict(rows)
    assert server.last.getheader("Deepgbm-Events") == "dropped"
    server.process.wait_for(lambda: "cannot be published" in get(server.port, "/healthz")[1], "the stall")
    assert get(server.port, "/readyz")[0] == 200
    with local_kafka(port=port) as kafka:
        server.process.wait_for(lambda: not metrics(server.port)["deepgbm_outbox_held"], "the outbox")
        assert answers(Broker(kafka.address), "served") == rows
        assert get(server.port, "/healthz")[0] == 200


def test_after_a_replacement_reasons_have_the_new_columns_and_a_model_that_cannot_decide_is_refused(spawn, model):
    store, plain, deciding = VersionStore(model), Caller(spawn, model), Caller(spawn, model, "--threshold", 0.5)
    assert plain.predict({"x": 3}, "/predict?explain=1")["reasons"][0]["column"] == "x"
    other = trained(table(500, "multiclass").rename({"x": "z"}).drop("y")).first_version()
    submit(store, new_request("bootstrap"), other)
    plain.process.wait_for_log("scoring with version 2")
    assert plain.predict({"z": 3}, "/predict?explain=1")["reasons"][0]["column"] == "z"
    deciding.process.wait_for_log("going on with version 1")
    assert deciding.predict({"x": 3})["decision"]


def test_bad_settings_are_refused(model, server):
    assert "--events needs --broker" in refusal("serve", model, "--port", free_port(), "--events", "e")
    assert "cannot listen" in refusal("serve", model, "--port", server.port)


def test_it_loads_no_library_that_it_does_not_need():
    code = "import sys, deepgbm.cli.serve; print(*{'torch', 'polars', 'lightgbm', 'kafka'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []
