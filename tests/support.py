"""Small simulated tables, and short ways to drive the product."""

import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from deepgbm.bootstrap.api import train_on_table
from deepgbm.bootstrap.report import Observer
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.learner.settings import JoinSettings
from deepgbm.learner.sources import Sources
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore, file_name
from scripts.harness import DEEPGBM, clean_environment, get

QUICK = {"trees": 12, "refit_trees": 8, "distill_steps": 30}
_SCRATCH = tempfile.TemporaryDirectory()


def table(count, task="binary", seed=0, first=0):
    random = np.random.default_rng(seed)
    x, y, city = random.normal(size=count), random.normal(size=count), random.integers(8, size=count)
    score = 2 * x + (city - 3.5) / 2 + random.normal(0, 0.7, count)
    labels = {
        "binary": (score > 0).astype(int),
        "regression": 100 + 10 * score,
        "multiclass": np.array(["low", "mid", "high"])[np.digitize(score, [-1, 1])],
    }
    ids = [f"e{first + n}" for n in range(count)]
    return pl.DataFrame({"id": ids, "x": x, "y": y, "city": [f"c{n}" for n in city], "label": labels[task]})


def posts(count, task="binary", seed=0, dialect="old"):
    """Titles and tags that decide the label. Another dialect has other words for the same effects."""
    random, effects = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(2, 60))
    words = [random.integers(60, size=random.integers(4, 8)) for _ in range(count)]
    tags = [random.permutation(60)[: random.integers(7)] for _ in range(count)]
    score = np.array([effects[0, w].sum() + effects[1, t].sum() for w, t in zip(words, tags, strict=True)])
    labels = {
        "binary": (score > 0).astype(int),
        "regression": score + random.normal(0, 0.3, count),
        "multiclass": np.array(["low", "mid", "high"])[np.digitize(score, [-1.5, 1.5])],
    }
    return table(count, seed=seed).select(
        "id",
        "x",
        title=pl.Series([" ".join(f"{dialect}{word}" for word in title) for title in words]),
        tags=pl.Series([[f"{dialect} tag {tag}" for tag in numbers] for numbers in tags], dtype=pl.List(pl.String)),
        label=pl.Series(labels[task]),
    )


ITEMS = [{"item": f"i{n}", "price": 1.0 + n % 2} for n in range(6)]


def shown_items(count, seed=0):
    """Segment n likes item n, and the second slot is seen half as often."""
    random = np.random.default_rng(seed)
    segments, items, slots = random.integers(3, size=count), random.integers(6, size=count), 1 + np.arange(count) % 2
    labels = random.random(count) < np.where(segments == items, 0.7, 0.2) / slots
    shown = zip(segments, items, slots.tolist(), labels.tolist(), strict=True)
    return pl.DataFrame([{"segment": f"s{s}", **ITEMS[i], "slot": slot, "label": int(y)} for s, i, slot, y in shown])


def trained(source, **settings):
    return train_on_table(source, {"label": "label", "id": "id"} | QUICK | settings, Observer())[0]


def rows_of(frame, schema):
    return read_table(frame, TableSettings()).rows(schema)


def process(learner, frame, first=0):
    sources = Sources(np.zeros(len(frame), int), first + np.arange(len(frame)))
    return learner.process(rows_of(frame, learner.model.schema), sources)


def joining(version, label_topic="labels", **settings):
    return LearningSession(version, LearningOptions(join=JoinSettings(**settings), inputs=InputSettings(label_topic)))


def encoded(frame):
    return [json.dumps(row).encode() for row in frame.iter_rows(named=True)]


def checksum(places):
    return sum((partition + 1) * (offset + 1) ** 2 for partition, offset in places) % 2**64


def stored(version):
    """`version` as it reads back from a model directory."""
    store = VersionStore(_SCRATCH.name)  # always the same, since a later version may name this one's segments
    store.write(version)
    version = store.latest()
    store.folder.delete(file_name(version.header.version))
    return version


def assert_same_arrays(left, right):
    assert left.keys() == right.keys()
    for name in left:
        np.testing.assert_array_equal(left[name], right[name], name)


@dataclass
class Record:
    value: bytes | None
    offset: int = 0
    topic: str = "events"
    timestamp: int = 0
    partition: int = 0
    key: bytes | None = None
    headers: tuple = ()
    dropped_bytes: int = 0


def records(*values):
    return [Record(json.dumps(v).encode() if isinstance(v, dict) else v, offset) for offset, v in enumerate(values)]


def event(name, seconds, offset=0):
    return Record(json.dumps({"id": name, "x": 1}).encode(), offset, "events", seconds * 1000)


def label(name, seconds, value=1):
    return Record(json.dumps({"id": name, "label": value}).encode(), 0, "labels", seconds * 1000)


def joined(snapshot, *steps, **settings):
    """A step is a list of records, a watermark, or `restart`."""
    settings = {"label_wait": 10} | settings
    session = joining(snapshot, **settings)
    for step in steps:
        if step == "restart":
            session = joining(stored(session.save(snapshot.header, 2, "time")), **settings)
        elif isinstance(step, list):
            session.take(step, 1e9)
        else:
            session.advance(step)
    session.flush()
    return session


@st.composite
def mutations(draw, data):
    """`data` with a few stretches replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        new = draw(st.binary(max_size=4) | st.sampled_from([b"\xff" * 9, b"\xfe\xff\xff\xff\x0f", b"[" * 40]))
        data = data[:start] + new + data[start + draw(st.sampled_from([0, len(new), len(new), 9, len(data)])) :]
    return data


def counts(outcomes):
    return {name: count for name, count in outcomes.items() if count}


def deepgbm(*arguments, status=0, env=None):
    command = [*DEEPGBM, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment(env), timeout=300)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def refusal(*arguments, env=None):
    """The one line with which a command gives up."""
    line = deepgbm(*arguments, status=1, env=env).stderr.splitlines()[-1]
    assert line.startswith("error: ")
    return line


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            unavailable(f"`{program}` is not on the PATH; .ci/run installs it")


def overlay(name):
    """The objects that Kustomize makes of one model's folder in deploy/kubernetes."""
    require("kubectl")
    folder = Path(__file__).parents[1] / "deploy/kubernetes" / name
    built = subprocess.run(["kubectl", "kustomize", folder], capture_output=True, text=True, timeout=60)
    assert (built.returncode, built.stderr) == (0, "")
    return list(yaml.safe_load_all(built.stdout))


def answers(broker, topic):
    return [json.loads(record.value()) for record in broker.read(topic)]


def places(broker, topic):
    return [(record.partition(), record.offset()) for record in broker.read(topic)]


def sources(predictions):
    return [(prediction["source"]["partition"], prediction["source"]["offset"]) for prediction in predictions]


def progress(directory):
    return VersionStore(directory).latest().header.progress


def metrics(port):
    """Each sample's value, by its name and its label's value, as in `deepgbm_events_total learned`."""
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {" ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}
