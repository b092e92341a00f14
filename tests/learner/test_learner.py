"""What holds for every task and preset, and then the learner's parts."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepgbm.learner.learner import Learner
from deepgbm.learner.monitoring.drift import feature_drift
from deepgbm.learner.safety.guard import Guard
from deepgbm.model import scores
from deepgbm.model.arrays import section
from deepgbm.model.model import Model
from deepgbm.model.settings import OnlineSettings
from deepgbm.store.models import model_of
from support import assert_same_arrays, checksum, process, rows_of, stored, table, trained

EVERY = [(task, preset) for task in ("binary", "regression", "multiclass") for preset in ("default", "paper")]


def restarted(learner, snapshot):
    return Learner(stored(learner.save(snapshot.header, 2, "time")))


def loss(learner, predictions, frame):
    return scores.mean_loss(learner.model.task.loss, predictions, rows_of(frame, learner.model.schema).labels)


@pytest.mark.parametrize(("task", "preset"), EVERY)
class TestEveryModel:
    @given(stops=st.sets(st.integers(1, 1199), min_size=1, max_size=3))
    @settings(max_examples=3)
    @pytest.mark.integration
    def test_save_load_and_continue_equals_never_stopping(self, snapshots, task, preset, stops):
        snapshot, stream = snapshots(task, preset=preset), table(1200, task, seed=1)
        steady, stopping = Learner(snapshot), Learner(snapshot)
        edges = [0, *sorted(stops), len(stream)]
        for start, stop in itertools.pairwise(edges):
            expected = process(steady, stream[start:stop], start)
            np.testing.assert_array_equal(process(stopping, stream[start:stop], start), expected)
            stopping = restarted(stopping, snapshot)
        ours, theirs = (learner.save(snapshot.header, 3, "time") for learner in (stopping, steady))
        assert_same_arrays(ours.arrays, theirs.arrays)
        assert ours.header.progress == theirs.header.progress

    @pytest.mark.integration
    def test_a_seed_reproduces(self, snapshots, task, preset):
        again = trained(table(1500, task), preset=preset).first_version()
        assert_same_arrays(again.arrays, snapshots(task, preset=preset).arrays)

    @pytest.mark.integration
    def test_it_learns_new_categories(self, snapshots, task, preset):
        snapshot = snapshots(task, preset=preset)
        stream = table(8000, task, seed=1).with_columns(city="new " + pl.col("city"))
        learner = Learner(snapshot)
        live = process(learner, stream)[-2000:]
        frozen = model_of(snapshot).predictions(rows_of(stream[-2000:], learner.model.schema))
        assert loss(learner, live, stream[-2000:]) < 0.9 * loss(learner, frozen, stream[-2000:])

    def test_predicting_changes_nothing_and_ignores_labels(self, snapshots, task, preset):
        snapshot, frame = snapshots(task, preset=preset), table(50, task, seed=1)
        model = model_of(snapshot)
        labelled, blind = (model.predictions(rows_of(f, model.schema)) for f in (frame, frame.drop("label")))
        np.testing.assert_array_equal(labelled, blind)
        assert_same_arrays(model.state(), model_of(snapshot).state())

    def test_absurd_numbers_do_no_harm(self, snapshots, task, preset):
        snapshot, stream = snapshots(task, preset=preset), table(1500, task, seed=1)
        absurd = stream.with_columns(stream["x"].clone().scatter([3, 4, 5], [1e300, -np.inf, 1e20]))
        if task == "regression":
            absurd = absurd.with_columns(absurd["label"].clone().scatter(9, 1e25))
        clean, hit = Learner(snapshot), Learner(snapshot)
        usual, predictions = process(clean, stream), process(hit, absurd)
        assert np.isfinite(predictions).all()
        assert loss(hit, predictions[512:], stream[512:]) < 1.1 * loss(clean, usual[512:], stream[512:])


@pytest.mark.integration
def test_restarts_change_nothing_through_evictions_refits_trials_and_a_rollback(snapshots):
    snapshot = snapshots(max_ids=500, refit_rows=1000, refit_every=1024)
    flipped = pl.int_range(pl.len()).is_between(5000, 6600)
    stream = table(9000, seed=1).with_columns(
        city=pl.when(pl.col("y") > 1).then("id").otherwise("city"),
        label=pl.when(flipped).then(1 - pl.col("label")).otherwise("label"),
    )
    changes = OnlineSettings(online_batch_size=100)  # so that a trial spans restarts
    steady, stopping = Learner(snapshot, changes=changes), Learner(snapshot, changes=changes)
    for start in range(0, len(stream), 170):
        expected = process(steady, stream[start : start + 170], start)
        np.testing.assert_array_equal(process(stopping, stream[start : start + 170], start), expected)
        stopping = restarted(stopping, snapshot)
    assert stopping.progress == steady.progress and steady.progress.rollbacks == 1


def test_batches_close_by_size_or_by_time_and_unlabelled_events_are_only_predicted(snapshot):
    learner, stream = Learner(snapshot), table(300, seed=1)
    assert len(process(learner, stream.drop("label"))) == 300
    process(learner, stream, first=300)
    learner.tick(10.0)
    learner.tick(11.9)
    assert (learner.progress.outcomes["learned"], learner.progress.pending) == (256, 44)
    learner.tick(12.0)
    assert (learner.progress.outcomes["learned"], learner.progress.updates) == (300, 2)
    assert learner.progress.learned_checksum == checksum((0, offset) for offset in range(300, 600))


def test_a_batch_size_of_one_is_stochastic_descent(snapshot):
    learner = Learner(snapshot, changes=OnlineSettings(online_batch_size=1, online_optimizer="sgd"))
    assert np.isfinite(process(learner, table(20, seed=1))).all()
    assert learner.progress.updates == 20


def test_an_update_that_is_not_finite_is_discarded(snapshot):
    learner = Learner(snapshot, changes=OnlineSettings(online_optimizer="sgd", online_learning_rate=1e30))
    process(learner, table(256, seed=1))
    assert learner.progress.discarded_updates == 1
    assert_same_arrays(*(section(model.state(), "network") for model in (learner.model, model_of(snapshot))))


def test_ids_level_off_at_the_cap_and_busy_ones_stay(snapshots):
    snapshot = snapshots(max_ids=500, refit_rows=1000, refit_every=0)
    learner, sizes = Learner(snapshot), []
    for part in range(4):
        stream = table(5120, seed=part, first=part * 5120)
        process(learner, stream.with_columns(city=pl.when(pl.col("y") > 0).then("id").otherwise("city")))
        sizes.append(sum(array.nbytes for array in learner.save(snapshot.header, 2, "time").arrays.values()))
        assert learner.model.layout.tables.ids <= 500
    assert sizes[-1] < 1.02 * sizes[0]
    features = learner.model.layout
    slots = features.slots(rows_of(table(100), learner.model.schema))
    assert (features.embedding_slots(slots) != features.fallback_slots(slots))[:, -1].all()


def test_an_id_earns_its_embedding_at_the_third_sighting(snapshot):
    learner, event, earned = Learner(snapshot), table(1).with_columns(city=pl.lit("new")), []
    for _ in range(3):
        process(learner, event)
        learner.flush()
        slots = learner.model.layout.slots(rows_of(event, learner.model.schema))
        earned.append((learner.model.layout.embedding_slots(slots) == slots).all())
    assert earned == [False, False, True]


def test_down_sampled_negatives_keep_probabilities_true():
    def rare(seed, count):
        return table(count, seed=seed).with_columns(label=pl.col("label") * (pl.col("y") > 1.3))

    learner, stream = Learner(trained(rare(0, 6000), negative_rate=0.2).first_version()), rare(1, 20_480)
    predictions, outcomes = process(learner, stream), learner.progress.outcomes
    assert outcomes["sampled_out"] == pytest.approx(0.8 * (stream["label"] == 0).sum(), rel=0.02)
    assert outcomes["sampled_out"] + outcomes["learned"] == len(stream)
    assert predictions.mean() == pytest.approx(stream["label"].mean(), rel=0.15)


def test_a_weight_counts_as_that_many_rows():
    def coin(seed, count):
        return table(count, seed=seed).with_columns(x=0.0, city=pl.lit("a"), weight=1.0 + 3 * pl.col("label"))

    learner = Learner(trained(coin(0, 2000), weight="weight").first_version())
    assert process(learner, coin(1, 3000)).mean() == pytest.approx(0.8, abs=0.04)


def test_predictions_go_on_during_a_refit_and_a_crash_in_it_loses_nothing(snapshot):
    class Stalled:
        def submit(self, *_):
            return Future()

    learner = Learner(snapshot, executor=Stalled())
    process(learner, table(1024, seed=1))
    assert (learner.progress.refits, learner.progress.outcomes["learned"]) == (0, 1024)
    revived = restarted(learner, snapshot)
    revived.tick(0)
    assert (revived.progress.refits, revived.model.counts.refitted_at) == (1, 1500 + 1024)


def test_a_version_says_what_its_scores_cover_and_warns_of_positives_alone(snapshot, caplog):
    learner = Learner(snapshot)
    assert learner.save(snapshot.header, 2, "start").header.scored_events == 0
    process(learner, table(256).with_columns(label=1))
    assert learner.save(snapshot.header, 2, "time").header.scored_events == 256
    assert "--default-label" in caplog.text and not learner.promotable


def test_drift_names_the_feature_that_moved(snapshot):
    model = model_of(snapshot)
    drift = feature_drift(model, rows_of(table(2000, seed=1).with_columns(pl.col("y") + 1), model.schema))
    assert drift["y"] > 0.25 > 0.05 > max(drift["x"], drift["city"])


class TestGuard:
    @pytest.fixture
    def learner(self, snapshots):
        learner = Learner(snapshots(refit_every=4096, guard_patience=4000))
        process(learner, table(4096, seed=1))
        assert learner.needed(Guard).passing
        return learner

    @pytest.mark.parametrize("wrong", [1 - pl.col("label"), pl.lit(0)], ids=["flipped", "all zero"])
    def test_a_flood_is_not_promoted_and_is_undone_when_it_ends(self, learner, snapshot, wrong, caplog):
        clean, after = restarted(learner, snapshot), table(4096, seed=3)
        process(learner, table(2560, seed=2).with_columns(label=wrong))
        assert learner.save(snapshot.header, 9, "time").header.last_promoted == 1
        predictions = process(learner, after)
        assert learner.progress.rollbacks == 1 and learner.progress.undone >= 2560
        assert "rolling back" in caplog.text
        assert loss(learner, predictions[256:], after[256:]) < 1.03 * loss(
            clean, process(clean, after)[256:], after[256:]
        )
        assert learner.save(snapshot.header, 9, "time").header.last_promoted == 9

    def test_a_change_that_lasts_is_accepted(self, learner):
        stream = table(12_000, seed=2).with_columns(label=1 - pl.col("label"))
        predictions = process(learner, stream)
        assert loss(learner, predictions[-2000:], stream[-2000:]) < 0.5
        assert learner.progress.rollbacks == 0


def test_a_running_learner_renews_a_large_last_good_state_on_another_thread(snapshot, monkeypatch):
    monkeypatch.setattr("deepgbm.learner.safety.guard._LEAST_BYTES_FOR_THREAD", 0)
    changes = OnlineSettings(refit_every=0, replay=0)
    in_line = Learner(snapshot, changes=changes)
    with ThreadPoolExecutor(1) as executor:
        beside = Learner(snapshot, changes=changes, executor=executor)
        for learner in (in_line, beside):
            process(learner, table(256, seed=1))  # the first copy
        process(in_line, stream := table(9000, seed=2))
        monkeypatch.setattr(Model, "copy", None)
        process(beside, stream)
    saved = [learner.save(snapshot.header, 2, "time") for learner in (in_line, beside)]
    assert saved[1].header.guard["last_good"]["counts"]["learned"] > 1500 + 8000
    assert_same_arrays(*(section(version.arrays, "guard") for version in saved))
