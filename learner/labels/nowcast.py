"""What the events that still wait say about now, where only positives are reported.

The model learns an event once, when its wait ends, so it is a wait behind. Meanwhile a purchase is evidence when it
comes, and a silence as it lengthens: an event with the chance p has been reported with the chance p F(age). A Kalman
filter on that likelihood runs over a sample of the waiting events, and gives offsets to the model's present scores.
Each run starts from nothing, so no evidence counts twice, and a corrected or delayed label counts as it now is.
"""

from dataclasses import dataclass

import numpy as np

from ...model.arrays import Array, State, without
from ...model.column_map import ADDED, ColumnMap, taken
from ...model.compiled import compiled
from ...model.data.schema import Rows
from ...model.features import ENCODERS
from ...model.features.decoding import carried_arrays
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...model.offsets import ROWS, offset_rows
from .delays import DelayModel
from .stamps import NO_ID, Stamps

_MOST_EVENTS, _WIDEST_STRIDE = 16_384, 2**20
_FEWEST_BETWEEN_RUNS, _RUNS_PER_SAMPLE = 256, 32
_RESCORED = 1024  # events at each run, beside the new ones
# For each filter: the variance that the level gains in one wait, and that the fields' offsets gain together.
_DRIFTS = np.array([[0.01, 0.003], [0.2, 0.05], [0.3, 0.2], [2.0, 0.4]])
_HEAD_START = 1.0  # in waits: how long the stream had drifted from the model when the oldest event came
_MEMORY = 0.25  # in waits, of the filters' likelihoods
_OWN_DOUBT, _SHARED_DOUBT = 0.1, 0.3  # the variances of a trust around 1, before any evidence
_DROPPED = -1.0  # as a label
_STRIDE, _CLOCK, _SINCE_RUN, _TURN, _OPEN = range(5)


@dataclass(eq=False, kw_only=True)
class _Sample(Rows):
    ids: Array
    came: Array  # the record's time
    margins: Array  # the model's score, as it was last asked. NaN if it has not been yet
    first_margins: Array  # when the event came
    proposals: Array  # [n, 1 + fields]: the filters' offsets then


class Nowcast:
    def __init__(self, state: State) -> None:
        self._counts = state.get("counts", np.array([1, -np.inf, 0, 0, np.nan]))
        self._pieces = [_Sample(**arrays)] if (arrays := without(state, "counts", "offsets")) else []
        self._offsets = state.get("offsets", np.zeros(ROWS, np.float32))  # the filters', before their trust
        self._reports: list[tuple[Array, Array]] = []

    def state(self) -> State:
        return (sample.state() if (sample := self._gathered()) else {}) | {
            "counts": self._counts,
            "offsets": self._offsets,
        }

    @staticmethod
    def state_with_columns(state: State, columns: ColumnMap) -> State:
        if "proposals" not in state:
            return state
        rows = carried_arrays(state, columns.old.schema, columns.new.schema)
        proposals = taken(
            state["proposals"], np.append(0, np.where(columns.fields == ADDED, ADDED, columns.fields + 1)), 1
        )
        return without(state, *(kind.array for kind in ENCODERS)) | rows | {"proposals": proposals}

    @property
    def open_share(self) -> float | None:
        """Of the positives among the waiting events, the share that is still to be reported."""
        return None if np.isnan(share := float(self._counts[_OPEN])) else share

    @staticmethod
    def warm_up() -> None:
        none = np.zeros(0)
        _filtered(np.zeros((0, 1), np.int64), none, none, none, none > 0, none, _DRIFTS)

    def _chosen(self, ids: Array) -> Array:
        return ((ids * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)) % np.uint64(self._counts[_STRIDE]) == 0

    def add_events(self, logged: LoggedPredictions, stamps: Stamps, model: Model) -> None:
        if (chosen := self._chosen(stamps.ids) & (stamps.ids != NO_ID)).any():
            arrays = model.layout.arrays(logged) | {"weights": logged.weights, "ids": stamps.ids, "came": stamps.times}
            unknown, proposals = np.full(len(logged), np.nan), self._offsets[offset_rows(model.filter_keys(logged))]
            arrays |= {"first_margins": model.base_margins(logged)[:, 0], "proposals": proposals}
            self._pieces.append(_Sample(**arrays, labels=unknown, margins=unknown)[chosen])
            self._counts[_SINCE_RUN] += chosen.sum()

    def add_labels(self, ids: Array, times: Array, labels: Array) -> None:
        """Ages are counted up to the latest label, so a topic of labels that has stopped is no silence."""
        self._counts[_CLOCK] = max(self._counts[_CLOCK], times.max())
        if (chosen := self._chosen(ids)).any():
            self._reports.append((ids[chosen], labels[chosen]))
            self._counts[_SINCE_RUN] += chosen.sum()

    def drop(self, ids: Array) -> None:
        """These events were never shown, so their silence says nothing."""
        if (chosen := self._chosen(ids)).any():
            self._reports.append((ids[chosen], np.full(chosen.sum(), _DROPPED)))

    def _gathered(self) -> _Sample | None:
        if not self._pieces:
            return None
        self._pieces = [sample := _Sample.join(self._pieces)]
        if self._reports:  # each is for the latest event with its id
            (ids, labels), order = (
                map(np.concatenate, zip(*self._reports, strict=True)),
                sample.ids.argsort(kind="stable"),
            )
            places = order[sample.ids[order].searchsorted(ids, "right") - 1]
            found = sample.ids[places] == ids
            sample.labels[places[found]] = labels[found]
            self._reports = []
            if (dropped := sample.labels == _DROPPED).any():
                self._pieces = [sample := sample[~dropped]] * (not dropped.all())
        return sample

    def due(self) -> bool:
        held = len(self._pieces[0]) if self._pieces else 0
        return self._counts[_SINCE_RUN] >= max(_FEWEST_BETWEEN_RUNS, held // _RUNS_PER_SAMPLE)

    def run(self, model: Model, delays: DelayModel, default: int, wait: float) -> Array | None:
        """The table of offsets, or None while there is nothing to go by."""
        self._counts[_SINCE_RUN], now, reported = 0, self._counts[_CLOCK], 1 - default
        if not ((sample := self._thinned(wait)) and reported in delays.known and np.isfinite(now)):
            return None
        self._rescore(model, sample)
        waits = np.full(len(sample), wait)
        seen, ever = (delays.reported_by(reported, sample, own) for own in (np.minimum(now - sample.came, wait), waits))
        shares, sign = seen / np.maximum(ever, 1e-9), 1 if reported else -1
        chances, came = 1 / (1 + np.exp(-sign * sample.margins)), sample.labels == reported
        self._counts[_OPEN] = 1 - chances @ shares / chances.sum()
        rows = offset_rows(model.filter_keys(sample))
        times = np.maximum.accumulate(sample.came - sample.came[0]) / wait
        weights = np.minimum(sample.weights / (model.task.usual_weight or 1.0), 4.0)
        self._offsets = sign * _filtered(rows, times, sign * sample.margins, shares, came, weights, _DRIFTS)
        trusted = np.zeros(ROWS, np.float32)
        trusted[rows] = self._offsets[rows] * _trust(sign * sample.first_margins, sign * sample.proposals, shares, came)
        return trusted

    def _thinned(self, wait: float) -> _Sample | None:
        """Of the events that still wait, with a stride that keeps them within bounds."""
        if not (sample := self._gathered()):
            return None
        ended = np.maximum.accumulate(sample.came).searchsorted(sample.came[-1] - wait)
        sample = sample[ended:]
        if ended and len(sample) < _MOST_EVENTS // 8:
            self._counts[_STRIDE] = max(self._counts[_STRIDE] // 2, 1)
        while len(sample) > _MOST_EVENTS and self._counts[_STRIDE] < _WIDEST_STRIDE:
            self._counts[_STRIDE] *= 2
            sample = sample[self._chosen(sample.ids)]
        self._pieces = [sample := sample[-_MOST_EVENTS:]]
        return sample

    def _rescore(self, model: Model, sample: _Sample) -> None:
        """The model has learned since. Some events are scored again, and the others move as those did on average."""
        step, new = -(-len(sample) // _RESCORED), np.isnan(sample.margins)
        self._counts[_TURN] = turn = (int(self._counts[_TURN]) + 1) % step
        asked = np.flatnonzero(new | (np.arange(len(sample)) % step == turn))
        rows = Rows(**model.layout.arrays(sample[asked]))
        margins = model.task.loss.margins(model.predictions(rows))[:, 0]
        if (old := ~new[asked]).any():
            sample.margins += (margins - sample.margins[asked])[old].mean()
        sample.margins[asked] = margins


def _trust(margins: Array, proposals: Array, shares: Array, came: Array) -> Array:
    """For the level and each field, from 0 to 1: how far its offsets have held for the events that came after them.

    A customer's events are all reported at her next visit, so her silence says far less than the filters think.
    """
    trust = np.ones(proposals.shape[1])
    prior = np.linalg.inv(_OWN_DOUBT * np.eye(len(trust)) + _SHARED_DOUBT)
    for _ in range(2):
        chances = (1 / (1 + np.exp(-(margins + proposals @ trust)))).clip(1e-6, 1 - 1e-6)
        so_far = chances * shares
        slopes, information = np.array([came - so_far, so_far * (1 - chances)]) * (1 - chances) / (1 - so_far)
        curvature = (proposals.T * information) @ proposals + prior
        trust += np.linalg.solve(curvature, slopes @ proposals + prior @ (1 - trust))
    return trust.clip(0, 1)


@compiled(nogil=True, error_model="numpy")
def _filtered(
    rows: Array, times: Array, margins: Array, shares: Array, came: Array, weights: Array, drifts: Array
) -> Array:
    """Several filters, each for a pace of drift, are averaged by how well they have predicted of late."""
    count, fields = len(drifts), rows.shape[1]
    means, lost, scores = np.zeros((ROWS, count)), np.zeros((ROWS, count)), np.zeros(count)
    for event in range(len(rows)):
        age, share = times[event] + _HEAD_START, shares[event]
        left = np.exp((times[max(event - 1, 0)] - times[event]) / _MEMORY) if share > 0.5 else 1.0
        for own in range(count):
            level, each = drifts[own, 0] * age, drifts[own, 1] * age / max(fields - 1, 1) ** 0.5
            mean, variance = margins[event], 0.0
            for field in range(fields):  # the first is the level's
                mean += means[rows[event, field], own]
                variance += (each if field else level) - lost[rows[event, field], own]
            chance = min(max(1 / (1 + np.exp(-mean)), 1e-6), 1 - 1e-6)
            so_far = chance * share
            slope = (came[event] - so_far) * (1 - chance) / (1 - so_far)
            information = weights[event] * so_far * (1 - chance) ** 2 / (1 - so_far)
            damping = 1 / (1 + information * variance)
            scores[own] = left * scores[own] + weights[event] * np.log(chance if came[event] else 1 - so_far)
            for field in range(fields):
                row = rows[event, field]
                doubt = (each if field else level) - lost[row, own]
                means[row, own] += doubt * weights[event] * slope * damping
                lost[row, own] += doubt * doubt * information * damping
    trust = np.exp(scores - scores.max())
    return (means * (trust / trust.sum())).sum(axis=1).astype(np.float32)
