"""Format 2: what a version writes, what it shares, and what damage costs."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepgbm.model import double_buffer
from deepgbm.model.changes import ChangedRows, Touched, collect_changes
from deepgbm.model.errors import DamagedVersionError
from deepgbm.store import log_files, segments
from deepgbm.store.directory import VersionStore
from deepgbm.store.log import Log
from deepgbm.store.segment_writer import SegmentWriter
from deepgbm.store.shadow_copy import ShadowCopy
from deepgbm.store.version import Version
from deepgbm.store.writer import VersionWriter
from support import assert_same_arrays, encoded, joining, records, table


class Versions:
    """A learner that writes its versions as `run` does."""

    def __init__(self, store):
        self.store, self.session, self.sent = store, joining(store.latest()), 0
        first = self.session.save_changes(store.latest().header, store.numbers()[-1] + 1, "start")
        self.writer, self.header = VersionWriter(store, first, 0), first.header
        self.session.note_written(first, self.writer.write_first())

    def after(self, frame):
        """Returns the bytes written, by what they hold."""
        self.session.take(records(*encoded(frame)), 0)
        capture = self.session.save_changes(self.header, self.header.version + 1, "events")
        self.writer.note_version(capture)
        self.writer.write_manifest(capture.header, written := self.writer.write_segments(capture.header))
        self.session.note_written(capture, written.logs)
        self.header, folder = capture.header, self.store.folder
        names = [name for name in folder.listing("segments/") if segments.version_of(name) == self.header.version]
        return {name.rpartition("-")[2]: len(folder.read(name)) for name in names}


def many_ids(count, first):
    return table(count, seed=first, first=first).with_columns(city=pl.col("id"))


def test_every_version_of_a_chain_reads_back_whole(store):
    versions = Versions(store)
    for part in range(8):
        versions.after(many_ids(300, part * 300))
        store.prune(2, ())
        assert_same_arrays(store.latest().arrays, versions.session.save(versions.header, 0, "time").arrays)
    assert max(map(len, store.manifest(versions.header.version).contents.chains.values())) > 1


def test_a_version_costs_what_changed(model):
    versions = Versions(VersionStore(model))
    whole = versions.after(many_ids(20_000, 0))["model"]
    waiting = versions.after(table(5000, first=10**6).drop("label"))["events"]
    versions.after(table(1, first=10**5).drop("label"))
    later = versions.after(pl.concat([table(256, first=10**7), table(50, first=10**8).with_columns(label=None)]))
    assert later["model"] < whole / 5 and later["events"] == waiting / 5000 * 306


def test_one_damaged_file_spares_the_version_before(model):
    versions = Versions(store := VersionStore(model))
    for part in range(5):
        versions.after(table(300, first=part * 300))
    last = versions.header.version
    for chain in store.manifest(last).contents.chains.values():
        for path in (Path(model, link.name) for link in chain):
            intact = path.read_bytes()
            for damage in (lambda p=path, d=intact: p.write_bytes(d[:-1] + bytes([d[-1] ^ 1])), path.unlink):
                damage()
                with pytest.raises(DamagedVersionError, match=f"version {last} "):
                    store.read(last)
                assert store.latest().header.version == last - 1
            path.write_bytes(intact)


def test_pruning_reads_no_segment_and_leaves_those_that_a_rival_may_still_name(store, monkeypatch):
    versions = Versions(store)
    versions.after(table(300))
    orphan, rivals, users = segments.new_name(3, "model"), segments.new_name(4, "model"), "segments/notes.txt"
    for name in (orphan, rivals, users):
        store.folder.create(name, b"1")
    read, names = store.folder.read, []
    monkeypatch.setattr(store.folder, "read", lambda name: names.append(name) or read(name))
    store.prune(2, ())
    assert store.folder.listing("segments/").keys() & {orphan, rivals, users} == {rivals, users}
    assert names and not any("/" in name for name in names)


@given(st.lists(st.tuples(st.integers(0, 12), st.sets(st.integers(0, 11)), st.booleans()), min_size=2, max_size=8))
def test_the_changes_since_any_step_lead_from_there_to_now(steps):
    mirror, touched, states, tracked = ShadowCopy(), Touched(), [{}], np.zeros((0, 2))
    for step, (length, rows, optional) in enumerate(steps, 1):
        changed = np.array([row for row in range(length) if row in rows or row >= len(tracked)], int)
        tracked = np.vstack([tracked, np.zeros((length, 2))])[:length]
        tracked[changed] = step
        touched.add(changed)
        states.append({"tracked": tracked, "compared": np.where(tracked == 1, np.nan, tracked)})
        states[-1] |= {"optional": np.ones(3)} if optional else {}
        mirror.note(collect_changes(states[-1], {"tracked": touched}), step)
    for since in range(len(states)):
        for start in states[since:] if since else states[:1]:
            assert_same_arrays(segments.applied(start, mirror.since(since)), states[-1])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-3, 3), st.integers(0, 3)), max_size=40))
def test_a_large_array_stays_as_it_is_for_whoever_still_reads_it(steps):
    states = [(first := np.zeros((2**13, 8)), first.copy())]
    for number, (parent, growth, dropped) in enumerate(steps, 1):
        before, plain = states[-1 - parent % len(states) if parent == 3 else -1]
        change = ChangedRows(np.array([number, len(plain) + growth - 1]), np.full((2, 8), number), len(plain) + growth)
        plain = np.vstack([plain, np.zeros((3, 8))])[: change.length]
        plain[change.rows] = change.values
        states.append((double_buffer.changed(before, change), plain))
        if dropped:
            del states[dropped % (len(states) - 1)]
        assert all(np.array_equal(*pair) for pair in states[-3:] + states[:1])


def test_small_changes_never_make_a_large_table_be_written_again(tmp_path):
    writer, table_ = SegmentWriter(folder := VersionStore(tmp_path).folder), np.zeros((50_000, 4))
    writer.note_version({"entities.table": table_.copy()}, {})
    for number in range(1, 80):
        writer.note_named(written := writer.write(number))
        state = {}
        for link in written.contents.chains["model"] if number > 60 else ():
            state = segments.applied(state, segments.read(folder, link))
        assert not state or np.array_equal(state["entities.table"], table_)
        table_[number] = number
        writer.note_version({"entities.table": ChangedRows(np.array([number]), table_[[number]], len(table_))}, {})
    assert sum(path.stat().st_size for path in tmp_path.glob("segments/*")) < 2.1 * table_.nbytes


def test_a_log_keeps_its_records_through_many_versions_in_few_segments(snapshot, tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "_SMALL_BYTES", 2**14)
    store, log, alive, random = VersionStore(tmp_path), Log("origin"), np.zeros(0, int), np.random.default_rng(0)
    for number in range(1, 120):
        new = log.next_serial + np.arange(random.integers(200))
        log.append({"square": new**2})
        alive = np.append(alive, new)
        log.drop(alive[(dropped := random.random(len(alive)) < (0.95 if number == 100 else 0.01))])
        alive = alive[~dropped]
        header, saved = snapshot.header.successor(number, "time"), log.save()
        log.note_written(saved, store.write(Version(header, {"model.one": np.ones(1)}, {"log": saved}))["log"])
        if number % 7 == 0:
            log = Log("origin", store.latest().logs["log"])
            assert np.concatenate([found.serials for found in log.scan()]).tolist() == alive.tolist()
        store.prune(1, ())
        wanted = random.permutation(alive)[:50]
        found = [square for group in log.read(wanted) for square in group.columns["square"].tolist()]
        assert sorted(found) == sorted((wanted**2).tolist())
    named = store.manifest(number).contents.logs["log"].segments
    assert len(named) < 25 and sum(segment.count for segment in named) < 3 * len(alive)
