"""The manifests, as a real Kubernetes API server judges them."""

import shutil
from pathlib import Path

import pytest
import yaml

from scripts.local_kubernetes import PROGRAMS, local_kubernetes
from support import unavailable

pytestmark = pytest.mark.slow
MANIFESTS = Path(__file__).parents[2] / "deploy" / "kubernetes"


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


@pytest.mark.parametrize("name", sorted(path.name for path in MANIFESTS.iterdir()))
def test_the_api_server_takes_every_object(apply, name):
    text = (MANIFESTS / name).read_text()
    result = apply(text)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("created (server dry run)") == len(list(yaml.safe_load_all(text)))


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
    text = (MANIFESTS / name).read_text()
    assert right in text
    result = apply(text.replace(right, wrong))
    assert result.returncode != 0
    assert complaint in result.stderr
