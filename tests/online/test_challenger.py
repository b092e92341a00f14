"""A challenger's comparison in the shadow, and `deepgbm replace` with no learner running."""

import uuid

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from deepgbm.cli.challenge import replace_model
from deepgbm.learner.learner import Learner
from deepgbm.learner.monitoring.shadow_sample import ShadowSample
from deepgbm.learner.sources import Sources
from deepgbm.model.errors import DeepGBMError
from deepgbm.model.logged import LoggedPredictions
from deepgbm.online import Predictor
from deepgbm.online.challenger import check_same_job, compare_in_shadow
from deepgbm.store.directory import VersionStore
from support import process, table, trained

STREAM = table(3000, seed=1)


@pytest.fixture(scope="module")
def blind():
    return trained(table(1500), ignore=["x"]).first_version()


def after(first, start=0, stop=2000, topic="events"):
    """The version after `first` has learned the events at these offsets."""
    learner = Learner(first)
    process(learner, STREAM[start:stop], start)
    learner.flush()
    learner.progress.offsets = {topic: {0: stop}}
    return learner.save(first.header, 2, "time")


@pytest.fixture
def stored_as(tmp_path):
    def write(version):
        VersionStore(directory := str(tmp_path / uuid.uuid4().hex)).write(version)
        return directory

    return write


def test_they_are_compared_on_the_events_that_both_have_settled(snapshot, blind):
    found = compare_in_shadow(after(blind, 0, 2000), after(snapshot, 500, 3000))
    assert (found.verdict, found.events) == ("better", 1500) and found.ours < 0.4 < found.theirs
    assert compare_in_shadow(after(blind, 0, 500), after(snapshot, 500, 1000)) is None
    assert compare_in_shadow(after(blind, stop=500), after(snapshot, stop=500, topic="others")) is None


def test_two_samples_share_many_events_though_one_is_far_behind_and_began_later():
    def sampled(start, stop, size):
        stage, zeros = ShadowSample(None, {}), np.zeros((size, 1))
        batch = LoggedPredictions(numbers=zeros, categories=zeros, predictions=zeros, labels=zeros, weights=zeros)
        for first in range(start, stop, size):
            places = first + np.arange(size)
            stage.note_batch(batch, Sources(places % 3, places // 3))
        return stage.state()["keys"]

    champion, challenger = sampled(0, 1_750_000, 250), sampled(1_000_000, 2_000_000, 1000)
    assert len(champion) == len(challenger) == 8192
    assert len(np.intersect1d(champion, challenger)) > 1000


def test_a_worse_one_is_refused_with_both_figures_unless_it_is_forced(snapshot, blind, stored_as):
    champion, challenger = stored_as(after(snapshot)), stored_as(after(blind))
    with pytest.raises(DeepGBMError, match=r"is worse than .* 0\.\d+ against 0\.\d+ on 2,000 events.* --force"):
        replace_model(champion, challenger, force=False)
    assert VersionStore(champion).numbers() == [2]
    replace_model(champion, challenger, force=True)
    assert Predictor(champion).predict(STREAM).equals(Predictor(challenger).predict(STREAM))


def test_one_that_has_read_further_is_refused_and_one_that_lags_is_named(snapshot, blind, stored_as, capsys):
    champion = stored_as(after(blind, stop=1000))
    with pytest.raises(DeepGBMError, match=r"has read 200 records .* would learn them twice"):
        replace_model(champion, stored_as(after(snapshot, stop=1200)), force=False)
    replace_model(champion, stored_as(after(snapshot, stop=700)), force=False)
    assert "was 300 records behind" in capsys.readouterr().out
    assert VersionStore(champion).latest().header.progress.offsets == {"events": {0: 1000}}


def test_with_nothing_to_compare_on_it_says_so(snapshot, blind, stored_as, capsys):
    replace_model(champion := stored_as(after(snapshot, stop=100)), stored_as(blind), force=False)
    printed = capsys.readouterr().out
    assert "nothing to compare on" in printed and f"`deepgbm rollback {champion} 2` undoes it" in printed
    with pytest.raises(DeepGBMError, match="the same version"):
        replace_model(champion, champion, force=True)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"label": "won"}, "label is 'won', and the other model's 'label'"),
        ({"task": "regression", "classes": ()}, "task is regression, and the other model's binary"),
        ({"classes": ("1", "0")}, "classes are"),
        ({"id": None}, "--id id"),
    ],
)
def test_one_for_another_job_is_refused(snapshot, changes, why):
    schema = snapshot.header.origin.schema
    with pytest.raises(DeepGBMError, match=why):
        check_same_job(schema, replace(schema, **changes))


def test_classes_are_matched_by_their_names(snapshots):
    def learned(first):
        learner = Learner(first)
        process(learner, table(600, "multiclass", seed=1))
        learner.progress.offsets = {"events": {0: 600}}
        return learner.save(first.header, 2, "time")

    labels = pl.when(pl.int_range(1500) % 100 == 0).then(pl.lit("extra")).otherwise("label")
    wider = trained(table(1500, "multiclass").with_columns(label=labels)).first_version()
    found = compare_in_shadow(learned(snapshots("multiclass")), learned(wider))
    assert found.events == 512 and abs(found.change) < 0.2
