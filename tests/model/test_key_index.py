"""The one hash table finds what a dict would, also when many keys share a bucket."""

import numpy as np

from deepgbm.model import key_index
from deepgbm.model.features.vocabulary import UNKNOWN, Vocabulary
from deepgbm.model.network.descent import step_rows
from deepgbm.model.parts import block_table
from deepgbm.model.parts.block_table import BlockTable, Group


def test_a_vocabulary_numbers_keys_by_first_sight_while_it_grows_and_after_it_is_restored():
    random = np.random.default_rng(0)
    pool = random.integers(2**63, size=600, dtype=np.uint64)
    pool[:200] <<= np.uint64(32)  # these all fall into one bucket
    vocabulary, rows = Vocabulary(np.zeros(0, np.uint64)), {}
    for size in (0, 1, 3, 50, 2, 400, 7, 300):
        keys = random.choice(pool, size)
        assert vocabulary.add(keys).tolist() == [rows.setdefault(key, len(rows)) for key in keys.tolist()]
        expected = [rows.get(key, UNKNOWN) for key in pool.tolist()]
        assert vocabulary.find(pool).tolist() == expected
        assert Vocabulary(vocabulary.keys.copy()).find(pool).tolist() == expected
    assert vocabulary.keys.tolist() == list(rows)


def test_an_index_that_grows_by_splitting_finds_every_row_of_a_repeated_key():
    random = np.random.default_rng(0)
    keys = random.choice(random.integers(2**63, size=150, dtype=np.uint64), 400)
    heads, links = np.full(1, key_index.ABSENT, np.int32), np.empty(400, np.int32)

    def rows_of(key):
        row = key_index.find(keys, heads, links, key)
        while row != key_index.ABSENT:
            yield row
            row = key_index.find_next(keys, links, row)

    size = 0
    for new_size in (1, 2, 3, 8, 9, 100, 127, 128, 400):
        old_buckets = len(heads)
        heads = np.pad(heads, (0, new_size - old_buckets))
        key_index.split_buckets(keys, heads, links, old_buckets)
        for row in range(size, new_size):
            key_index.link(keys, heads, links, row)
        size = new_size
        for key in keys:
            assert sorted(rows_of(key)) == np.flatnonzero(keys[:size] == key).tolist()


def test_a_group_of_blocks_evicts_only_when_full_and_then_its_idlest_also_after_it_is_restored():
    table = BlockTable.start([Group(usual_keys=5, blocks=5, first_input=0, priors=np.ones(2))] * 2)
    values = np.arange(7, dtype=np.uint64)[:, None]
    keys = block_table.hashed_keys(values, table.groups["first_block"])

    def learn(group, *chosen):
        for value in chosen:
            table.counts["clock"] += 1
            block_table.claim(table, group, keys[value, group])

    def known(group):
        return [value for value in range(7) if block_table.find(table, keys[value, group]) != key_index.ABSENT]

    learn(1, 2)
    learn(0, 0, 1, 2)
    table = BlockTable.restore(table.state())
    learn(0, 3, 4, 0)
    assert known(0) == [0, 1, 2, 3, 4]
    learn(0, 5, 6)
    assert (known(0), known(1)) == ([0, 3, 4, 5, 6], [2])


def test_an_embedding_row_takes_one_step_however_often_a_batch_uses_it():
    slots = np.array([0, 64, 0, 128, 64, 0])  # one bucket
    table = np.zeros((129, 4), np.float32)
    step_rows(table, slots, np.arange(1, 7, dtype=np.float32)[:, None], True, 0.1, 0.0)
    np.testing.assert_allclose(table[[0, 64, 128], 1], 0.1 * np.array([1 + 3 + 6, 2 + 5, 4]), rtol=1e-5)
    assert table[:, -1].nonzero()[0].tolist() == [0, 64, 128]
    assert table[:, -1].max() == 1
