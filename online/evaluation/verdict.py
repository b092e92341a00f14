"""A backtest's answer to whether one should switch: the learning model against the strongest of its rivals.

The frozen snapshot is our own model, so beating it is no reason to switch, and it is compared last.
"""

import math

import numpy as np

from ...learner.monitoring.comparison import Comparison, compare
from ...model.losses import loss_of
from .run import BASELINE, CONSTANT, FROZEN, INIT_SCORE, LEARNER, RETRAINED, Backtest

_IN_A_SENTENCE = {
    RETRAINED: "retrained LightGBM",
    BASELINE: "your baseline",
    INIT_SCORE: "your init score",
    CONSTANT: "a constant",
    FROZEN: "the frozen snapshot",
}


def rivals(result: Backtest) -> list[str]:
    """The names of the other models in this backtest: the strongest first, and the frozen snapshot last."""
    names = [name for name in _IN_A_SENTENCE if name in result.predictions and name != FROZEN]
    return [*sorted(names, key=lambda name: _strength(result, name), reverse=True), FROZEN]


def verdicts(result: Backtest) -> list[str]:
    """A sentence for each of `rivals`, and then any note on the peer. The first also carries the backtest's caveat."""
    sentences = [_verdict(result, rival) for rival in rivals(result)]
    if result.replay.caveat:
        sentences[0] += f" {result.replay.caveat}"
    if result.peer_note:
        sentences.append(result.peer_note)
    return sentences


def _strength(result: Backtest, rival: str) -> float:
    """How far the learning model's loss is above that of `rival`, as a share, on the rows that both predict.

    That ranks rivals as their losses do, except that one which lacks the hard rows gains nothing by it.
    """
    comparison = _comparison(result, rival)
    return comparison.change if comparison else -math.inf


def _comparison(result: Backtest, rival: str) -> Comparison | None:
    rows = result.replay.stream
    loss = loss_of(result.replay.schema)
    return compare(loss, result.predictions[LEARNER], result.predictions[rival], rows.labels, rows.weights)


def _verdict(result: Backtest, rival: str) -> str:
    """Say whether the learning model's loss on the stream is lower than that of `rival`."""
    name = _IN_A_SENTENCE[rival]
    comparison = _comparison(result, rival)
    if not comparison:
        return f"There are too few labelled rows to compare the learning model with {name}."
    sentence = comparison.sentence("The learning model", name)
    missing = int(np.isnan(result.predictions[rival][:, 0]).sum())
    if missing:
        sentence += f" That leaves out the rows that lack {name}: {missing:,}."
    return sentence
