"""The deployment files, with their commands run outside containers, and the worked examples."""

import json
import os
import re
import subprocess
import sys
import tomllib
import urllib.parse
from pathlib import Path

import pytest
import yaml
from packaging.specifiers import SpecifierSet

from scripts.harness import clean_environment, get, post
from scripts.local_kafka import free_port
from support import answers, overlay, require

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def succeeds(*command, text=None):
    result = subprocess.run(
        command, input=text, capture_output=True, text=True, cwd=ROOT, env=clean_environment(ON_PATH), timeout=400
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "command",
    [
        "docker-compose -f deploy/compose.yaml config",
        "actionlint .github/workflows/test.yml",
        "promtool check config deploy/prometheus/prometheus.yml",
        "promtool test rules deploy/prometheus/alerts_test.yml",
    ],
)
def test_the_files_pass_their_own_tools(command):
    require(command.split()[0])
    succeeds(*command.split())


def test_every_alert_has_a_rule_test_and_a_runbook_entry():
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert alerts == re.findall(r'alertname="(\w+)"', (DEPLOY / "prometheus/alerts_test.yml").read_text())
    assert alerts == re.findall(r"^## (\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)


def test_every_query_of_the_dashboard_is_for_one_model():
    dashboard = json.loads((DEPLOY / "grafana/deepgbm.json").read_text())
    assert [variable["name"] for variable in dashboard["templating"]["list"]] == ["model_name"]
    for query in (target["expr"] for panel in dashboard["panels"] for target in panel["targets"]):
        assert query.count("deepgbm_") == query.count('model_name="$model_name"'), query


def test_both_images_have_every_extra_of_the_product():
    extras = set(PROJECT["optional-dependencies"]) - {"benchmarks", "dev", "mlflow"}
    installed = re.findall(r"/source\[(.+?)\]", (DEPLOY / "Dockerfile").read_text())
    assert [set(names.split(",")) for names in installed] == [extras, extras]


def test_the_workflow_runs_the_oldest_and_the_newest_python():
    supported = SpecifierSet(PROJECT["requires-python"])
    versions = list(supported.filter(f"3.{minor}" for minor in range(100)))
    job = yaml.safe_load((ROOT / ".github/workflows/test.yml").read_text())["jobs"]["test"]
    assert job["strategy"]["matrix"]["python"] == [versions[0], versions[-1]]


@pytest.fixture
def outside(spawn, broker, tmp_path):
    """Starts a container's command here, with this test's paths, broker, topic and port."""
    topic = broker.topic(2)
    (absent := tmp_path / "absent").mkdir()
    for library in re.findall(r"^\w+", (DEPLOY / "offline-only.txt").read_text(), re.MULTILINE):
        (absent / f"{library}.py").write_text("raise ModuleNotFoundError('the small image lacks it')")
    swaps = {
        "/data": str(tmp_path),
        "/app": str(ROOT),
        "kafka:9092": broker.address,
        "offers": topic,
        "0.0.0.0": "127.0.0.1",
    }

    def start(command, variables, port=None, http_port=None):
        command = [str(http_port or free_port()) if part == "8080" else part for part in command]

        def local(text):
            text = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], text)
            return re.sub("|".join(map(re.escape, swaps)), lambda old: swaps[old[0]], text)

        env = {name: local(value) for name, value in variables.items()} | ON_PATH
        if "bootstrap" not in " ".join(command):
            env["PYTHONPATH"] = str(absent)
        return spawn(*map(local, command), env=env | {"DEEPGBM_METRICS_PORT": str(port or free_port())})

    start.topic = topic
    return start


@pytest.mark.slow
def test_the_compose_services_run_and_prometheus_answers_every_query(outside, spawn, tmp_path):
    require("prometheus", "promtool")
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    ports = {name: free_port() for name in ("learner", "scorer", "server", "http", "prometheus")}

    def start(name):
        return outside(services[name]["command"], services[name]["environment"], ports.get(name), ports["http"])

    assert (job := start("bootstrap")).popen.wait(200) == 0, job.log
    running = {name: start(name) for name in ("feeder", "learner", "scorer", "server")}
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    jobs = [job["job_name"] for job in config["scrape_configs"]]
    targets = [
        {"job_name": j, "static_configs": [{"targets": [f"127.0.0.1:{ports[j.removeprefix('deepgbm-')]}"]}]}
        for j in jobs
    ]
    (tmp_path / "prometheus.yml").write_text(
        yaml.safe_dump({"global": {"scrape_interval": "1s"}, "scrape_configs": targets})
    )
    flags = f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/tsdb"
    prometheus = spawn("prometheus", *flags, f"--web.listen-address=127.0.0.1:{ports['prometheus']}")

    def has_data(query):
        assert post(ports["http"], "/predict", b'{"segment": "family", "price": 12}')[0] == 200
        status, body = get(ports["prometheus"], "/api/v1/query?" + urllib.parse.urlencode({"query": query}))
        return status == 200 and any(series["value"][1] != "NaN" for series in json.loads(body)["data"]["result"])

    running["server"].wait_for_log("serving version")
    panels = json.loads((DEPLOY / "grafana/deepgbm.json").read_text())["panels"]
    in_alerts = set(re.findall(r"deepgbm_\w+(?![\w(])", (DEPLOY / "prometheus/alerts.yml").read_text()))
    drawn = [target["expr"].replace("$model_name", outside.topic) for panel in panels for target in panel["targets"]]
    # This model has no choices, quantiles or related sources. The tests of those read their metrics.
    in_alerts.remove("deepgbm_related_state")
    drawn = [query for query in drawn if not query.startswith(("deepgbm_choice_", "deepgbm_quantile_"))]
    for query in ["sum(up) == 3", *drawn, *in_alerts]:
        prometheus.wait_for(lambda query=query: has_data(query), query)
    assert not any(has_data(query.replace(outside.topic, "another")) for query in drawn)
    for name in ("learner", "scorer", "server"):
        succeeds("promtool", "check", "metrics", text=get(ports[name], "/metrics")[1])
        succeeds(*(part.replace("8000", str(ports[name])) for part in services[name]["healthcheck"]["test"][1:]))
        assert running[name].stop() == 0, running[name].log


@pytest.mark.slow
def test_the_kubernetes_commands_run_on_s3_and_pass_their_probes(outside, broker, s3, tmp_path):
    objects = overlay("offers")
    variables = next(found["data"] for found in objects if found["kind"] == "ConfigMap") | {"MODEL": s3}
    pods = [found["spec"]["template"]["spec"] for found in objects if "template" in found.get("spec", {})]
    containers = {pod["containers"][0]["name"]: pod["containers"][0] for pod in pods}
    succeeds("python", "examples/simulate.py", "prices", tmp_path, "10")
    assert (job := outside(containers.pop("bootstrap")["command"], variables)).popen.wait(200) == 0, job.log
    broker.send(outside.topic, [b'{"offer": 1, "segment": "family", "price": 12}'])
    for container in containers.values():
        pod = outside(container["command"], variables, port := free_port())
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            route = container[probe]["httpGet"]["path"]
            pod.wait_for(lambda port=port, route=route: get(port, route)[0] == 200, probe)
    [answer] = pod.wait_for(lambda: answers(broker, f"{outside.topic}.predictions"), "a prediction")
    assert answer["prediction"] > 0.9


@pytest.mark.slow
def test_the_price_example_follows_the_change(broker):
    chances = re.findall(r"at \d+,(.+)", succeeds("bash", "examples/prices.sh", broker.address))
    assert list(map(float, chances)) == pytest.approx([0.92, 0.5, 0.5, 0.08], abs=0.15)  # the simulation's true chances


@pytest.mark.slow
def test_the_fraud_example_is_as_good_live_as_its_bootstrap_said(broker):
    printed = succeeds("bash", "examples/fraud.sh", broker.address)
    live = {name: float(value) for name, value in re.findall(r'"(\w+)": ([\d.]+)', printed)}
    assert re.search(r"^terminal +1d, 7d, 30d +amount$", printed, re.MULTILINE)
    assert live["joined"] > 30_000 and live["pr_auc"] > 0.5
    assert float(re.findall(r"^pr_auc .* (\S+)$", printed, re.MULTILINE)[0]) == pytest.approx(live["pr_auc"], abs=0.15)


@pytest.mark.slow
def test_the_shop_example_decides_by_its_related_topics(broker):
    printed = succeeds("bash", "examples/shop.sh", broker.address)
    assert re.search(r'"decision":true.*"column":"views by customer\+product', printed)
    assert float(re.findall(r'"auc": ([\d.]+)', printed)[-1]) > 0.8


@pytest.mark.slow
def test_the_click_example_joins_clicks_and_defaults_the_rest(broker):
    counts = {
        name: int(count)
        for name, count in re.findall(r'"(\w+)": (\d+)', succeeds("bash", "examples/clicks.sh", broker.address))
    }
    assert counts["events_learned"] + counts["events_waiting"] == 30_000
    assert counts["joined"] > 4000 and counts["defaulted"] > 20_000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["search", "shipping_fee"])
def test_the_examples_of_choosing_beat_the_old_rule(broker, tmp_path, name):
    printed = succeeds("bash", f"examples/{name}.sh", broker.address, tmp_path / "gain.svg", "1000")
    [(gain, old)] = re.findall(r"gained ([\d.]+)\. The old rule gained ([\d.]+)", printed)
    assert float(gain) > float(old) and "best possible" in (tmp_path / "gain.svg").read_text()
    [judged] = re.findall(r"^([\d,]+) requests", printed, re.MULTILINE)  # without the last, whose waits are still open
    assert "gained for each request" in printed and 300 < int(judged.replace(",", "")) <= 1000


@pytest.mark.slow
def test_the_demand_example_follows_the_discount_and_the_hours():
    lines = succeeds("bash", "examples/demand.sh").splitlines()
    none, some, deep, half_day = (float(line.split(",")[0]) for line in lines[-4:])
    assert 0 < none < some < deep == pytest.approx(2 * half_day)


@pytest.mark.slow
def test_the_delivery_example_keeps_its_promise(broker):
    [share] = re.findall(r"([\d.]+)% for 0.9", succeeds("bash", "examples/delivery.sh", broker.address))
    assert float(share) == pytest.approx(90, abs=1)
