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
_TABLE_ROWS = 20_000  # of the sample, to bootstrap on; the rest are streamed
_LEAD = 3000  # events sent ahead of their predictions: the embedded broker drops what it holds beyond a few megabytes
_PATIENCE_SECONDS = 90  # without a prediction; a first run compiles its loops in this time
_STOP_SECONDS = 10  # for the agent to write its last version, before it is killed
_POLL_SECONDS = 0.2  # the longest wait for predictions, before more is sent and the bar moves
_SHOWN_LOG_CHARACTERS = 500  # from the end of the agent's log, which has the cause
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def demo() -> None:
    """Bootstrap on the first flights, stream the rest through `deepgbm run`, and compare that with the frozen model."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    flights = pl.read_parquet(SAMPLE)
    table = flights[:_TABLE_ROWS]
    stream = flights[_TABLE_ROWS:]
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
    scored = {name: scores.score(loss_for("binary"), predictions, labels) for name, predictions in by_model.items()}
    print_scores("on the streamed flights", scored)


@contextlib.contextmanager
def _agent(model: str, broker: str, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run `deepgbm run` as a child process for the length of the block, without the user's DEEPGBM_ variables.

    A `ChildProcessError` from the block becomes an error with the end of the child's `log`.
    """
    command = [sys.executable, "-m", "deepgbm.cli", "run", model, "--broker", broker]
    command += ["--events", "flights", "--predictions", "predictions", "--version-every-events", "20000"]
    command += ["--broker-version", BROKER_VERSION]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DEEPGBM_")}
    with log.open("wb") as output:
        agent = subprocess.Popen(command, stderr=output, env=environment, preexec_fn=_die_with_parent)
    try:
        yield agent
    except ChildProcessError:
        raise DeepGBMError(f"the demo's agent stopped: {log.read_text()[-_SHOWN_LOG_CHARACTERS:]}") from None
    finally:
        agent.terminate()
        try:
            agent.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            agent.kill()
            agent.wait()


def _die_with_parent() -> None:
    """Ask Linux to kill this process when its parent ends, so that a demo that is killed leaves no agent."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _stream(flights: pl.DataFrame, broker: str, agent: subprocess.Popen[bytes], frozen: Array) -> Array:
    """Send the flights, and return the prediction that comes back for each, [n, 1].

    The progress bar compares those with the `frozen` model's. Raises `ChildProcessError` if the agent stops.
    """
    labels = flights.get_column("label").to_numpy()
    live = np.full((len(flights), 1), np.nan)
    sent = received = 0
    heard = time.monotonic()
    with (
        Sender(KafkaSettings(broker=broker, broker_version=BROKER_VERSION), ["flights"]) as sender,
        Subscriber(broker, "predictions", broker_version=BROKER_VERSION) as subscriber,
        Display() as display,
    ):
        while received < len(flights):
            sent += _send(flights[sent : received + _LEAD], sent, sender)
            for message in subscriber.poll(_POLL_SECONDS):
                prediction = message.json()
                live[int(prediction["id"])] = prediction["prediction"]
                heard = time.monotonic()
            if agent.poll() is not None or time.monotonic() - heard > _PATIENCE_SECONDS:
                raise ChildProcessError
            done = ~np.isnan(live[:, 0])
            received = int(done.sum())
            if received:
                live_loss = scores.mean_loss(loss_for("binary"), live[done], labels[done])
                frozen_loss = scores.mean_loss(loss_for("binary"), frozen[done], labels[done])
                display.advance(
                    "Flights", received, len(flights), f"log loss {live_loss:.4f}, frozen {frozen_loss:.4f}"
                )
    return live


def _send(flights: pl.DataFrame, first_number: int, sender: Sender) -> int:
    """Send `flights` as events, each with its number as its key. Returns how many were sent."""
    numbered = enumerate(flights.iter_rows(named=True), first_number)
    sends = (("flights", event, number, None) for number, event in numbered)
    count = max(feed(sends, sender, "flights"), default=0)  # it yields its count so far
    sender.flush()
    return count
