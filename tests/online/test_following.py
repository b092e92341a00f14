"""What a scorer predicts with, as a learner writes deltas and versions."""

import numpy as np
import polars as pl
import pytest

from deepgbm.model.errors import DamagedVersionError, NewerFormatError
from deepgbm.online.follower import Follower
from deepgbm.online.learning_session import LearningSession
from deepgbm.store.directory import VersionStore, file_name
from deepgbm.store.manifest import Manifest
from deepgbm.store.models import model_of
from deepgbm.store.pace import Pace
from deepgbm.store.version import Version
from deepgbm.store.writer import VersionWriter
from support import encoded, records, rows_of, table, trained


class Pair:
    """A learner and a scorer on one directory, with a clock that the test moves."""

    def __init__(self, store):
        store.pace = Pace(may_rest=False)  # a rest goes by the time of day
        self.store, self.session, self.now, self.probe = store, LearningSession(store.latest()), 0.0, table(50, seed=9)
        first = self.session.save_changes(store.latest().header, store.numbers()[-1] + 1, "start")
        self.writer, self.header = VersionWriter(store, first, 1.0), first.header
        self.writer.write_first()
        self.follower = Follower(VersionStore(store.directory))
        self.second()

    def second(self, frame=None, version=False, look=True):
        self.now += 1
        if frame is not None:
            self.session.take(records(*encoded(frame)), 0)
            self.session.flush()
        if version:
            self.writer.note_version(capture := self.session.save_changes(self.header, self.header.version + 1, "time"))
            self.header = capture.header
        else:
            self.writer.note_model(self.session.model_changes())
        if self.session.promotable:
            self.writer.write_delta(*self.session.describe_model())
        if version:
            self.writer.write_manifest(self.header, self.writer.write_segments(self.header))
            self.writer.prune_deltas()
        if look:
            self.look()

    def look(self):
        self.follower.refresh()
        self.follower.follow(self.now)

    def serves(self, model):
        rows = rows_of(self.probe, model.schema)
        return np.allclose(self.follower.current.model.predictions(rows), model.predictions(rows), atol=1e-4)

    def serves_version(self, number):
        return not self.follower.live and self.serves(model_of(self.store.read(number)).for_serving())


def new_cities(seed):
    return table(300, seed=seed).with_columns(city=pl.col("city") + str(seed % 3))


def test_a_scorer_equals_the_live_model_through_refits_and_versions_and_reads_no_version(store, monkeypatch):
    pair = Pair(store)
    assert pair.serves_version(2)  # one beat may be a dead learner's last
    pair.second()
    monkeypatch.setattr(VersionStore, "read_model", None)
    for seed in range(9):
        pair.second(new_cities(seed), version=seed % 3 == 2)
        assert pair.follower.live and pair.serves(pair.session.model)
    assert pair.session.progress.refits and pair.follower.current.header.version == 5
    monkeypatch.undo()
    pair.now += 6
    pair.look()
    pair.look()
    assert pair.serves_version(5)


@pytest.mark.integration
def test_what_the_guard_withholds_reaches_no_scorer(model):
    pair = Pair(VersionStore(model))
    pair.second(table(1024, seed=1), version=True)
    pair.second()
    for seed in range(8):
        pair.second(table(300, seed=seed).with_columns(label=1 - pl.col("label")), version=seed == 4)
    assert pair.serves_version(3)
    for seed in range(6):
        pair.second(table(300, seed=seed))
    assert pair.session.progress.rollbacks and pair.follower.live and pair.serves(pair.session.model)


@pytest.mark.parametrize("fault", ["damaged", "pruned"])
def test_a_scorer_that_misses_a_delta_starts_again_from_a_version(model, fault):
    pair = Pair(store := VersionStore(model))
    pair.second(new_cities(0))
    for seed in (1, 2, 3) if fault == "pruned" else (1,):
        pair.second(new_cities(seed), version=fault == "pruned", look=False)
    if fault == "damaged":
        store.folder.replace(max(store.folder.listing("deltas/").keys() - {"deltas/head"}), b"rubbish")
    with pytest.raises(DamagedVersionError):
        pair.look()
    pair.look()
    assert pair.serves_version(pair.header.version)
    pair.second(new_cities(4), version=True)
    pair.second(new_cities(5))
    assert pair.follower.live and pair.serves(pair.session.model)


def files_of(store):
    names = [name for folder in ("", "segments/", "deltas/") for name in store.folder.listing(folder)]
    return {name: store.folder.read(name) for name in names}


def put_in_place(store, files):
    for name in files_of(store):
        store.folder.delete(name)
    for name, data in files.items():
        store.folder.replace(name, data)


@pytest.fixture(scope="module")
def other():
    return trained(table(500, "regression").drop("y")).first_version()


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize("live", [False, True])
def test_a_directory_that_is_replaced_gives_the_new_model_whatever_its_number(store, other, tmp_path, number, live):
    pair, new = Pair(store), VersionStore(tmp_path / "new")
    if live:
        pair.second(new_cities(0))
    new.write(Version(other.header.successor(number, "bootstrap", last_promoted=number), other.arrays))
    put_in_place(store, files_of(new))
    pair.look()
    assert pair.serves_version(number)
    pair.second(new_cities(1))  # the old learner's deltas land in the new directory
    pair.second(new_cities(2))
    assert pair.serves_version(number)


@pytest.mark.parametrize("version", [False, True])
def test_a_backup_is_served_at_once_and_so_are_the_deltas_of_a_learner_that_goes_on_from_it(store, version):
    pair = Pair(store)
    pair.second(new_cities(0), version=True)
    backup = files_of(store)
    pair.second(table(900, seed=1), version=version)
    put_in_place(store, backup)
    pair.look()
    pair.look()
    assert pair.serves_version(3)
    follower, pair = pair.follower, Pair(VersionStore(store.directory))
    pair.follower = follower
    pair.second(new_cities(2))
    pair.second(new_cities(3))
    assert follower.live and pair.serves(pair.session.model)


def test_a_version_whose_segments_are_copied_in_after_its_manifest_is_served(model, tmp_path):
    pair, copy = Pair(store := VersionStore(model)), VersionStore(tmp_path / "copy")
    put_in_place(copy, files_of(store))
    pair.follower = Follower(copy)
    pair.second(new_cities(0), version=True)
    for name, data in files_of(store).items():
        if name not in files_of(copy):
            copy.folder.create(name, data)
            pair.look()
    assert pair.follower.current.header.version == 3


def test_a_scorer_that_meets_a_newer_format_says_so_and_keeps_serving(store, snapshot):
    follower, header = Follower(store), snapshot.header.successor(2, "time", last_promoted=2)
    header.format += 1
    store.folder.create(file_name(2), Manifest(header).to_bytes())
    with pytest.raises(NewerFormatError, match="needs a newer"):
        follower.refresh()
    assert (follower.current.header.version, follower.refused) == (1, {2})


def test_a_state_that_the_stream_outruns_is_aged_until_the_learner_slows(store):
    pair = Pair(store)
    pair.second()
    pair.second(table(3000, seed=1))
    assert pair.follower.live and pair.serves(pair.session.model.for_serving())
    assert not pair.serves(pair.session.model)
    pair.second()
    assert pair.serves(pair.session.model)
