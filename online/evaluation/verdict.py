"""A backtest's answer to whether one should switch: the learning model against each of its rivals."""

from ...learner.monitoring.comparison import compare
from ...model.losses import loss_of
from .run import BASELINE, FROZEN, LEARNER, RETRAINED, Backtest

_IN_A_SENTENCE = {RETRAINED: "retrained LightGBM", BASELINE: "your baseline", FROZEN: "the frozen snapshot"}


def rivals(result: Backtest) -> list[str]:
    """The names of the other models in this backtest. The one that matters most is first."""
    return [name for name in _IN_A_SENTENCE if name in result.predictions]


def verdicts(result: Backtest) -> list[str]:
    """A sentence for each of `rivals`. The first also carries the backtest's caveat, if it has one."""
    sentences = [_verdict(result, rival) for rival in rivals(result)]
    if result.replay.caveat:
        sentences[0] += f" {result.replay.caveat}"
    return sentences


def _verdict(result: Backtest, rival: str) -> str:
    """Say whether the learning model's loss on the stream is lower than that of `rival`."""
    rows = result.replay.stream
    loss = loss_of(result.replay.schema)
    comparison = compare(loss, result.predictions[LEARNER], result.predictions[rival], rows.labels, rows.weights)
    if not comparison:
        return f"There are too few labelled rows to compare the learning model with {_IN_A_SENTENCE[rival]}."
    return comparison.sentence("The learning model", _IN_A_SENTENCE[rival])
