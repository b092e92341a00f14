"""Each step of a checkpoint fails in turn. No broker is needed for that."""

import asyncio
import errno
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from deepgbm.model.errors import DeepGBMError, StorageError, VersionTakenError
from deepgbm.online.learning_session import LearningOptions
from deepgbm.online.records.router import InputSettings
from deepgbm.online.resume import resume
from deepgbm.store.chunks import MemoryChunk
from deepgbm.store.directory import VersionStore
from deepgbm.store.folders import DiskFolder
from deepgbm.store.lease import Lease
from deepgbm.store.version import IncrementalVersion
from deepgbm.store.writer import VersionWriter
from deepgbm.stream import checkpointer
from deepgbm.stream.checkpointer import Checkpointer
from deepgbm.stream.monitoring.health import Health
from deepgbm.stream.settings import RunSettings
from support import assert_same_arrays, checksum, encoded, label, records, table

OPTIONS = LearningOptions(inputs=InputSettings("labels"))
EVENTS = records(*encoded(table(900, seed=1).drop("label")))
STEPS = "delta", "settle", "model segment", "events segment", "manifest", "prune"


class Crash(Exception):
    """Stands for the end of the process."""


class Run:
    """A learner without Kafka, whose `fault` is raised at the step in `failing`."""

    def __init__(self, directory, **settings):
        self.store, self.failing, self.fault, self.steps = VersionStore(directory), None, None, []
        parent, self.session = resume(self.store, OPTIONS, False)
        first = self.session.save_changes(parent, self.store.numbers()[-1] + 1, "start")
        settings = RunSettings(events="events", publish=False, **{"keep_versions": 2} | settings)
        lease = Lease(self.store, 10)
        self.writer = writer = VersionWriter(self.store, first, settings.delta_seconds, lease, settings.keep_versions)
        self.session.note_written(first, writer.write_first())
        self.health = Health(0)
        self.checkpointer = Checkpointer(self.session, writer, settings, self.health, self.settle, asyncio.create_task)
        self.clock, self.hanging, self.released = 1e12, None, threading.Event()
        for action in ("create", "replace", "delete"):
            setattr(self.store.folder, action, self.watched(action, getattr(self.store.folder, action)))

    def watched(self, action, function):
        def call(name, *data):
            step = "delta" if action == "replace" else "prune" if action == "delete" else "manifest"
            self.reach(f"{name.rpartition('-')[2]} segment" if step == "manifest" and "/" in name else step)
            function(name, *data)

        return call

    def reach(self, step):
        self.steps.append(step)
        if step == self.hanging:
            assert self.released.wait(60)
        if step == self.failing:
            raise self.fault

    async def settle(self):
        self.reach("settle")

    def take(self, stop):
        """Events up to `stop`, and the labels of the even ones among those 100 before."""
        start = self.session.progress.offsets.get("events", {0: 0})[0]
        for first in range(start, stop, 100):
            self.session.take(EVENTS[first : first + 100], 0)
            self.session.take([label(f"e{n}", 0, n % 3 == 0) for n in range(first - 100, first, 2) if n >= 0], 0)
            self.session.flush()
        self.session.progress.offsets = {"events": {0: stop}}

    async def checkpoint(self, stop):
        self.take(stop)
        self.clock += 10
        self.checkpointer.start("events", self.clock)
        await self.checkpointer.wait()

    async def batch(self, stop):
        """Two seconds later. It lets a commit end, and a delta that can."""
        self.take(stop)
        self.clock += 2
        self.checkpointer.after_batch(100, self.clock)
        await self.checkpointer._committing
        if self.hanging != "delta":
            await self.checkpointer._offering


def assert_nothing_lost_or_repeated(directory):
    last = Run(directory)
    last.take(900)
    last.session.take([label(f"e{n}", 0) for n in range(900)], 0)
    last.session.flush()
    assert last.session.progress.learned_checksum == checksum((0, n) for n in range(900))


def test_the_steps_come_in_order(model):
    run = Run(model)
    asyncio.run(run.checkpoint(300))
    run.steps.clear()
    asyncio.run(run.checkpoint(600))
    steps = [step for step in dict.fromkeys(run.steps) if step in STEPS]
    assert sorted(steps[:2]) + steps[2:] == list(STEPS)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.integration
def test_a_crash_at_any_step_only_repeats_work(model, step):
    async def crash():
        run = Run(model)
        await run.checkpoint(300)
        run.failing, run.fault = step, Crash()
        with pytest.raises(Crash):
            await run.checkpoint(600)
        run.failing = None
        with pytest.raises((Crash, DeepGBMError)):  # answers may be missing, so no version may pass over them
            await run.checkpoint(700)

    asyncio.run(crash())
    assert VersionStore(model).latest().header.progress.offsets == {"events": {0: 600 if step == "prune" else 300}}
    assert_nothing_lost_or_repeated(model)


@pytest.mark.parametrize("step", [step for step in STEPS if step != "settle"])
@pytest.mark.integration
def test_after_a_full_disk_the_next_version_is_whole(model, step):
    async def go_on(run):
        await run.checkpoint(300)
        run.failing, run.fault = step, OSError(errno.ENOSPC, "No space left on device")
        await run.checkpoint(500)
        run.failing = None
        await run.checkpoint(700)

    asyncio.run(go_on(run := Run(model)))
    assert run.checkpointer.failed_writes == (step not in ("delta", "prune"))
    latest = run.store.latest()
    assert_same_arrays(latest.arrays, run.session.save(latest.header, 0, "time").arrays)
    named = {name for number in run.store.numbers() for name in run.store.manifest(number).contents.names()}
    assert run.store.folder.listing("segments/").keys() == named
    assert_nothing_lost_or_repeated(model)


def test_a_last_version_that_cannot_be_written_is_an_error(model):
    run = Run(model)
    run.take(100)
    run.failing, run.fault = "manifest", OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(StorageError, match="No space"):
        asyncio.run(run.checkpointer.finish())


def test_a_version_is_due_by_events_or_by_time_if_anything_has_happened(model):
    async def reasons(run):
        for count, seconds in ((0, 100), (100, 0), (100, 10), (100, 10), (100, 10), (0, 100), (0, 100)):
            run.take(run.session.progress.offsets.get("events", {0: 0})[0] + count) if count else None
            run.clock += seconds
            run.checkpointer.after_batch(count, run.clock)
            await run.checkpointer.wait()
            yield (latest := run.store.latest_model().header).version, latest.reason

    async def collect():
        return [pair async for pair in reasons(Run(model, version_every_events=200))]

    start, by_time, by_events = (2, "start"), (3, "time"), (4, "events")
    assert asyncio.run(collect()) == [start, by_time, by_time, by_events, by_events, (5, "time"), (5, "time")]


@pytest.mark.parametrize("step", [step for step in STEPS if step != "settle"])
@pytest.mark.integration
def test_commits_and_deltas_go_on_while_any_write_hangs_and_the_next_version_has_everything(model, step):
    async def go_on(run):
        await run.checkpoint(100)
        run.hanging = step
        run.steps.clear()
        for stop in range(200, 700, 100):
            await run.batch(stop)
        assert run.steps.count("settle") == 5 and (step == "delta" or run.steps.count("delta") == 10)
        assert run.store.numbers()[-1] <= 4
        run.released.set()
        await run.checkpointer.wait()
        await run.batch(700)
        await run.checkpointer.wait()

    asyncio.run(go_on(run := Run(model, version_every_events=100)))
    late, latest = run.store.read(4), run.store.latest()
    assert late.header.progress.offsets == {"events": {0: 200}} and latest.header.version == 5
    assert_same_arrays(latest.arrays, run.session.save(latest.header, 0, "time").arrays)
    run.store.folder.delete("v00000005.safetensors")
    assert_nothing_lost_or_repeated(model)


@pytest.mark.parametrize("fault", ["hanging", "failing"])
def test_waiting_events_leave_memory_while_no_version_can_be_written(model, monkeypatch, fault):
    async def go_on(run):
        run.fault = OSError("timed out")
        setattr(run, fault, "model segment")
        for stop in range(100, 800, 100):
            await run.batch(stop)
            await (run.checkpointer.wait() if fault == "failing" else run.checkpointer._spilling or asyncio.sleep(0))
            run.checkpointer.after_batch(0, run.clock)
            await (run.checkpointer._spilling or asyncio.sleep(0))
        chunks = [c for log in run.session._join.save().values() for c in log.chunks if isinstance(c, MemoryChunk)]
        assert sum(len(chunk.words) for chunk in chunks if not isinstance(chunk.words, np.memmap)) <= 100
        assert sum(len(chunk.words) for chunk in chunks) >= run.session.progress.waiting == 400
        run.failing = None
        run.released.set()
        await run.checkpointer.finish()

    monkeypatch.setattr(checkpointer, "_SPILL_RECORDS", 100)
    asyncio.run(go_on(Run(model, version_every_events=100)))
    assert_nothing_lost_or_repeated(model)


def test_a_scorer_that_is_many_versions_behind_finds_its_deltas_and_old_ones_go(model):
    async def go_on(run):
        for stop in range(100, 900, 100):
            await run.batch(stop)
            await run.checkpointer.wait()
        kept = run.store.folder.listing("deltas/").keys()
        assert len(kept) == 1 + 7  # the head; and the first batch has no labels
        for _ in range(2):
            run.clock += 30
            await run.checkpoint(900)
        assert kept & run.store.folder.listing("deltas/").keys() == {"deltas/head"}

    run = Run(model, version_every_events=100)
    run.clock = time.monotonic()
    asyncio.run(go_on(run))


@pytest.mark.parametrize("step", ["model segment", "manifest"])
def test_the_answer_to_a_request_is_the_next_version_however_many_writes_fail(model, step):
    async def go_on(run):
        first = run.session.save_changes(run.store.header(2), 3, "bootstrap")
        whole = run.session.save(run.store.header(2), 3, "bootstrap").arrays
        first = IncrementalVersion(replace(first.header, snapshot=3), whole, first.logs)
        run.failing, run.fault = step, OSError("timed out")
        run.writer.start_anew(first)
        run.checkpointer.go_on_with(run.session, first, run.clock)
        await run.checkpointer.wait()
        run.take(300)
        assert not run.checkpointer.takes_request
        run.failing = None
        await run.checkpointer.finish()

    asyncio.run(go_on(run := Run(model)))
    answer, last = map(run.store.header, run.store.numbers()[-2:])
    assert (answer.reason, answer.snapshot, answer.last_promoted) == ("bootstrap", answer.version, answer.version)
    assert (last.snapshot, last.progress.offsets) == (answer.version, {"events": {0: 300}})
    assert_same_arrays(run.store.latest().arrays, run.session.save(last, 0, "time").arrays)
    assert_nothing_lost_or_repeated(model)


def damage(directory, version):
    [path] = VersionStore(directory).folder._directory.glob(f"segments/v{version:08d}-*-events")
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


def test_damaged_waiting_events_are_read_again_from_the_stream(model, caplog):
    run = Run(model)
    asyncio.run(run.checkpoint(300))
    asyncio.run(run.checkpoint(600))
    damage(model, 4)
    assert_nothing_lost_or_repeated(model)
    assert "going back to version 3" in caplog.text


def test_when_every_version_shares_the_damage_it_is_a_gap_that_must_be_accepted(model):
    run = Run(model)
    for stop in (300, 300, 300):
        asyncio.run(run.checkpoint(stop))
    damage(model, 3)
    with pytest.raises(DeepGBMError, match=r"1 waiting events or labels are damaged .* --accept-gap"):
        resume(run.store, OPTIONS, False)
    progress = resume(run.store, OPTIONS, True)[1].progress
    assert (progress.outcomes["lost"], progress.waiting, progress.outcomes["learned"]) == (1, 199, 100)


def limit_disk(monkeypatch, directory, size):
    """Writes fail as they would on a disk of `size` bytes."""
    put = DiskFolder._put

    def limited(folder, name, data, place):
        if used(directory) + len(data) > size:
            raise OSError(errno.ENOSPC, "No space left on device")
        put(folder, name, data, place)

    monkeypatch.setattr(DiskFolder, "_put", limited)


def used(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


def test_a_full_disk_is_a_stall_until_pruning_has_made_room(model, monkeypatch):
    for _ in range(4):
        run = Run(model, keep_versions=99)
    limit_disk(monkeypatch, model, used(model))
    asyncio.run(run.checkpoint(300))
    assert "No space left" in run.health.stalls()["store"]
    assert run.store.numbers() == [1, 4, 5]

    async def later():
        run.checkpointer.after_batch(0, run.clock + 5)
        await run.checkpointer.wait()

    asyncio.run(later())
    assert not run.health.stalls()
    assert run.store.latest().header.progress.offsets == {"events": {0: 300}}


@pytest.mark.parametrize("step", ["the write", "the write that never arrived", "the listing after it"])
def test_a_version_whose_fate_is_unknown_is_not_taken_for_a_rivals(model, step):
    run = Run(model)
    asyncio.run(run.checkpoint(200))
    folder, create, listing = run.store.folder, run.store.folder.create, run.store.folder.listing

    def fail(*_):
        raise OSError("timed out")

    def create_and_fail(name, data):
        if "/" in name or step != "the write that never arrived":
            create(name, data)
        if "/" not in name:
            folder.listing = fail if step == "the listing after it" else fail()

    folder.create = create_and_fail
    asyncio.run(run.checkpoint(300))
    folder.create, folder.listing = create, listing
    run.store.check_claim()
    for stop in (400, 500, 600):
        asyncio.run(run.checkpoint(stop))
        latest = run.store.latest()
        assert_same_arrays(latest.arrays, run.session.save(latest.header, 0, "time").arrays)
    assert (run.checkpointer.failed_writes, latest.header.version) == (1, 7)
    assert_nothing_lost_or_repeated(model)


def test_a_rival_is_noticed_even_if_it_has_the_number_of_a_failed_write(model):
    run = Run(model)
    run.failing, run.fault = "manifest", OSError("timed out")
    asyncio.run(run.checkpoint(200))
    run.failing = None
    Run(model)
    with pytest.raises(VersionTakenError, match="version 3"):
        asyncio.run(run.checkpoint(300))
