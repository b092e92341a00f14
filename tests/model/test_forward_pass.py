"""A batch keeps its forward pass when it is cut or joined."""

import numpy as np
import pytest

from deepgbm.model.logged import LoggedPredictions
from deepgbm.store.models import model_of
from support import rows_of, shown_items, table


@pytest.mark.parametrize("kind", ["binary", "multiclass", "choices"])
def test_a_cut_and_joined_batch_is_learned_from_its_passes_as_from_a_new_one(snapshots, chooser, kind, monkeypatch):
    version, frame = (chooser, shown_items(90)) if kind == "choices" else (snapshots(kind), table(90, kind, seed=1))
    keeping, repeating = model_of(version).copy(), model_of(version).copy()
    rows = rows_of(frame, keeping.schema)
    first, second = keeping.predict(rows[:50]), keeping.predict(rows[50:])
    batch = LoggedPredictions.join([first[10:], second[np.arange(40) % 3 > 0], first[:5]])[::-1][2:]
    monkeypatch.setattr(keeping, "_forward", None)
    keeping.learn(batch)
    repeating.learn(batch)
    for name, array in repeating.state().items():
        np.testing.assert_array_equal(keeping.state()[name], array, err_msg=name)


def test_no_pass_from_before_an_update_is_used_after_it(snapshot):
    model = model_of(snapshot).copy()
    rows = rows_of(table(60, seed=1), model.schema)
    earlier = model.predict(rows[:20])
    model.learn(model.predict(rows[20:40]))
    batch = LoggedPredictions.join([model.predict(rows[40:]), earlier])
    np.testing.assert_allclose(model.predictions_now(batch)[20:], model.predictions(rows[:20]), atol=1e-6)
    assert not np.allclose(model.predictions(rows[:20]), earlier.predictions, atol=1e-6)
