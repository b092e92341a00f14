import shutil
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepgbm.model.errors import DamagedVersionError, DeepGBMError, VersionTakenError
from deepgbm.online import Predictor
from deepgbm.online.follower import Follower
from deepgbm.store.directory import VersionStore, file_name
from deepgbm.store.lease import Lease
from deepgbm.store.manifest import Manifest, unpack
from deepgbm.store.version import Version
from scripts.harness import wait_until
from support import assert_same_arrays, encoded, joining, records, table

FIXTURES = Path(__file__).parents[1] / "fixtures"


def numbered(version, number, **changes):
    return Version(version.header.successor(number, "time", **changes), version.arrays)


def test_a_version_reads_back_whole(store, snapshot):
    assert store.read(1).header.model_id == snapshot.header.model_id
    assert_same_arrays(store.read(1).arrays, snapshot.arrays)


@given(share=st.floats(0, 1, exclude_max=True), cut=st.booleans(), near_start=st.booleans())
def test_any_damage_is_noticed(snapshot, share, cut, near_start):
    data = Manifest(snapshot.header).to_bytes(snapshot.arrays)
    place = int(share * (8000 if near_start else len(data)))
    data[place] ^= 1
    with pytest.raises(DamagedVersionError):
        unpack(bytes(data[:place] if cut else data))


def test_a_damaged_latest_version_is_reported_and_passed_over(store, snapshot, caplog):
    store.write(numbered(snapshot, 2))
    store.folder.replace(file_name(2), b"rubbish")
    assert store.latest().header.version == 1
    assert "version 2" in caplog.text


def test_a_name_is_never_overwritten(store):
    with pytest.raises(FileExistsError):
        store.folder.create(file_name(1), b"rubbish")
    assert store.header(1).version == 1


def test_a_writer_that_fell_behind_cannot_write_even_to_a_pruned_number(store, snapshot):
    other = VersionStore(store.directory)
    for number in (2, 3, 4, 5):
        other.write(numbered(snapshot, number))
    other.prune(2, ())
    with pytest.raises(VersionTakenError):
        store.write(numbered(snapshot, 2))
    assert store.numbers() == [1, 4, 5]


def test_pruning_spares_the_first_the_named_and_enough_readable_ones(store, snapshot):
    for number in range(2, 9):
        store.write(numbered(snapshot, number))
    store.folder.replace(file_name(7), b"rubbish")
    store.prune(2, {3})
    assert store.numbers() == [1, 3, 6, 7, 8]


def test_a_newer_format_is_refused_by_name(snapshot):
    newer = numbered(snapshot, 2)
    newer.header.format += 1
    with pytest.raises(DeepGBMError, match="needs a newer"):
        unpack(bytes(Manifest(newer.header).to_bytes()))


def test_a_lease_is_free_once_released_or_no_longer_renewed(store):
    holder, watcher = Lease(store, 3600), Lease(store, 3600)
    holder.renew()
    assert not watcher.is_free()
    holder.release()
    assert watcher.is_free()
    Lease(store, 0.05).renew()
    assert not watcher.is_free()
    wait_until(watcher.is_free, "the lease to expire")


def test_a_scorer_follows_promotions_and_refuses_damage(store, snapshot):
    follower, seen = Follower(store), []
    for number, promoted in ((2, 2), (3, 2), (4, 4), (5, 5)):
        store.write(numbered(snapshot, number, last_promoted=promoted))
        if number == 4:
            store.folder.replace(file_name(4), b"rubbish")
        follower.refresh()
        seen.append(follower.current.header.version)
    assert (seen, follower.refused) == ([2, 2, 2, 5], {4})


def test_format_1_opens_predicts_and_learns_on(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-1/mini-batch.zip", directory := tmp_path)
    expected = pl.read_csv(FIXTURES / "format-1/mini-batch.csv")
    predicted = Predictor(directory).predict(expected)["prediction"]
    assert predicted.to_list() == pytest.approx(expected["prediction"].to_list(), abs=1e-5)
    learner = joining(VersionStore(directory).latest())
    assert (learner.progress.offsets, learner.progress.pending, learner.progress.waiting) == (
        {"events": {0: 350}},
        44,
        50,
    )
    learner.take(records(*encoded(table(300, first=1000))), 0)
    learner.flush()
    assert learner.progress.outcomes["learned"] == 600
