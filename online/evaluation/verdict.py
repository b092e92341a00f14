"""A backtest's answer to whether one should switch."""

from ...learner.monitoring.comparison import compare
from ...model.losses import loss_of
from .run import BASELINE, FROZEN, LEARNER, RETRAINED, Backtest

_IN_A_SENTENCE = {RETRAINED: "retrained LightGBM", BASELINE: "your baseline", FROZEN: "the frozen snapshot"}


def rivals(result: Backtest) -> list[str]:
    """The one that matters most is first."""
    return [name for name in _IN_A_SENTENCE if name in result.predictions]


def verdicts(result: Backtest) -> list[str]:
    """A sentence for each of `rivals`."""
    rows, loss, ours, sentences = result.replay.stream, loss_of(result.replay.schema), result.predictions[LEARNER], []
    for name in rivals(result):
        comparison, rival = (
            compare(loss, ours, result.predictions[name], rows.labels, rows.weights),
            _IN_A_SENTENCE[name],
        )
        too_few = f"There are too few labelled rows to compare the learning model with {rival}."
        sentences.append(comparison.sentence("The learning model", rival) if comparison else too_few)
    return [f"{sentences[0]} {result.replay.caveat}".strip(), *sentences[1:]]
