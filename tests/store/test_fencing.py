"""The right to write a model."""

import os
import queue
import time

import pytest

from deepgbm.model.errors import VersionTakenError
from deepgbm.store import requests
from deepgbm.store.directory import VersionStore
from deepgbm.store.fencing import Fence, try_to_claim
from deepgbm.store.lease import Lease
from deepgbm.store.version import Version
from scripts.harness import wait_until


def attempt(directory, lease=None, meanwhile=lambda: None):
    store = VersionStore(directory)

    def prepare(number):
        latest = store.latest()
        meanwhile()
        return Version(latest.header.successor(number, "start"), latest.arrays)

    return store, try_to_claim(store, lease or Lease(store, 3600), prepare, store.write)


@pytest.fixture
def held(model):
    store, version = attempt(model, lease := Lease(VersionStore(model), 0.4))
    claim, errors = Fence(store, lease, version.header, 2), queue.Queue()
    claim.start(errors.put)
    yield claim, errors
    claim.release()


def test_a_held_model_cannot_be_claimed_until_it_is_released(model, held):
    store, renewed = VersionStore(model), set()
    wait_until(lambda: renewed.add(store.folder.read("lease")) or len(renewed) > 2, "renewals")
    assert attempt(model)[1] is None and store.numbers() == [1, 2]
    held[0].release()
    assert attempt(model)[1].header.version == 3


def test_of_two_that_find_the_lease_free_only_one_writes(store):
    winners = []
    assert attempt(store.directory, meanwhile=lambda: winners.append(attempt(store.directory)[1]))[1] is None
    assert store.numbers() == [1, 2] and store.header(2).time == winners[0].header.time


def test_the_loser_of_a_race_does_not_take_its_own_lease_for_a_free_one(store):
    lease = Lease(store, 3600)
    assert attempt(store.directory, lease, meanwhile=lambda: attempt(store.directory))[1] is None
    assert attempt(store.directory, lease)[1] is None and store.numbers() == [1, 2]


@pytest.mark.parametrize("folder", ["segments", "model"])
def test_the_loser_of_a_race_waits_when_the_winner_has_deleted_its_unfinished_file(model, monkeypatch, folder):
    store, link = VersionStore(model), os.link

    def overtaken(partial, path):
        if (path.parent.name == "segments") == (folder == "segments"):
            monkeypatch.setattr(os, "link", link)
            store.folder.delete("lease")
            attempt(store.directory)[0].delete_leftovers()
        link(partial, path)

    monkeypatch.setattr(os, "link", overtaken)
    assert attempt(store.directory)[1] is None and store.numbers() == [1, 2]


def test_a_holder_that_was_replaced_finds_out(model, snapshot, held):
    VersionStore(model).write(Version(snapshot.header.successor(3, "start"), snapshot.arrays))
    assert isinstance(held[1].get(timeout=60), VersionTakenError)


def test_a_request_is_offered_until_a_version_answers_it(model, held):
    (claim, _), store = held, VersionStore(model)
    requests.leave(store, request := requests.new_request("pause"))
    wait_until(lambda: claim.request == request, "the request")
    claim.saved.progress.last_request = request.name
    wait_until(lambda: claim.request is None, "its end")
    assert not requests.waiting(store)


def test_a_lease_lasts_longer_on_a_store_that_is_slower_than_it(model, monkeypatch):
    store, now = VersionStore(model), [0.0]
    replace, held, watching = store.folder.replace, Lease(store, 10), Lease(store, 10)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(store.folder, "replace", lambda *written: (now.insert(0, now[0] + 15), replace(*written)))
    held.renew()
    held.renew()
    for seconds, free in ((0, False), (20, False), (60, True)):
        now[0] += seconds
        assert watching.is_free() == free
