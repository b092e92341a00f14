"""The one hash table finds what a dict would, also when many keys share a bucket."""

import numpy as np

from deepgbm.model.features.vocabulary import UNKNOWN, Vocabulary
from deepgbm.model.network.descent import step_rows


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


def test_an_embedding_row_takes_one_step_however_often_a_batch_uses_it():
    slots = np.array([0, 64, 0, 128, 64, 0])  # one bucket
    table = np.zeros((129, 4), np.float32)
    step_rows(table, slots, np.arange(1, 7, dtype=np.float32)[:, None], True, 0.1)
    np.testing.assert_allclose(table[[0, 64, 128], 1], 0.1 * np.array([1 + 3 + 6, 2 + 5, 4]), rtol=1e-5)
    assert table[:, -1].nonzero()[0].tolist() == [0, 64, 128]
    assert table[:, -1].max() == 1
