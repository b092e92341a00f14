"""Imports point one way, and a part, a stage, a loss, a kind of column or a format is one class and one line."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.stage import Stage
from deepgbm.learner.stages import STAGES
from deepgbm.model import scores
from deepgbm.model.features import ENCODERS
from deepgbm.model.features.encoder import Encoder, Feature
from deepgbm.model.losses import LOSSES, Loss, loss_for
from deepgbm.model.parts import PARTS
from deepgbm.model.parts.part import Part
from deepgbm.online.records.codecs import CODECS
from deepgbm.online.records.codecs.codec import Codec
from support import encoded, joining, label, records, stored, table, trained

ROOT = Path(__file__).parents[1]
LAYERS = "model", "store", "learner", "bootstrap", "online", "stream", "cli"


def imports(path):
    package = ".".join(["deepgbm", *path.relative_to(ROOT).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{name.name}".split(".") for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name.split(".") for name in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    allowed, found = LAYERS[: LAYERS.index(layer) + 1], set()
    for path in (ROOT / layer).rglob("*.py"):
        for names in imports(path):
            found.add(names[0])
            assert names[0] != "deepgbm" or names[1] in allowed, f"{path} imports {'.'.join(names)}"
    assert "deepgbm" in found
    assert layer in ("stream", "cli") or not found & {"faust", "aiokafka", "kafka", "confluent_kafka"}


def module_name(path):
    return ".".join(["deepgbm", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")


def test_no_imports_go_in_a_circle():
    """Imports within functions and those for typing count too."""
    paths = {module_name(path): path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    graph = graphlib.TopologicalSorter()
    for module, path in paths.items():
        for names in imports(path):
            imported = ".".join(names)
            if imported not in paths:  # a name within a module
                imported = ".".join(names[:-1])
            if imported in paths and imported != module:
                graph.add(module, imported)
    assert len(list(graph.static_order())) > len(paths) / 2  # a CycleError names the circle


def test_the_agents_load_no_training_library():
    code = "import sys, deepgbm.cli.services; print(*{'torch', 'polars'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


@pytest.fixture
def register():
    registered = []
    yield lambda registry, kind: (registry.append(kind), registered.append(registry))
    for registry in registered:
        registry.pop()


class BaseRate(Part[None]):
    name, switches, score_names = "base_rate", ("base_rate",), ("base rate",)

    def __init__(self, blueprint, layout, state):
        self.counts = state.get("counts", np.ones(2))

    def state(self):
        return {"counts": self.counts}

    def prepare(self, encoded):
        return None

    def scores(self, encoded, work):
        return np.full((len(encoded.rows), 1, 1), np.log(self.counts[1] / self.counts[0]))

    def learn(self, batch, work):
        self.counts += np.bincount(batch.rows.labels.astype(int), minlength=2)
        return True


def test_a_new_part_is_trained_weighed_saved_and_restored(register):
    register(PARTS, BaseRate)
    session = joining(snapshot := trained(table(400)).first_version())
    session.take(records(*encoded(table(256, seed=1))), 0)
    session = joining(stored(session.save(snapshot.header, 2, "time")))
    assert session.model.state()["base_rate.counts"].sum() == 2 + 400 + 256
    assert "base rate" in session.model.stacker_weights()


class BiasCorrection(Stage):
    """Adds the mean error of the recent events to each prediction."""

    name = "bias"

    def __init__(self, context, state):
        self.context = context
        self.bias = state.get("bias", np.zeros(2))  # now, and at the last `keep`

    def state(self):
        return {"bias": self.bias}

    def answer(self, answer):
        answer.predictions = answer.predictions + self.bias[0]

    def learn(self, batch, examples):
        errors = batch.labels - batch.as_answered().predictions[:, 0]
        self.bias[0] += 0.5 * (errors.mean() - self.bias[0])

    def keep(self):
        self.bias[1] = self.bias[0]

    def roll_back(self, undone):
        self.bias[0] = self.bias[1]


def test_a_new_stage_answers_learns_and_is_saved(register, snapshots):
    snapshot, higher = (
        snapshots("regression", correction=False),
        table(256, "regression", 1).with_columns(pl.col("label") + 10),
    )
    plain = joining(snapshot, None)
    register(STAGES, BiasCorrection)
    for session in (plain, biased := joining(snapshot, None)):
        session.take(records(*encoded(higher)), 0)
    restarted = joining(stored(biased.save(snapshot.header, 2, "time")), None)
    ours, theirs = (session.take(records({"x": 1}), 0).predictions[0, 0] for session in (restarted, plain))
    assert ours - theirs == pytest.approx(5, abs=1)


class Gamma(Loss):
    __slots__ = ()
    name, tasks, metric, title = "gamma", ("regression",), "deviance", "deviance"

    def link(self, scores):
        scores[0] = np.exp(scores[0])

    def gradient(self, expected, target):
        return 1 - target / expected

    def curvature(self, expected, target):
        return (1 + target / expected) / 2

    def margins(self, expected):
        return np.log(expected)

    def event_losses(self, predictions, labels):
        return 2 * (labels / predictions[:, 0] - 1 - np.log(labels / predictions[:, 0]))

    def objective(self, outputs):
        return {"objective": "gamma"}

    def torch_losses(self, scores, targets):
        return 2 * (scores + targets / scores.exp())[:, 0]


@pytest.mark.slow  # every loop is compiled for it
def test_a_new_loss_reaches_every_part(monkeypatch):
    def amounts(seed):
        frame = table(2000, "regression", seed)
        return frame.with_columns(label=np.random.default_rng(seed).gamma(4, np.exp(frame["x"].to_numpy())))

    # Saved loops would name this module, and no other process could read them.
    monkeypatch.setattr("deepgbm.model.compiled._Cache.save_overload", lambda *_: None)
    gamma = Gamma(True, 0.0, 10.0, 4.0, log_link=True)
    for module in ("model.losses", "bootstrap.tables.labels"):
        monkeypatch.setattr(f"deepgbm.{module}.LOSSES", [*LOSSES, gamma])
    session, stream = joining(trained(amounts(0), loss="gamma").first_version(), None), amounts(1)
    predictions = session.take(records(*encoded(stream)), 0).predictions[:, 0]
    assert predictions.min() > 0 and np.corrcoef(np.log(predictions), stream["x"])[0, 1] > 0.95


class Addresses(Encoder):
    """IPv4 addresses, by their first byte."""

    kind, array = "address", "remembered"  # it borrows a field, where a real one adds its own to `Rows`

    def __init__(self, blueprint, tables, state):
        self.features = tuple(map(Feature, self.columns(blueprint.schema)))

    @classmethod
    def recognise(cls, column):
        return "IPv4" if column.dtype == pl.String and column.str.contains(r"^(\d+\.){3}\d+$").all() else None

    @classmethod
    def reader(cls, schema):
        def read(count, column, faults):
            networks = [[(value or "nan").split(".")[0] for value in column(name)] for name in cls.columns(schema)]
            return np.array(networks, np.float32).T

        return read

    def derive(self, rows, slots, clock):
        return rows.remembered


def test_a_new_kind_of_column_is_recognised_learned_and_kept_by_waiting_events(register):
    def visits(count, seed):
        networks = np.random.default_rng(seed).integers(256, size=count)
        addresses = [f"{network}.0.{seed}.{n}" for n, network in enumerate(networks)]
        return table(count, seed=seed).with_columns(ip=pl.Series(addresses), label=1 * (networks > 99))

    register(ENCODERS, Addresses)
    session, stream = joining(snapshot := trained(visits(1000, 0)).first_version()), visits(200, 1)
    predictions = session.take(records(*encoded(stream.drop("label"))), 0).predictions
    assert scores.mean_loss(loss_for("binary"), predictions, stream["label"].to_numpy()) < 0.3
    session = joining(stored(session.save(snapshot.header, 2, "time")))
    session.take([label("e7", 0)], 0)
    session.flush()
    assert session.vitals().recent.remembered.tolist() == [[int(stream["ip"][7].split(".")[0])]]


class Pairs(Codec):
    """`?x=1&city=c2`"""

    name = "pairs"

    @staticmethod
    def recognises(value):
        return value.startswith(b"?")

    @staticmethod
    def read(value):
        return dict(pair.split("=") for pair in value[1:].decode().split("&"))


def test_a_new_format_may_share_a_topic_with_json(register, snapshot):
    register(CODECS, Pairs)
    events = records(b"?x=1.5&city=c2", {"x": 1.5, "city": "c2"}, b"?x=-1", b"?x=cheap")
    answers = joining(snapshot).take(events, 0)
    assert answers.predictions[0] == pytest.approx(answers.predictions[1]) and answers.predictions[2] < 0.5
    assert "'x' is not a number" in answers.rejected[0][1]


def test_every_package_is_listed_for_the_wheel():
    folders = {path.parent.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(["deepgbm", *folder.parts]) for folder in folders}
