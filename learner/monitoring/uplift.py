"""What the model's choices gain over the control group's, which gets the caller's own order.

Requests are assigned by their unit: an id, or a customer. One customer's requests share their luck, so units are hashed
into buckets, and only the buckets count as independent. The standard error is the jackknife's over the buckets.

The interval is an asymptotic confidence sequence (Waudby-Smith et al., "Time-uniform central limit theory", 2024): it
holds at all times at once, so it may be watched.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from ...model.arrays import Array, State
from ...model.data import choices
from ...model.data.schema import Rows
from ...model.logged import LoggedPredictions
from ..sources import Sources
from ..stage import Context, Stage

# The sums of one group in one bucket. The first two are weighted, see `_weights`.
_SUMS = _GAIN, _WEIGHT, _REQUESTS = range(3)
_MODEL, _CONTROL = range(2)
_ERROR_RATE = 0.05  # the chance that the interval ever misses
_TIGHTEST_AT_REQUESTS = 10_000  # in the smaller group. Far from there the interval is somewhat wider than it need be
_MIXTURE_VARIANCE = 8.2 / _TIGHTEST_AT_REQUESTS  # the paper's rho squared, for that size and that error rate
_FEWEST_BUCKETS = 20  # in each group. With fewer, the standard error is itself too unsure
_FEWEST_UNUSUAL_BUCKETS = 10  # in both together, such as those with a click. Before the first, there is no variance


@dataclass(frozen=True)
class Uplift:
    """Gains are for each request. `low` and `high` bound `uplift`, which is the model's gain less the control's."""

    model_gain: float
    control_gain: float
    model_requests: int
    control_requests: int
    uplift: float
    low: float
    high: float

    @property
    def verdict(self) -> Literal["better", "worse", "no different"]:
        if self.low > 0:
            return "better"
        if self.high < 0:
            return "worse"
        return "no different"

    @property
    def text(self) -> str:
        verdict = "inconclusive" if self.verdict == "no different" else f"the model is {self.verdict}"
        change = f"{self.uplift:+.4g} for each request"
        if self.control_gain > 0:
            change += f", or {self.uplift / self.control_gain:+.1%}"
        return (
            f"{verdict}: {change} (95% interval: {self.low:+.4g} to {self.high:+.4g}). "
            f"It gains {self.model_gain:.4g} on {self.model_requests:,} requests, "
            f"and the control group {self.control_gain:.4g} on {self.control_requests:,}"
        )


class GroupTotals:
    """The gains and the requests of the two groups. `sums` is [groups, buckets, sums]."""

    def __init__(self, sums: Array | None = None) -> None:
        self.sums = np.zeros((2, choices.BUCKETS, len(_SUMS))) if sums is None else sums

    def add(self, rows: Rows) -> None:
        """Count the labelled ones among chosen candidates. Each is its share of its request."""
        rows = _in_experiment(rows)
        if rows.choices is not None:
            self._add(rows, choices.gains(rows.choices, rows.labels), requests=1 / rows.choices[:, choices.COUNT])

    def correct(self, rows: Rows, earlier: Array) -> None:
        """Let the labels of `rows`, which have been counted, replace the `earlier` ones."""
        changes = _in_experiment(rows.replace(labels=rows.labels - earlier))
        if changes.choices is not None:
            gains = changes.choices[:, choices.VALUE_SLOPE] * changes.labels
            self._add(changes, gains, requests=np.zeros(len(changes)))

    def _add(self, rows: Rows, gains: Array, requests: Array) -> None:
        assert rows.groups is not None
        share, group, bucket = rows.groups.T
        weights = _weights(share, group)
        sums = np.column_stack([weights * gains, weights * requests, requests])
        np.add.at(self.sums, (group.astype(int), bucket.astype(int)), sums)

    def uplift(self) -> Uplift | None:
        """None while either group has too few units, or while nearly all of them have gained the same."""
        groups = [sums[sums[:, _WEIGHT] > 0] for sums in self.sums.copy()]
        if min(map(len, groups)) < _FEWEST_BUCKETS or _unusual_buckets(groups) < _FEWEST_UNUSUAL_BUCKETS:
            return None
        gains, variances = np.array([_mean_and_variance(sums) for sums in groups]).T
        requests = np.array([sums[:, _REQUESTS].sum() for sums in groups])

        # A small group that has had no success yet shows no variance, so it gets at least that of both together.
        pooled_variance = np.average(variances * requests, weights=requests)
        standard_error = math.sqrt(np.maximum(variances, pooled_variance / requests).sum())
        margin = standard_error * _standard_errors(1 / (1 / requests).sum())
        uplift = float(gains[_MODEL] - gains[_CONTROL])
        return Uplift(
            model_gain=float(gains[_MODEL]),
            control_gain=float(gains[_CONTROL]),
            model_requests=round(requests[_MODEL]),
            control_requests=round(requests[_CONTROL]),
            uplift=uplift,
            low=uplift - margin,
            high=uplift + margin,
        )


def _in_experiment(rows: Rows) -> Rows:
    """The labelled rows that were chosen while both groups got requests. A row with impossible fields is none."""
    if rows.choices is None or rows.groups is None:
        return rows[:0].replace(choices=None)
    share, group, bucket = rows.groups.T
    counted = (share > 0) & (share < 1) & ((group == _MODEL) | (group == _CONTROL))
    counted &= (bucket >= 0) & (bucket < choices.BUCKETS) & (rows.choices[:, choices.COUNT] >= 1)
    return rows[counted & np.isfinite(choices.gains(rows.choices, rows.labels))]


def _weights(share: Array, group: Array) -> Array:
    """Overlap weights (Li, Morgan and Zaslavsky, 2018): a request weighs its chance of being in the other group.

    Each period then counts alike in both groups, so good days are not taken for a gain when the share changes.
    """
    return np.where(group == _CONTROL, 1 - share, share)


def _unusual_buckets(groups: list[Array]) -> int:
    """How many buckets have gained other than the median for each request."""
    sums = np.concatenate(groups)
    gains = sums[:, _GAIN] / sums[:, _WEIGHT]
    return int((~np.isclose(gains, np.median(gains))).sum())


def _mean_and_variance(sums: Array) -> tuple[float, float]:
    """One group's gain for each request, and the jackknife's variance of that. `sums` is [buckets, sums]."""
    gain = sums[:, _GAIN].sum()
    weight = sums[:, _WEIGHT].sum()
    without_each = (gain - sums[:, _GAIN]) / (weight - sums[:, _WEIGHT])
    return gain / weight, (len(sums) - 1) * without_each.var()


def _standard_errors(requests: float) -> float:
    """How many standard errors the interval reaches to each side: Robbins's normal mixture boundary."""
    information = requests * _MIXTURE_VARIANCE
    return math.sqrt((1 + 1 / information) * math.log((1 + information) / _ERROR_RATE**2))


def uplift_summary(state: State) -> dict[str, Any]:
    """The entry of `status`, from the stage's saved state. It is empty without a control group."""
    if not state:
        return {}
    uplift = GroupTotals(state["sums"]).uplift()
    if not uplift:
        return {"uplift": {"verdict": None, "text": "not known until both groups have more settled outcomes"}}
    return {"uplift": {"verdict": uplift.verdict, **asdict(uplift), "text": uplift.text}}


class ControlGroupScores(Stage):
    """Counts events as the learner gets them, which is when they are settled. Another model starts from nothing."""

    name = "uplift"
    outlasts_columns = True

    def __init__(self, context: Context, state: State) -> None:
        self.totals = GroupTotals(state["sums"].copy()) if state else None  # until an event has a group

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        return cls(context, state) if context.model.schema.candidates else None

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        if batch.groups is not None and (batch.groups[:, choices.SHARE] < 1).any():
            self.totals = self.totals or GroupTotals()
            self.totals.add(batch)

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        if self.totals:
            self.totals.correct(events, earlier)

    def state(self) -> State:
        return {"sums": self.totals.sums} if self.totals else {}
