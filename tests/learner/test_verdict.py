import numpy as np
import pytest

from deepgbm.learner.safety.verdict import Evaluation, GuardState, Outcome, judge
from deepgbm.model.losses import loss_for

RANDOM = np.random.default_rng(0)
CHANCES = RANDOM.choice([0.1, 0.9], (256, 1))
LABELS = {"true": 1.0 * (RANDOM.random(256) < CHANCES[:, 0]), "zero": np.zeros(256)}
LABELS["flipped"] = 1 - LABELS["true"]
LIVE = {"same": CHANCES, "flipped": 1 - CHANCES, "zero": 0.01 + 0 * CHANCES, "clueless": 0.5 + 0 * CHANCES}
LIVE["better"] = 0.9 * CHANCES + 0.1 * LABELS["true"][:, None]


def outcomes(*evaluations, due=False):
    """Each trial is the kind of its labels, and of the live model."""
    state, found = GuardState(0.33, 0.33, 10_000), []
    for labels, live in evaluations:
        losses = (loss_for("binary").event_losses(predicted, LABELS[labels]) for predicted in (LIVE[live], CHANCES))
        verdict = judge(Evaluation(*losses, CHANCES, LABELS[labels][:, None], state, due, patience=2048))
        state = verdict.after
        found.append(verdict.outcome)
    return found


@pytest.mark.parametrize(("due", "outcome"), [(False, Outcome.PASS), (True, Outcome.RENEW)])
def test_a_sound_model_passes(due, outcome):
    assert outcomes(("true", "same"), due=due) == [outcome]


def test_a_model_that_stays_worse_is_rolled_back_and_one_that_recovers_is_not():
    assert outcomes(*[("true", "clueless")] * 4) == [Outcome.WAIT] * 3 + [Outcome.ROLL_BACK]
    assert outcomes(*[("true", "clueless")] * 3, ("true", "same"))[-1] == Outcome.PASS


@pytest.mark.parametrize(("live", "outcome"), [("same", Outcome.ROLL_BACK), ("better", Outcome.PASS)])
def test_the_end_of_opposite_labels_brings_a_rollback_but_never_to_a_worse_state(live, outcome):
    assert outcomes(*[("flipped", "flipped")] * 3, ("true", live)) == [Outcome.WAIT] * 3 + [outcome]


def test_a_change_that_outlasts_the_patience_is_accepted():
    assert outcomes(*[("zero", "zero")] * 8, due=True) == [Outcome.WAIT] * 7 + [Outcome.ACCEPT]
