"""The manifests, as a real Kubernetes API server judges them."""

import shutil
from pathlib import Path

import pytest
import yaml

from scripts.local_kubernetes import PROGRAMS, local_kubernetes
from support import overlay, unavailable

pytestmark = pytest.mark.slow
BASE = Path(__file__).parents[2] / "deploy/kubernetes/base"
MODELS = sorted(path.name for path in BASE.parent.iterdir() if path != BASE)


@pytest.fixture(scope="module")
def apply():
    """A dry run in a namespace with the strictest standard for pods. An unknown field or a warning fails it."""
    for program in PROGRAMS:
        if not shutil.which(program):
            unavailable(f"`{program}` is not on the PATH; docs/code.md says how to get it")
    with local_kubernetes() as kubectl:
        labelled = kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        assert labelled.returncode == 0, labelled.stderr
        flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"
        yield lambda text: kubectl("apply", *flags, text=text)


@pytest.mark.parametrize("name", MODELS)
def test_the_api_server_takes_every_object(apply, name):
    result = apply(yaml.safe_dump_all(overlay(name)))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("created (server dry run)") == 6


def test_each_model_has_its_own_objects_settings_and_pods():
    for name in MODELS:
        for found in overlay(name):
            assert found["metadata"]["name"].startswith(f"{name}-")
            spec = found.get("spec", {})
            if found["kind"] == "ConfigMap":
                assert found["data"]["DEEPGBM_MODEL_NAME"] == name
            if selector := spec.get("selector"):
                assert selector.get("matchLabels", selector)["app.kubernetes.io/instance"] == name
            if "template" in spec:
                [container] = spec["template"]["spec"]["containers"]
                assert container["envFrom"][0]["configMapRef"]["name"] == f"{name}-deepgbm"
            assert spec.get("serviceName", name).startswith(name)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "complaint"),
    [
        ("learner.yaml", "livenessProbe", "livelinessProbe", "unknown field"),
        ("learner.yaml", "matchLabels: { app:", "matchLabels: { role:", "does not match template"),
        ("scorer.yaml", "volumes: [{ name: tmp", "volumes: [{ name: temp", "Not found"),
        ("server.yaml", "allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", "violate PodSecurity"),
        ("bootstrap.yaml", "restartPolicy: Never", "restartPolicy: Always", "restartPolicy"),
        ("settings.yaml", '"8000"', "8000", "cannot unmarshal number"),
    ],
)
def test_it_refuses_a_broken_one(apply, name, right, wrong, complaint):
    text = (BASE / name).read_text()
    assert right in text
    result = apply(text.replace(right, wrong))
    assert result.returncode != 0
    assert complaint in result.stderr
