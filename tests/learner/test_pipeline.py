"""One function builds each role's pipeline, and a feature operator is one class and one line."""

import numpy as np
import pytest

from deepgbm.learner.feature_operator import FeatureOperator
from deepgbm.learner.learner import Learner
from deepgbm.learner.stage import Role, Stage, optional, required
from deepgbm.learner.stages import STAGES, restore_operators, stages_of
from deepgbm.learner.training.refits import Refits
from deepgbm.learner.training.replay_buffer_stage import ReplayBufferStage
from deepgbm.online.session import Session
from deepgbm.store.models import model_of
from deepgbm.store.version import PREDICTING
from support import encoded, joining, records, stored, table


class Reader(Stage):
    name = "reader"
    replay = required(ReplayBufferStage)
    refits = optional(Refits)


def test_a_stage_gets_those_that_it_declares_wherever_they_stand(snapshot):
    learner = Learner(snapshot, stages=[Reader, ReplayBufferStage])
    assert learner.needed(Reader).replay is learner.needed(ReplayBufferStage)
    assert learner.needed(Reader).refits is None


def test_a_stage_that_lacks_what_it_needs_is_refused_at_the_start(snapshot):
    with pytest.raises(LookupError, match="Reader needs ReplayBufferStage"):
        Learner(snapshot, stages=[Reader])


@pytest.mark.parametrize("role", [role for role in Role if role.learns])
def test_each_role_that_learns_has_what_its_stages_need(snapshot, role):
    learner = Learner(snapshot, role=role)
    assert bool(learner.stage(ReplayBufferStage)) == (role is not Role.JOINER)  # which trains nothing
    assert {type(stage) for stage in learner.pipeline.stages} <= set(stages_of(role))


def test_scorers_are_sent_the_state_of_every_feature_operator():
    operators = {kind.name for kind in STAGES if issubclass(kind, FeatureOperator)}
    assert operators == set(PREDICTING) - {"model"}


class EventCount(FeatureOperator):
    """Puts the number of earlier events in place of every number."""

    name = "event_count"
    counted_apart = 0

    @classmethod
    def restore(cls, schema, state):
        return state.get("count", np.zeros(1))

    def state(self):
        return {"count": self.features}

    def look_up(self, rows, *, in_turn):
        return rows.replace(numbers=np.full_like(rows.numbers, self.features[0] + self.counted_apart))

    def count(self, rows):
        seen = self.look_up(rows, in_turn=False)
        self.features += len(rows)
        return seen

    def count_apart(self, rows):
        seen = self.look_up(rows, in_turn=False)
        self.counted_apart += len(rows)
        return seen


def test_a_new_feature_operator_is_saved_by_the_learner_and_applied_by_a_scorer(snapshot, monkeypatch):
    monkeypatch.setattr("deepgbm.learner.stages.STAGES", [EventCount, *STAGES])
    learner = joining(snapshot, None)
    learner.take(records(*encoded(table(100, seed=1))), 0)
    version = stored(learner.save(snapshot.header, 2, "time"))
    model = model_of(version)
    scorer = Session(model, 2, restore_operators(model.schema, version.arrays))
    events = records(*encoded(table(10, seed=2)))
    rows = scorer.decode(events).rows
    expected = model.predictions(rows.replace(numbers=np.full_like(rows.numbers, 100)))
    np.testing.assert_allclose(scorer.take(events, 0).predictions, expected)
    assert version.arrays["event_count.count"] == 100
