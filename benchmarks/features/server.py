"""`deepgbm serve`. A small request has one event, or 10 candidates; a large one 1,000 of either."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import psutil

from scripts.harness import DEEPGBM, Process
from scripts.local_kafka import free_port

from ..serving import NO_MODEL, ask
from .cases import SIZES, Case, Timing
from .python import CANDIDATES

_EVENTS = 1000
_SECONDS = 1.0
PEERS = {"POST /predict": "the server with no model", "POST /choose": "that server, with an event for each candidate"}


@contextmanager
def _serving(*command: object) -> Iterator[tuple[Process, int]]:
    port = free_port()
    with Process(*command, "--port", port) as process:
        process.wait_for_log("serving version")
        yield process, port


def _seconds_a_request(server: tuple[Process, int], route: str, bodies: list[object]) -> float:
    process, port = server
    encoded = itertools.cycle([msgspec.json.encode(body) for body in bodies])
    ask(port, encoded, route, _SECONDS / 10)
    before = sum(psutil.Process(process.popen.pid).cpu_times()[:2])
    requests = len(ask(port, encoded, route, _SECONDS))
    return (sum(psutil.Process(process.popen.pid).cpu_times()[:2]) - before) / requests


def _time_predictions(case: Case, server: tuple[Process, int], work: str) -> Iterator[Timing]:
    events: list[object] = [*case.stream[:_EVENTS].drop("label").to_dicts()]
    yield Timing(work, "small", _seconds_a_request(server, "/predict", events))
    yield Timing(work, "large", _seconds_a_request(server, "/predict", [events]))


def time_feature(case: Case) -> Iterator[Timing]:
    with _serving(*DEEPGBM, "serve", case.model, *case.feature.flags) as server:
        yield from _time_predictions(case, server, "POST /predict")
        if case.feature.chooses:
            for size, candidates in zip(SIZES, CANDIDATES, strict=True):
                seconds = _seconds_a_request(server, "/choose", [*case.requests(candidates, 50)])
                yield Timing("POST /choose", size, seconds)


def time_peers(plain: Case) -> Iterator[Timing]:
    with _serving(sys.executable, "-c", NO_MODEL, "serve", plain.model) as server:
        yield from _time_predictions(plain, server, PEERS["POST /predict"])
        for size, candidates in zip(SIZES, CANDIDATES, strict=True):
            events = plain.stream[:candidates].drop("label").to_dicts()
            yield Timing(PEERS["POST /choose"], size, _seconds_a_request(server, "/predict", [events]))
