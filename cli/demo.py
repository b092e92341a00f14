"""`deepgbm demo`: the main job on real flights, with the real agent and an embedded broker."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import polars as pl

from ..bootstrap.api import bootstrap_observed
from ..model import scores
from ..model.arrays import Array
from ..model.errors import DeepGBMError
from ..model.losses import loss_for
from ..online.predictor import Predictor
from ..store.directory import VersionStore
from ..stream.clients import Subscriber
from ..stream.feed import feed
from ..stream.kafka.embedded import BROKER_VERSION, embedded_broker
from ..stream.kafka.sender import Sender
from ..stream.settings import KafkaSettings
from .display import Display, print_scores
from .offline import print_report

SAMPLE = Path(__file__).with_name("flights_sample.parquet")
_TABLE_ROWS = 20_000
_LEAD = 3000  # the embedded broker drops what it holds beyond a few megabytes
_PATIENCE_SECONDS = 90


def demo() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    flights = pl.read_parquet(SAMPLE)
    table, stream = flights[:_TABLE_ROWS], flights[_TABLE_ROWS:]
    with (
        tempfile.TemporaryDirectory(prefix="deepgbm-demo-") as directory,
        embedded_broker("flights", "predictions", "flights.dead-letters") as broker,
    ):
        click.echo(f"Will a flight from New York arrive late? Bootstrapping on the first {len(table):,} of 2013.\n")
        store = VersionStore(Path(directory) / "model")
        with Display() as display:
            report = bootstrap_observed(table, store, {"label": "label"}, display)
            frozen = Predictor(store.directory).predict(stream).get_column("prediction").to_numpy()[:, None]
        print_report(report)

        click.echo(f"\nStreaming the next {len(stream):,} through `deepgbm run`.")
        with _agent(store.directory, broker, Path(directory) / "run.log") as agent:
            live = _stream(stream, broker, agent, frozen)
        last = store.latest().header

    labels = stream.get_column("label").to_numpy()
    click.echo(f"Version {last.version} has learned {last.progress.outcomes['learned']:,} events.\n")
    by_model = {"learning model": live, "frozen snapshot": frozen}
    print_scores(
        "on the streamed flights", {n: scores.score(loss_for("binary"), p, labels) for n, p in by_model.items()}
    )


@contextlib.contextmanager
def _agent(model: str, broker: str, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "deepgbm.cli", "run", model, "--broker", broker]
    command += ["--events", "flights", "--predictions", "predictions", "--version-every-events", "20000"]
    command += ["--broker-version", BROKER_VERSION]
    own_settings = {name: value for name, value in os.environ.items() if not name.startswith("DEEPGBM_")}
    with log.open("wb") as output:
        agent = subprocess.Popen(command, stderr=output, env=own_settings, preexec_fn=_die_with_parent)
    try:
        yield agent
    except ChildProcessError:
        raise DeepGBMError(f"the demo's agent stopped: {log.read_text()[-500:]}") from None
    finally:
        agent.terminate()
        try:
            agent.wait(10)
        except subprocess.TimeoutExpired:
            agent.kill()
            agent.wait()


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _stream(flights: pl.DataFrame, broker: str, agent: subprocess.Popen[bytes], frozen: Array) -> Array:
    """Send the flights, and return the prediction that comes back for each."""
    labels, live = flights.get_column("label").to_numpy(), np.full((len(flights), 1), np.nan)
    sent = received = 0
    heard = time.monotonic()
    with (
        Sender(KafkaSettings(broker=broker, broker_version=BROKER_VERSION), ["flights"]) as sender,
        Subscriber(broker, "predictions", broker_version=BROKER_VERSION) as subscriber,
        Display() as display,
    ):
        while received < len(flights):
            events = enumerate(flights[sent : received + _LEAD].iter_rows(named=True), sent)
            sent += max(feed((("flights", event, row, None) for row, event in events), sender, "flights"), default=0)
            sender.flush()
            for message in subscriber.poll(0.2):
                prediction = message.json()
                live[int(prediction["id"])] = prediction["prediction"]
                heard = time.monotonic()
            if agent.poll() is not None or time.monotonic() - heard > _PATIENCE_SECONDS:
                raise ChildProcessError
            done = ~np.isnan(live[:, 0])
            if received := int(done.sum()):
                losses = [
                    scores.mean_loss(loss_for("binary"), predicted[done], labels[done]) for predicted in (live, frozen)
                ]
                display.advance("Flights", received, len(flights), "log loss {:.4f}, frozen {:.4f}".format(*losses))
    return live
