"""From Kafka to Kafka. The small input is 200 events a second, each fetched alone. The large one is a backlog."""

import copy
from collections.abc import Iterator

import msgspec

from scripts.harness import DEEPGBM, Broker

from ..load import play
from .cases import SIZES, Case, Timing
from .commands import process_seconds
from .python import CANDIDATES

_EVENTS_A_SECOND = 200
_SINGLE_EVENTS = 400
_SHORT_STREAM = 5000  # of events that get reasons, and of requests to choose
_FED_ROWS = 100, 80_000
_TOOLS = "a pipeline with no model, from its start to the end of as many events"
PEERS = {"`run`": "Vowpal Wabbit's pipeline", "`feed`": _TOOLS, "`capture`": _TOOLS}


def _time_pipeline(case: Case, broker: Broker, name: str, work: str) -> Iterator[Timing]:
    feature = case.feature
    bench = copy.copy(case.bench)
    if feature.chooses:
        bench.values = [msgspec.json.encode(request) for request in case.requests(CANDIDATES[0], _SHORT_STREAM)]
    count = (_SHORT_STREAM if feature.explains else len(bench.values)) - _SINGLE_EVENTS
    with bench.running(name, *feature.flags, *feature.run_flags) as running:
        _, cpu = bench.work_off(running, count)
        yield Timing(work, "large", cpu / count)
        if feature.label_delay:  # it is hours long, and single events go by the clock
            return
        values = bench.values[count : count + _SINGLE_EVENTS]
        plan = [(place / _EVENTS_A_SECOND, running.events, value) for place, value in enumerate(values)]
        before = running.cpu_seconds()
        play(broker, plan, running.predictions, len(plan))
        yield Timing(work, "small", (running.cpu_seconds() - before) / len(plan))


def time_feature(case: Case, broker: Broker) -> Iterator[Timing]:
    return _time_pipeline(case, broker, "deepgbm", "`run`")


def time_other_commands(case: Case, broker: Broker) -> Iterator[Timing]:
    for size, rows in zip(SIZES, _FED_ROWS, strict=True):
        topic = broker.topic()
        table = case.folder / "fed.parquet"
        case.stream[:rows].write_parquet(table)
        seconds = process_seconds(*DEEPGBM, "feed", table, "--broker", broker.address, "--topic", topic)
        yield Timing("`feed`", size, seconds)
        out = case.folder / f"captured-{size}.parquet"
        seconds = process_seconds(*DEEPGBM, "capture", "--broker", broker.address, "--events", topic, "--out", out)
        yield Timing("`capture`", size, seconds)


def time_peers(plain: Case, broker: Broker) -> Iterator[Timing]:
    yield from _time_pipeline(plain, broker, "vw", PEERS["`run`"])
    for size, rows in zip(SIZES, _FED_ROWS, strict=True):
        with plain.bench.running("floor") as running:
            plain.bench.work_off(running, rows)
            yield Timing(_TOOLS, size, running.cpu_seconds())
