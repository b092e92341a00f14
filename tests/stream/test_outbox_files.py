"""The outbox's files, after crashes and beside other servers."""

import pytest

from deepgbm.stream.http.outbox_files import Event, OutboxFolder, entry

EVENTS = [Event(1000 + number, b"k%d" % number, b'{"x": %d}' % number) for number in range(3)]


def left_in(folder, starting=True):
    found = []
    for file, count in folder.take_left(starting):
        events, _ = file.read()
        assert len(events) == count
        found += events
        file.close()
    return found


@pytest.fixture
def folder(tmp_path):
    return OutboxFolder(tmp_path / "new" / "topic", "a:1,b:1", "/model")


def test_a_cut_or_a_damaged_byte_costs_only_the_entry_that_it_is_in(folder):
    (file := folder.create(b"".join(entries := [entry([event]) for event in EVENTS]))).close()
    whole, size = file.path.read_bytes(), len(entries[0])
    for place in range(len(whole)):
        hit = (place - file.start) // size  # below 0 for the offset at the start
        file.path.write_bytes(whole[:place])
        assert left_in(folder) == EVENTS[: max(hit, 0)]
        file.path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert left_in(folder) == [event for number, event in enumerate(EVENTS) if number != hit]


def test_only_what_an_ended_server_has_not_published_is_taken_and_only_for_its_brokers_or_model(folder):
    file = folder.create(entry(EVENTS[:1]))
    file.mark_published(file.read()[1])
    file.append(entry(EVENTS[1:]))
    assert left_in(folder) == []
    file.close()
    assert left_in(OutboxFolder(folder.path, "b:1,a:1", "/other"), starting=False) == EVENTS[1:]
    assert left_in(OutboxFolder(folder.path, "c:1", "/model")) == EVENTS[1:]
    assert left_in(OutboxFolder(folder.path, "c:1", "/model"), starting=False) == []
    assert left_in(OutboxFolder(folder.path, "c:1", "/other")) == []


def test_entries_whose_sync_fails_are_not_kept(folder, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk has failed")

    file = folder.create(entry(EVENTS[:1]))
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="has failed"):
        file.append(entry(EVENTS[1:]))
    file.close()
    assert left_in(folder) == EVENTS[:1]
