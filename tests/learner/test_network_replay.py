"""The network is trained again on old rows, with the CPU that is idle."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from deepgbm.model import scores
from deepgbm.model.errors import DeepGBMError
from deepgbm.model.features import layout
from deepgbm.model.losses import loss_for
from deepgbm.model.settings import OnlineSettings
from support import assert_same_arrays, process, stored, table, trained

NETWORK_ALONE = {"without": ("teacher", "linear", "factors"), "correction": False, "guard": False}


def learner_of(snapshot, executor=None, **changes):
    return Learner(snapshot, changes=OnlineSettings(refit_every=0, **changes), executor=executor)


def late_loss(snapshot, events, **changes):
    """The log loss on the second half of the events."""
    half = len(events) // 2
    predictions = process(learner_of(snapshot, **changes), events)
    return scores.mean_loss(loss_for("binary"), predictions[half:], events["label"].to_numpy()[half:])


def test_a_replayed_row_is_no_event(snapshot):
    replaying, plain = learner_of(snapshot, replay=3), learner_of(snapshot, replay=0)
    for learner in (replaying, plain):
        process(learner, table(1024, seed=1))
    assert (replaying.progress.replayed, plain.progress.replayed) == (3 * 1024, 0)
    replaying.progress.replayed = 0
    assert replaying.progress == plain.progress and replaying.model.counts == plain.model.counts
    ours, theirs = replaying.model.state(), plain.model.state()
    changed = {name for name in ours if not np.array_equal(ours[name], theirs[name], equal_nan=True)}
    assert {"network.weights.w1", "layout.tables.embeddings"} <= changed
    assert not changed & {"layout.tables.statistics", "layout.tables.linear", "trees.updates"}


def test_a_negative_count_is_refused():
    with pytest.raises(DeepGBMError, match="--replay: Input should be greater than or equal to 0"):
        OnlineSettings.parse({"replay": -1})


def test_a_live_learner_replays_only_when_it_is_idle_and_soon_has_nothing_left(snapshot):
    with ThreadPoolExecutor(1) as executor:
        learner = learner_of(snapshot, executor, replay=1, guard=False)
        process(learner, table(4096, seed=1))
    assert learner.progress.replayed == 0
    restarted = Learner(stored(learner.save(snapshot.header, 2, "time")), executor=executor)
    learner.progress.paused = True
    assert not learner.use_idle_time()
    learner.progress.paused = False
    for each in (learner, restarted):
        while each.use_idle_time():
            pass
        assert each.progress.replayed == 2048
    assert_same_arrays(learner.model.state(), restarted.model.state())


def by_shop_and_price(count, seed):
    """Whether a high price helps depends on the shop, so only an id and a number together say anything."""
    random = np.random.default_rng(seed)
    shops, prices = random.integers(60, size=count), random.normal(size=count)
    chances = 1 / (1 + np.exp(-3 * prices * np.where(shops % 2, 1, -1)))
    labels = 1 * (random.random(count) < chances)
    return pl.DataFrame({"shop": [f"s{shop}" for shop in shops], "price": prices, "label": labels}).with_row_index("id")


def test_replay_learns_sooner_how_an_id_and_a_number_act_together():
    snapshot, events = trained(by_shop_and_price(600, 0), **NETWORK_ALONE).first_version(), by_shop_and_price(10_240, 1)
    assert late_loss(snapshot, events) < 0.9 * late_loss(snapshot, events, replay=0)


def test_replay_does_not_undo_a_drift():
    snapshot = trained(table(3000), **NETWORK_ALONE).first_version()
    reversed_labels = table(12_288, seed=1).with_columns(label=1 - pl.col("label"))
    assert late_loss(snapshot, reversed_labels) < 1.1 * late_loss(snapshot, reversed_labels, replay=0)


def test_rare_ids_are_not_learned_by_heart(monkeypatch):
    def with_idle_ids_and_noise(frame, seed):
        random = np.random.default_rng(seed)
        ids = random.integers(1500, size=(3, len(frame)))
        frame = frame.with_columns(pl.Series(f"visitor{n}", [f"v{one}" for one in ids[n]]) for n in range(3))
        is_flipped = pl.Series(random.random(len(frame)) < 0.25)
        return frame.with_columns(label=pl.when(is_flipped).then(1 - pl.col("label")).otherwise("label"))

    snapshot = trained(with_idle_ids_and_noise(table(3000), 0), **NETWORK_ALONE).first_version()
    events = with_idle_ids_and_noise(table(8192, seed=1), 1)
    with_dropout = late_loss(snapshot, events, replay=16)
    assert with_dropout < 1.01 * late_loss(snapshot, events, replay=0)
    monkeypatch.setattr(layout, "_DROPOUT_SIGHTINGS", 1e-9)
    assert late_loss(snapshot, events, replay=16) > 1.05 * with_dropout
